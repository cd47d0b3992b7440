"""Whole recipes for stacked capsule autoencoders."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import keras

from keras_capsules._common.arguments import one_of
from keras_capsules.models._stacked.stacked_autoencoder import StackedCapsuleAutoencoder


@dataclass(frozen=True)
class StackedPreset:
    """Sizes, an optimiser and a schedule that belong together.

    Attributes:
        arguments: Those of `StackedCapsuleAutoencoder`.
        new_optimizer: Takes the number of steps.
        batch_size: The one that the sparsity weights suit.
        steps: How many batches to train on.
        canvas: If set, each image goes to a new random place on a square of this side,
            as with `kc.datasets.on_canvas`.
    """

    arguments: Mapping[str, Any]
    new_optimizer: Callable[[int], keras.optimizers.Optimizer]
    batch_size: int
    steps: int
    canvas: int | None = None

    def new_model(self, input_shape: Sequence[int], **changes: Any) -> StackedCapsuleAutoencoder:
        """Returns a compiled model. `changes` replace single arguments, or single term weights."""
        arguments = {**self.arguments, **changes}
        if isinstance(weights := changes.get("term_weights"), Mapping):
            arguments["term_weights"] = {**self.arguments.get("term_weights", {}), **weights}
        model = StackedCapsuleAutoencoder(input_shape, **arguments)
        model.compile(self.new_optimizer(self.steps))
        return model


def stacked_preset(name: str) -> StackedPreset:
    """Returns a recipe for MNIST.

    Args:
        name: `"cpu"` is the paper's method, at a size for two cores. `"contrastive"` adds a term
            to it, and finds far better clusters sooner. `"paper"` is the recipe of the authors'
            98.7%, 300,000 steps on a GPU, and was not run here.

    Example:
        >>> preset = kc.models.stacked_preset("paper")
        >>> preset.batch_size, preset.steps, preset.canvas
        (128, 300000, 40)
    """
    return _PRESETS[one_of("name", name, _PRESETS)]


def _paper_optimizer(steps: int) -> keras.optimizers.Optimizer:
    # The authors' RMSProp starts its average at 1, and Keras's at 0. The warm-up makes up for it.
    rate = keras.optimizers.schedules.PolynomialDecay(0.0, 100, 3e-5)
    return keras.optimizers.RMSprop(rate, rho=0.9, momentum=0.9, epsilon=0.01 / 128**2)


def _cpu_optimizer(steps: int) -> keras.optimizers.Optimizer:
    warmup = min(100, steps // 10)
    rate = keras.optimizers.schedules.CosineDecay(
        0.0, steps - warmup, warmup_target=0.003, warmup_steps=warmup
    )
    return keras.optimizers.Adam(rate, beta_2=0.99)


_CPU_ARGUMENTS = {
    "num_parts": 16,
    "filters": (24, 48, 64),
    "strides": (2, 2, 1),
    "scatter": True,
    "template_size": 7,
    "pixel_std": 0.5,
    "sampled_pixels": 128,
    "num_objects": 24,
    "num_layers": 1,
    "hidden_dim": 32,
    "presence_attention": "log",
    "object_dim": 48,
    "object_units": 48,
    "term_weights": MappingProxyType(
        {"image_nll": 5, "deformation": 100, "within_entropy": 30, "between_entropy": 30}
    ),
}

_CONTRASTIVE_ARGUMENTS = {
    **_CPU_ARGUMENTS,
    "presence_bias": 5.0,
    "object_noise": 0.0,
    "normalize_parts": True,
    "term_weights": MappingProxyType(
        {
            "image_nll": 2,
            "part_nll": 0.05,
            "deformation": 5,
            "within_entropy": 3,
            "between_entropy": 3,
            "contrastive": 400,
        }
    ),
}

_PRESETS = {
    "contrastive": StackedPreset(
        MappingProxyType(_CONTRASTIVE_ARGUMENTS), _cpu_optimizer, 64, 10_000
    ),
    "cpu": StackedPreset(MappingProxyType(_CPU_ARGUMENTS), _cpu_optimizer, 64, 25_000),
    "paper": StackedPreset(MappingProxyType({}), _paper_optimizer, 128, 300_000, canvas=40),
}
