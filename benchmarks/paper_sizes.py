"""Trains a paper's network at its full size, mostly for an accelerator. Any backend will do.

    KERAS_BACKEND=jax python -m benchmarks.paper_sizes matrix --data mnist --epochs 10

Prints the scores on the test split, which is used once, at the end. Tune with --validate.
"""

import argparse
import itertools
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import keras
import numpy as np

import keras_capsules as kc

_BATCH_SIZE = 64
_Scores = dict[str, float]


def matrix(data: kc.datasets.Dataset, epochs: int) -> _Scores:
    """Has two passes, which learn faster than the paper's three. A CPU can train this one."""
    model = kc.models.matrix_capsnet(
        data.input_shape,
        data.num_classes,
        routing=kc.routing.EMRouting(2, variance_floor=1e-4),
        primary_bias=True,
        normalize_input=True,
    )
    batches = data.batches(batch_size=_BATCH_SIZE // 2, augment="pixel_shift", drop_remainder=True)
    rate = _cosine(0.01, epochs * len(batches))
    optimizer = keras.optimizers.Adam(rate, beta_2=0.95, global_clipnorm=1.0)
    model.compile(optimizer, kc.losses.SpreadLoss(0.5), metrics=["accuracy"])
    model.fit(batches, epochs=epochs, shuffle=False, verbose=2)
    return _accuracy(model, data)


def deepcaps(data: kc.datasets.Dataset, epochs: int) -> _Scores:
    """Mirrors images, so it is not for digits. The last quarter has the stricter margins."""
    model = kc.models.deepcaps(data.input_shape, data.num_classes)
    batches = data.batches(
        batch_size=2 * _BATCH_SIZE, augment=("flip", "pixel_shift"), drop_remainder=True
    )
    later = max(1, epochs // 4)
    phases = [
        (kc.losses.MarginLoss(), 1e-3, max(1, epochs - later)),
        (kc.losses.MarginLoss.hard(), 2.5e-4, later),
    ]
    for loss, peak, count in phases:
        optimizer = keras.optimizers.AdamW(_cosine(peak, count * len(batches)), weight_decay=0.1)
        model.compile(optimizer, loss, metrics=["accuracy"])
        model.fit(batches, epochs=count, shuffle=False, verbose=2)
    return _accuracy(model, data)


def stacked(data: kc.datasets.Dataset, epochs: int) -> _Scores:
    """The preset's 300,000 steps are 640 epochs of MNIST."""
    preset, rng = kc.models.stacked_preset("paper"), np.random.default_rng(0)

    def placed(images: Any, seed: int) -> Any:
        return kc.datasets.on_canvas(images, preset.canvas or images.shape[1], seed=seed)

    def batches() -> Iterator[tuple[Any]]:
        for step in itertools.count():
            rows = rng.integers(len(data.x_train), size=preset.batch_size)
            yield (placed(data.x_train[rows], step),)

    x_train, x_test = placed(data.x_train, 0), placed(data.x_test, 1)
    model = preset.new_model(x_train.shape[1:], num_classes=data.num_classes)
    steps = len(x_train) // preset.batch_size
    model.fit(batches(), epochs=epochs, steps_per_epoch=steps, shuffle=False, verbose=2)

    train, test = (model.encode(each, batch_size=500) for each in (x_train, x_test))
    scores = {}
    for name in ("object_activation", "object_posterior"):
        for fit in (kc.metrics.cluster_and_match, kc.metrics.linear_probe):
            classifier = fit(train[name], data.y_train)
            scores[f"{name}, {fit.__name__}"] = classifier.score(test[name], data.y_test)
    return scores


def _cosine(peak: float, steps: int) -> Any:
    return keras.optimizers.schedules.CosineDecay(
        0.0, steps - steps // 20, warmup_target=peak, warmup_steps=max(1, steps // 20)
    )


def _accuracy(model: keras.Model, data: kc.datasets.Dataset) -> _Scores:
    classes = model.predict(data.x_test, batch_size=100, verbose=0).argmax(-1)
    return {f"accuracy with {model.count_params():,} weights": np.mean(classes == data.y_test)}


def main() -> None:
    networks = {each.__name__: each for each in (matrix, deepcaps, stacked)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("network", choices=list(networks))
    parser.add_argument("--data", required=True, metavar="NAME_OR_PATH")
    parser.add_argument("--epochs", type=int, required=True)
    parser.add_argument("--validate", action="store_true", help="score held-out training images")
    arguments = parser.parse_args()

    keras.utils.set_random_seed(0)
    data = kc.datasets.load(arguments.data, validation_split=0.1 * arguments.validate)
    if arguments.validate:
        data = replace(data, x_test=data.x_val, y_test=data.y_val)
    start = time.perf_counter()
    scores = networks[arguments.network](data, arguments.epochs)
    print(f"Training and scoring took {time.perf_counter() - start:.0f} s")
    for name, score in scores.items():
        print(f"{name}: {score:.2%}")


if __name__ == "__main__":
    main()
