"""How `keras-capsules train` trains. The recipes were chosen on validation splits."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import keras

from keras_capsules._common.arguments import invalid
from keras_capsules.cli._models import (
    CLUSTER,
    DEFAULT_MODEL,
    HEADS,
    SEGMENT,
    SIGNAL,
    TASK_MODELS,
    WITHOUT_CAPSULES,
)
from keras_capsules.optimizers import ConvMuon

QUICK, PHOTOS = "quick", "photos"
FEW_PHOTOS = 5000

_ROUTING_CONFIGS = {
    "uniform": {"class_name": "keras_capsules>DynamicRouting", "config": {"iterations": 1}},
    # A third pass makes these two learn far more slowly.
    "em": {"class_name": "keras_capsules>EMRouting", "config": {"iterations": 2}},
    "variational_bayes": {
        "class_name": "keras_capsules>VariationalBayesRouting",
        "config": {"iterations": 2, "affine_logits": True},
    },
}
_WARMUP_SHARE = 0.1
# Fewer validation images would choose an epoch by chance, and more are better spent on training.
_MIN_VALIDATION, _MAX_VALIDATION = 10, 2500
_USUAL_VALIDATION_SHARE = 0.1


@dataclass(frozen=True)
class Recipe:
    """The settings for one model that flags leave open.

    Attributes:
        min_steps: Small data sets get extra epochs, until they reach about this many steps.
        max_epochs: The most that they get.
        clipnorm: Of all gradients together.
        validation_split: Above 0, duplicates stay together and the best epoch's weights are kept.
        for_few_photos: The fields that differ for fewer than `FEW_PHOTOS` training images.
    """

    peak_learning_rate: float
    model_options: Mapping[str, Any]
    optimizer_class: Callable[..., keras.Optimizer] = keras.optimizers.AdamW
    decoder: bool = False
    batch_size: int = 64
    augment: tuple[str, ...] = ()
    images_to_see: int = 420_000
    min_steps: int = 312
    max_epochs: int = 100
    weight_decay: float = 0.1
    clipnorm: float | None = None
    validation_split: float = 0.0
    for_few_photos: Mapping[str, Any] = field(default_factory=dict)

    def suited_to(self, num_images: int) -> Self:
        return replace(self, **self.for_few_photos) if num_images < FEW_PHOTOS else self

    def with_routing(self, name: str | None) -> Self:
        if name is None:
            return self
        routing = _ROUTING_CONFIGS.get(name, name)
        return replace(self, model_options={**self.model_options, "routing": routing})

    def epochs(self, num_images: int) -> int:
        usual = max(3, min(30, round(self.images_to_see / num_images)))
        return max(usual, min(self.max_epochs, self.min_steps * self.batch_size // num_images))

    def validation_share(self, num_images: int, *, is_needed: bool) -> float:
        share = self.validation_split or _USUAL_VALIDATION_SHARE * is_needed
        if share * num_images < _MIN_VALIDATION and not is_needed:
            return 0.0
        return min(share, round(_MAX_VALIDATION / num_images, 4))

    def optimizer(self, steps: int) -> keras.Optimizer:
        """Has a short warm-up, and a cosine decay that ends with the run."""
        warmup_steps = int(_WARMUP_SHARE * steps)
        # The learning rate ends a little above zero, so that a saved model can be trained further.
        schedule = keras.optimizers.schedules.CosineDecay(
            self.peak_learning_rate / 25,
            steps - warmup_steps,
            alpha=0.01,
            warmup_target=self.peak_learning_rate,
            warmup_steps=max(1, warmup_steps),
        )
        return self.optimizer_class(
            schedule, weight_decay=self.weight_decay, global_clipnorm=self.clipnorm
        )


def _short_memory_adam(schedule: Any, **options: Any) -> keras.Optimizer:
    """Averages squared gradients over 100 steps, as the presets of stacked autoencoders do."""
    return keras.optimizers.Adam(schedule, beta_2=0.99, **options)


_QUICK = Recipe(7e-3, {"dropout": 0.2})
_ACCURATE = Recipe(
    7e-3,
    {"stem": "pooled", "filters": 48, "dropout": 0.2},
    optimizer_class=ConvMuon,
    batch_size=128,
    augment=("pixel_shift",),
    images_to_see=480_000,
)
_OTHER_FAMILIES = {
    "capsnet": Recipe(1e-3, {}, decoder=True),
    "efficient_capsnet": Recipe(4e-3, {}, decoder=True),
    "deepcaps": Recipe(1e-3, {}, decoder=True),
    # These two are the examples' networks, since the papers' are too slow for a CPU.
    "matrix_capsnet": Recipe(
        1e-2,
        {
            "routing": _ROUTING_CONFIGS["em"],
            "primary_capsules": 8,
            "conv_capsules": (8, 8),
            "stem_padding": "same",
            "primary_bias": True,
            "normalize_input": True,
        },
        batch_size=32,
        images_to_see=360_000,
        clipnorm=1.0,
    ),
    "group_capsnet": Recipe(
        5e-3,
        {
            "filters": (16, 32, 32, 64, 64),
            "conv_capsules": (4, 8, 8, 16),
            "control_points": 3,
            "hidden_activation": "relu",
            "normalize_features": True,
        },
        batch_size=32,
        clipnorm=1.0,
    ),
    "steerable_capsnet": Recipe(1e-2, {}),
}
# None of these mirrors an image, since signs and text have a handedness.
_PHOTO_CHANGES = ("shift", "rotate", "zoom", "brightness", "contrast", "resize_filter")
_PHOTOS = Recipe(
    7e-3,
    {"stem": "residual", "filters": 48, "dropout": 0.2},
    optimizer_class=ConvMuon,
    batch_size=128,
    augment=_PHOTO_CHANGES,
    images_to_see=300_000,
    min_steps=1400,
    validation_split=0.1,
    for_few_photos={"batch_size": 32, "augment": (*_PHOTO_CHANGES, "crop")},
)
_HEAD = Recipe(
    2e-3, {}, batch_size=32, augment=("resize_filter",), images_to_see=50_000, validation_split=0.1
)
FINE_TUNING = Recipe(2e-4, {}, augment=(*_PHOTO_CHANGES, "crop"))
_SEGMENTER = Recipe(
    2e-2,
    {},
    optimizer_class=ConvMuon,
    batch_size=8,
    augment=("shift", "rotate", "zoom", "brightness", "contrast"),
    images_to_see=50_000,
    min_steps=3000,
    validation_split=0.1,
)
_PUBLISHED_SEGMENTER = replace(
    _SEGMENTER, peak_learning_rate=1e-3, optimizer_class=keras.optimizers.AdamW, decoder=True
)
_SERIES = Recipe(5e-3, {"dropout": 0.2}, batch_size=16, images_to_see=100_000, min_steps=1000)
_CLUSTERS = Recipe(
    3e-3,
    {},
    optimizer_class=_short_memory_adam,
    images_to_see=600_000,
    min_steps=4000,
    max_epochs=200,
    weight_decay=0.0,
)
RECIPES = {
    CLUSTER: dict.fromkeys(TASK_MODELS[CLUSTER].values(), _CLUSTERS),
    SEGMENT: {
        "capsule_segmenter": _SEGMENTER,
        "unet": replace(_SEGMENTER, model_options={"preset": "unet"}),
        "segcaps": replace(_PUBLISHED_SEGMENTER, model_options={"preset": "segcaps"}),
        "ucaps": replace(_PUBLISHED_SEGMENTER, model_options={"preset": "ucaps"}),
    },
    SIGNAL: dict.fromkeys(TASK_MODELS[SIGNAL].values(), _SERIES),
    QUICK: {DEFAULT_MODEL: _QUICK, **_OTHER_FAMILIES, WITHOUT_CAPSULES: _QUICK},
    "accurate": {DEFAULT_MODEL: _ACCURATE, WITHOUT_CAPSULES: _ACCURATE},
    PHOTOS: {
        DEFAULT_MODEL: _PHOTOS,
        **{
            name: replace(each, augment=_PHOTO_CHANGES, validation_split=0.1)
            for name, each in _OTHER_FAMILIES.items()
        },
        WITHOUT_CAPSULES: _PHOTOS,
        **dict.fromkeys(HEADS.values(), _HEAD),
        "feature_autoencoder": Recipe(
            5e-3, {}, batch_size=16, images_to_see=20_000, validation_split=0.2
        ),
    },
}


def recipe_for(name: str, model_name: str) -> Recipe:
    if model_name not in RECIPES[name]:
        allowed = f"{' or '.join(RECIPES[name])} with --recipe {name}"
        raise invalid("--model", allowed, model_name, "Leave out one of the two flags.")
    return RECIPES[name][model_name]
