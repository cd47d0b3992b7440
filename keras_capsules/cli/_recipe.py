"""How `keras-capsules train` trains. Chosen for `compact_capsnet` on validation splits."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from keras_capsules import datasets, models
from keras_capsules._common.arguments import invalid
from keras_capsules.optimizers import ConvMuon

WITHOUT_CAPSULES = "compact_cnn"

_WEIGHT_DECAY = 0.1
_WARMUP_SHARE = 0.1
# Small data sets get extra epochs, until they reach about this many steps.
_MIN_STEPS = 312
_STEPS_FOR_GOOD_STATISTICS = 150
_BATCHES_FOR_STATISTICS = 40


@dataclass(frozen=True)
class Recipe:
    """The settings for one model that flags leave open."""

    peak_learning_rate: float
    model_options: Mapping[str, Any]
    optimizer_class: Callable[..., keras.Optimizer] = keras.optimizers.AdamW
    decoder: bool = False
    batch_size: int = 64
    augment: tuple[str, ...] = ()
    images_to_see: int = 420_000

    def epochs(self, num_images: int) -> int:
        usual = max(3, min(30, round(self.images_to_see / num_images)))
        return max(usual, min(100, _MIN_STEPS * self.batch_size // num_images))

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
        return self.optimizer_class(schedule, weight_decay=_WEIGHT_DECAY)


_QUICK = Recipe(7e-3, {"dropout": 0.2})
_ACCURATE = Recipe(
    7e-3,
    {"stem": "pooled", "filters": 48, "dropout": 0.2},
    optimizer_class=ConvMuon,
    batch_size=128,
    augment=("pixel_shift",),
    images_to_see=480_000,
)
RECIPES = {
    "quick": {
        "compact_capsnet": _QUICK,
        "capsnet": Recipe(1e-3, {}, decoder=True),
        "efficient_capsnet": Recipe(4e-3, {}, decoder=True),
        "deepcaps": Recipe(1e-3, {}, decoder=True),
        WITHOUT_CAPSULES: _QUICK,
    },
    "accurate": {"compact_capsnet": _ACCURATE, WITHOUT_CAPSULES: _ACCURATE},
}


def recipe_for(name: str, model_name: str) -> Recipe:
    if model_name not in RECIPES[name]:
        allowed = f"{' or '.join(RECIPES[name])} with --recipe {name}"
        raise invalid("--model", allowed, model_name, "Leave out one of the two flags.")
    return RECIPES[name][model_name]


def new_model(recipe: Recipe, name: str, data: datasets.Dataset, decoder: bool) -> keras.Model:
    options = {} if name == WITHOUT_CAPSULES else {"decoder": decoder}
    model = getattr(models, name)(
        data.input_shape, data.num_classes, **recipe.model_options, **options
    )
    if name != WITHOUT_CAPSULES:
        model.class_names = data.class_names
    return model


def update_batch_statistics(model: keras.Model, images: Any, steps: int, batch_size: int) -> None:
    """Updates batch normalisation's moving averages, which lag far behind after a short run."""
    if steps >= _STEPS_FOR_GOOD_STATISTICS or not model.non_trainable_weights:
        return
    rng = np.random.default_rng(0)
    for _ in range(_BATCHES_FOR_STATISTICS):
        model(images[rng.permutation(len(images))[:batch_size]], training=True)
