"""Stacked capsule autoencoders (Kosiorek, Sabour, Teh and Hinton, 2019): classes without labels.

python examples/stacked_autoencoder.py --data mnist
"""

import argparse
import dataclasses
import itertools
import json
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

import keras_capsules as kc

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--data", metavar="NAME_OR_PATH", help="default: mnist")
parser.add_argument("--preset", choices=["contrastive", "cpu", "paper"], default="contrastive")
parser.add_argument("--steps", type=int, help="rounded to equal epochs; default: the preset's")
parser.add_argument("--out", type=Path, default=Path("runs/stacked"), metavar="DIR")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--quick", action="store_true", help="on the embedded digits")
kc.distribute.add_flags(parser)
arguments = parser.parse_args()
strategy = kc.distribute.get_strategy(arguments.strategy)
out = kc.distribute.output_folder(strategy, arguments.out)
keras.config.set_dtype_policy(arguments.precision)

keras.utils.set_random_seed(arguments.seed)
data = kc.datasets.load(arguments.data or ("digits" if arguments.quick else "mnist"))
preset = kc.models.stacked_preset(arguments.preset)
steps = arguments.steps or (600 if arguments.quick else preset.steps)
epochs = math.ceil(steps / 1000)
preset = dataclasses.replace(preset, steps=steps - steps % epochs)


def placed(images: Any, seed: int) -> Any:
    return kc.datasets.on_canvas(images, preset.canvas, seed=seed) if preset.canvas else images


def batches() -> Iterator[tuple[Any]]:
    """No label comes near the training."""
    rng = np.random.default_rng(arguments.seed)
    for step in itertools.count():
        yield (placed(data.x_train[rng.integers(len(data.x_train), size=preset.batch_size)], step),)


x_train, x_test = placed(data.x_train, 0), placed(data.x_test, 1)
changes: dict[str, Any] = {"num_classes": data.num_classes}
if x_train.shape[1] < 16:
    changes |= {"filters": (16, 32), "strides": 1, "template_size": 3, "sampled_pixels": None}
with strategy.scope():
    model = preset.new_model(x_train.shape[1:], **changes)


def accuracies(train: Any, test: Any) -> dict[str, float]:
    """Both classifiers are fitted on the training split alone."""
    clusters = kc.metrics.cluster_and_match(train, data.y_train, seed=arguments.seed)
    probe = kc.metrics.linear_probe(train, data.y_train)
    return {"clusters": clusters.score(test, data.y_test), "probe": probe.score(test, data.y_test)}


def object_accuracies(model: Any) -> dict[str, dict[str, float]]:
    train, test = (model.encode(each, batch_size=256) for each in (x_train, x_test))
    names = {"prior": "object_activation", "posterior": "object_posterior"}
    return {title: accuracies(train[name], test[name]) for title, name in names.items()}


def in_colors(shares: Any) -> Any:
    """Gives each part or object its own hue."""
    hues = colormaps["hsv"](np.arange(shares.shape[1]) * 0.382 % 1)[:, :3]
    return np.einsum("bkhw,kc->bhwc", shares.mean(-1), hues)


pixel_clusters = kc.metrics.cluster_and_match(x_train, data.y_train, seed=arguments.seed)
results: dict[str, Any] = {
    "pixels": {"clusters": pixel_clusters.score(x_test, data.y_test)},
    "untrained": object_accuracies(kc.distribute.local_copy(model)),
}
start = time.perf_counter()
model.fit(batches(), epochs=epochs, steps_per_epoch=steps // epochs, shuffle=False, verbose=2)
results["train_seconds"] = round(time.perf_counter() - start, 1)
model = kc.distribute.local_copy(model)
model.save(out / "model.keras")

results["trained"] = object_accuracies(model)
results["mse"] = model.evaluate(x_test, batch_size=256, verbose=0, return_dict=True)["mse"]
targets = np.asarray(model.part_autoencoder.targets(x_test))
results["mse_of_the_mean_image"] = float(targets.var(0).mean())
kc.export.to_tflite(model.encoder, out / "encoder.tflite", verification_data=x_test[:100])

shown = x_test[:16]
rows = {
    "Templates": np.pad(model.templates(), [(0, 0), (0, 0), (0, 1), (0, 0)], constant_values=0.5),
    "Images": shown,
    "Redrawn from parts": model.reconstruct(shown),
    "A colour for each part": in_colors(model.decompose(shown)),
    "Redrawn from the objects' votes, a colour for each object": in_colors(
        model.decompose(shown, source="objects")
    ),
}
figure = Figure(figsize=(12, 6), layout="constrained")
for axes, (title, images) in zip(figure.subplots(len(rows)), rows.items(), strict=True):
    axes.imshow(np.hstack(list(images)).clip(0, 1), cmap="gray", vmin=0, vmax=1)
    axes.set(title=title, xticks=[], yticks=[])
figure.savefig(out / "parts_and_objects.png")
(out / "results.json").write_text(json.dumps(results, indent=2) + "\n")
print(results)
