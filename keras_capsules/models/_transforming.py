"""The transforming auto-encoder of Hinton, Krizhevsky and Wang."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_capsules._common.arguments import image_shape, number, one_of, positive_int
from keras_capsules._common.saving import constructor_config, saveable
from keras_capsules._common.types import Capsules, Config, Shape, Tensor
from keras_capsules.layers._transforming import Generation, Recognition, TransformPoses
from keras_capsules.losses._reconstruction import AsGiven, ReconstructionLoss
from keras_capsules.models._training.base import CapsuleModel, needed_input
from keras_capsules.models._training.data_checks import preview
from keras_capsules.ops._precision import at_least_float32, upcast


@dataclass(frozen=True)
class _Variant:
    shape: tuple[int, ...]
    num_capsules: int
    recognition_units: int
    generation_units: int


_VARIANTS = {"shift": _Variant((2,), 30, 10, 20), "matrix": _Variant((3, 3), 25, 40, 40)}
_TINY = 1e-6


@saveable
class TransformingAutoencoder(CapsuleModel):
    """Learns poses without labels, by drawing an image as a given transformation would leave it.

    Each capsule reads a pose and a presence off the image. The transformation acts on the
    poses alone, and each capsule then draws its part of the result, times its presence.
    The model takes `[images, transformations]`, and its target is the transformed images.
    With no loss given, `compile` uses the squared error, summed over pixels.

    Args:
        input_shape: `(height, width, channels)`. A stereo pair is two channels.
        transformation: `"shift"`, a `(dx, dy)` that is added to poses of two numbers, or
            `"matrix"`, a 3x3 warp or rotation T that turns poses A of nine into T A.
        num_capsules: None selects 30 for shifts, and 25 for matrices.
        recognition_units: Each capsule's hidden units before its pose. None selects 10 or 40.
        generation_units: Those after it. None selects 20 or 40.
        hidden_activation: That of both kinds of unit.
        output_activation: With the sigmoid, pixels must lie in 0..1.
        consistency_weight: Scales a second term of the loss: the mean squared distance between
            the transformed poses and those that the capsules read off the target. Without it,
            each pose follows only a part of the transformation. On MNIST, 5 suits shifts and
            100 matrices.

    Attributes:
        encoder: The model from images to capsules, which exports alone.

    Example:
        >>> model = kc.models.TransformingAutoencoder((28, 28, 1))
        >>> model.count_params(), model.encode(np.zeros((4, 28, 28, 1)))["pose"].shape
        (709474, (4, 30, 2))

    Reference:
        Hinton, Krizhevsky and Wang, "Transforming Auto-encoders", 2011.
    """

    _makes_own_layers = True

    def __init__(
        self,
        input_shape: Sequence[int],
        *,
        transformation: str = "shift",
        num_capsules: int | None = None,
        recognition_units: int | None = None,
        generation_units: int | None = None,
        hidden_activation: Any = "sigmoid",
        output_activation: Any = "sigmoid",
        consistency_weight: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.image_shape = image_shape(input_shape, least=1, fix="")
        self.transformation = one_of("transformation", transformation, _VARIANTS)
        variant = _VARIANTS[transformation]

        def size(name: str, value: int | None) -> int:
            return positive_int(name, getattr(variant, name) if value is None else value)

        self.num_capsules = size("num_capsules", num_capsules)
        self.recognition_units = size("recognition_units", recognition_units)
        self.generation_units = size("generation_units", generation_units)
        self.hidden_activation = keras.activations.get(hidden_activation)
        self.output_activation = keras.activations.get(output_activation)
        self.consistency_weight = number("consistency_weight", consistency_weight)

        self._inputs = [
            keras.Input(self.image_shape, name="image"),
            keras.Input(variant.shape, name="transformation"),
        ]
        shared = {"activation": self.hidden_activation, "dtype": self.dtype_policy}
        capsules = Recognition(
            self.num_capsules, math.prod(variant.shape), self.recognition_units, **shared
        )(self._inputs[0])
        self.encoder = keras.Model(self._inputs[0], capsules, name="encoder")
        self.transform = TransformPoses(dtype=self.dtype_policy)
        self.decoder = Generation(math.prod(self.image_shape), self.generation_units, **shared)
        self.decoder(self.transform([capsules, self._inputs[1]]))
        self.built = True
        self._freeze_layers_if_asked()

    @property
    def inputs(self) -> list[keras.KerasTensor]:
        return list(self._inputs)

    @property
    def input(self) -> list[keras.KerasTensor]:
        return self.inputs

    def call(self, inputs: Any) -> Tensor:
        moved = self._moved(inputs)
        self._last_pass.note(moved=moved)
        return self._as_images(self.decoder(moved))

    def compute_output_shape(self, input_shape: Any) -> Shape:
        images = input_shape["image"] if isinstance(input_shape, Mapping) else input_shape[0]
        return (images[0], *self.image_shape)

    def encode(self, x: Any, *, batch_size: int | None = None) -> Capsules:
        """Returns the images' `"pose"`, and their presences as `"activation"`."""
        if isinstance(x, list | tuple) and len(x) == 2:
            raise ValueError("`x` must be images alone, such as `pairs.images`. Received: a pair.")
        return self._predict_with(self.encoder, x, batch_size)

    def fit(self, x: Any = None, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Works as in Keras, after checking that there are targets, and that it can draw them."""
        data = preview(x, y)
        if data.inputs is not None and data.labels is None:
            raise ValueError(
                "TransformingAutoencoder needs the transformed images as `y`, as in `fit(pairs.x, "
                "pairs.targets)`, or batches of ((images, transformations), targets). Received: "
                "no targets."
            )
        is_sigmoid = self.output_activation is keras.activations.sigmoid
        if is_sigmoid and (isinstance(data.labels, np.ndarray) or ops.is_tensor(data.labels)):
            targets = np.asarray(data.labels)
            if targets.size and (targets.min() < -0.1 or targets.max() > 1.1):
                raise ValueError(
                    "The target images must lie in 0..1, which is what a sigmoid can draw. "
                    f"Received: values from {targets.min():g} to {targets.max():g}. Rescale the "
                    "images, as with `x / 255`, or pass `output_activation=None`."
                )
        return super().fit(data.x, y, *args, **kwargs)

    def get_config(self) -> Config:
        return {**super().get_config(), **constructor_config(self, input_shape=self.image_shape)}

    def _new_loss(self) -> keras.losses.Loss:
        return ReconstructionLoss("squared_error")

    def _total_loss(
        self, x: Any, y: Any, y_pred: Any, sample_weight: Any, training: bool
    ) -> Tensor:
        loss = super()._total_loss(x, y, y_pred, sample_weight, training)
        if not self.consistency_weight:
            return loss
        moved = self._last_pass.results_for(y_pred).get("moved") or self._moved(needed_input(x))
        dtype = at_least_float32(self.compute_dtype)
        targets = ops.reshape(ops.cast(y, dtype), (-1, *self.image_shape))
        wanted, found = upcast(moved["pose"]), upcast(self.encoder(targets)["pose"])
        errors = ops.sum(ops.square(found - wanted), 2)
        if self.transformation == "matrix":
            # A product has no unit, so matrices could lower a plain distance by shrinking.
            errors = errors / (ops.mean(ops.square(found) + ops.square(wanted), 2) + _TINY)
        errors = self.consistency_weight * ops.mean(errors, 1)
        return loss + AsGiven("consistency", dtype=dtype)(errors, errors, sample_weight)

    def _moved(self, inputs: Any) -> Capsules:
        images, transformations = self._checked(inputs)
        return self.transform([self.encoder(images), transformations])

    def _as_images(self, drawn: Tensor) -> Tensor:
        return ops.reshape(self.output_activation(drawn), (-1, *self.image_shape))

    def _own_output(self) -> keras.KerasTensor:
        return self._as_images(self.decoder.output)

    def _checked(self, inputs: Any) -> Sequence[Tensor]:
        if isinstance(inputs, Mapping) and set(inputs) == {"image", "transformation"}:
            inputs = [inputs["image"], inputs["transformation"]]
        wanted = [each.shape[1:] for each in self._inputs]
        found = [tuple(each.shape[1:]) for each in keras.tree.flatten(inputs)]
        if isinstance(inputs, Mapping) or found != wanted:
            raise ValueError(
                "TransformingAutoencoder expects [images, transformations], or a dict of 'image' "
                f"and 'transformation', whose samples have the shapes {wanted} for "
                f"transformation={self.transformation!r}. Received: {found}. The generators in "
                "`kc.datasets` make such pairs; for images alone, use `encode`."
            )
        return list(inputs)
