"""Transforming auto-encoders (Hinton, Krizhevsky and Wang, 2011): poses without labels.

python examples/transforming_autoencoder.py --data mnist
"""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
from matplotlib.figure import Figure
from scipy.stats import linregress

import keras_capsules as kc

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--data", metavar="NAME_OR_PATH", help="default: mnist")
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--paper", action="store_true", help="without the loss on the poses")
parser.add_argument("--out", type=Path, default=Path("runs/transforming"), metavar="DIR")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--quick", action="store_true", help="on the embedded digits")
kc.distribute.add_flags(parser)
arguments = parser.parse_args()
strategy = kc.distribute.get_strategy(arguments.strategy)
out = kc.distribute.output_folder(strategy, arguments.out)
keras.config.set_dtype_policy(arguments.precision)

keras.utils.set_random_seed(arguments.seed)
data = kc.datasets.load(arguments.data or ("digits" if arguments.quick else "mnist"))


def stereo_pairs(images: Any, seed: int) -> kc.datasets.Pairs:
    """These need no images. Drawing them is slow, so there are fewer."""
    size, share = (12, 2) if arguments.quick else (24, 10)
    return kc.datasets.stereo_pairs(len(images) // share, size=size, seed=seed)


def recovered_shifts(model: Any, pairs: kc.datasets.Pairs) -> Any:
    """Averages how far the poses moved. A capsule that is absent has no pose to trust."""
    before, after = model.encode(pairs.images), model.encode(pairs.targets)
    weights = np.minimum(before["activation"], after["activation"])[..., None]
    return (weights * (after["pose"] - before["pose"])).sum(1) / weights.sum(1)


def matrix_changes(model: Any, pairs: kc.datasets.Pairs) -> tuple[Any, Any]:
    """Returns how each entry of each pose should change, and how it does."""
    before, after = (model.encode(each)["pose"] for each in (pairs.images, pairs.targets))
    moved = pairs.transformations[:, None] @ before.reshape(len(before), -1, 3, 3)
    return moved.ravel() - before.ravel(), (after - before).ravel()


def line(true: Any, found: Any) -> dict[str, float]:
    fit = linregress(true, found)
    return {"r_squared": float(fit.rvalue**2), "slope": float(fit.slope)}


def squared_error(images: Any, targets: Any) -> float:
    return float(np.square(images - targets).sum((1, 2, 3)).mean())


tasks: dict[str, tuple[str, Callable[..., kc.datasets.Pairs]]] = {
    "shift": ("shift", kc.datasets.shifted_pairs),
    "affine": ("matrix", kc.datasets.warped_pairs),
    "stereo": ("matrix", stereo_pairs),
}
figure = Figure(figsize=(9, 9), layout="constrained")
results: dict[str, dict[str, Any]] = {}

for (name, (transformation, new_pairs)), axes in zip(
    tasks.items(), figure.subplots(3), strict=True
):
    test = new_pairs(data.x_test, seed=arguments.seed)
    shape = test.images.shape[1:]
    weight = 0 if arguments.paper else {"shift": 5, "matrix": 100}[transformation]
    with strategy.scope():
        model = kc.models.TransformingAutoencoder(
            shape, transformation=transformation, consistency_weight=weight
        )
        model.compile(keras.optimizers.Adam())
    start = time.perf_counter()
    for epoch in range(arguments.epochs):
        pairs = new_pairs(data.x_train, seed=arguments.seed + 1 + epoch)
        model.optimizer.learning_rate = 0.01 * (1 - epoch / arguments.epochs)
        batches = kc.distribute.batches(strategy, pairs.x, pairs.targets, batch_size=64, seed=epoch)
        model.fit(batches, shuffle=False, verbose=2)
    seconds = time.perf_counter() - start
    model = kc.distribute.local_copy(model)
    model.save(out / f"{name}.keras")

    drawn = model.predict(test.x, verbose=0)
    results[name] = {
        "train_seconds": round(seconds, 1),
        "squared_error": squared_error(drawn, test.targets),
        "error_of_copying": squared_error(test.images, test.targets),
    }
    if name == "shift":
        recovered = recovered_shifts(model, test)
        for index, axis in enumerate(["dx", "dy"]):
            results[name][axis] = line(test.transformations[:, index], recovered[:, index])
    else:
        results[name]["poses"] = line(*matrix_changes(model, test))

    rows = [np.hstack(list(each[:12, ..., 0])) for each in (test.images, drawn, test.targets)]
    axes.imshow(np.vstack(rows), cmap="gray", vmin=0, vmax=1)
    axes.set(title=name.capitalize(), xticks=[])
    axes.set_yticks((np.arange(3) + 0.5) * len(rows[0]), ["input", "output", "target"])

figure.savefig(out / "transformations.png")
(out / "results.json").write_text(json.dumps(results, indent=2) + "\n")
print(results)
