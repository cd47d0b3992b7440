"""Trains one network with every routing, and with controls that have none.

    python -m benchmarks.routings --data GTSRB --labels GTSRB/Final_Training/Images/*/GT-*.csv \\
        GTSRB/Final_Test/GT-final_test.csv

All runs have the same stem and optimizer, and those of one seed the same batches. Training only
shifts the images. The test images are then also seen from the side and at a slant, as training
never showed them. Finished runs are kept in --out, so a stopped benchmark goes on: empty that
folder after you change a head. Leave the machine idle for the last call, which times a step.
"""

import argparse
import json
import math
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import keras
import numpy as np
from matplotlib.figure import Figure
from scipy import ndimage

import keras_capsules as kc
from benchmarks.measure import Job, Measurement, measure
from benchmarks.routing_models import BATCH_SIZE, HEADS, new_model, weights_in_use
from keras_capsules._common.types import Array
from keras_capsules.cli._recipe import Recipe

# How far the camera has moved around the object, and at most how far it has rolled, in degrees.
VIEWS = {"Test": (0, 0), "From 30°": (30, 15), "From 50°": (50, 25)}
_CAMERA_DISTANCE = 4


def seen_from(images: Array, degrees: float, roll: float) -> Array:
    """Tilts each image, as a flat object, about an axis in a random direction."""
    if not degrees:
        return images
    rng = np.random.default_rng(0)
    axes, rolls = np.radians(rng.uniform((0, -roll), (360, roll), (len(images), 2))).T
    tilt, (height, width) = math.radians(degrees), images.shape[1:3]
    depth = _CAMERA_DISTANCE * max(height, width) / 2
    tilted = np.array([[math.cos(tilt), 0, 0], [0, 1, 0], [math.sin(tilt) / depth, 0, 1]])
    centre = np.array([[1, 0, (width - 1) / 2], [0, 1, (height - 1) / 2], [0, 0, 1]])
    forward = centre @ _turns(axes + rolls) @ tilted @ _turns(-axes) @ np.linalg.inv(centre)
    rows, columns, channels = np.indices(images.shape[1:])
    pixels = np.stack([columns, rows, np.ones_like(rows)])
    # Keras's `affine_transform` has perspective on TensorFlow alone.
    seen = np.empty_like(images)
    for image, backward, out in zip(images, np.linalg.inv(forward), seen, strict=True):
        x, y, scale = np.tensordot(backward, pixels, 1)
        ndimage.map_coordinates(image, [y / scale, x / scale, channels], out, 1, "nearest")
    return seen


def _turns(angles: Array) -> Array:
    cos, sin, zero = np.cos(angles), np.sin(angles), 0 * angles
    return np.array([[cos, -sin, zero], [sin, cos, zero], [zero, zero, zero + 1]]).transpose(
        2, 0, 1
    )


def read_data(source: str, labels: list[Path] | None, *, validate: bool) -> kc.datasets.Dataset:
    """Holds the images in memory, since every run reads them again."""
    data = kc.datasets.load(
        source, labels=labels, validation_split=0.1 * validate, group_duplicates=True
    )
    x, y = (data.x_val, data.y_val) if validate else (data.x_test, data.y_test)
    return replace(data, x_train=data.x_train[:], x_test=x[:], y_test=y)


def run(head: str, data: kc.datasets.Dataset, epochs: int, seed: int, file: Path) -> dict[str, Any]:
    keras.utils.set_random_seed(seed)
    model = new_model(head, data.input_shape, data.num_classes)
    batches = data.batches(batch_size=BATCH_SIZE, augment="shift", drop_remainder=True, seed=seed)
    # This is the command's optimizer for photos. With AdamW, some routings need far more epochs.
    recipe = Recipe(7e-3, {}, optimizer_class=kc.optimizers.ConvMuon)
    optimizer = recipe.optimizer(epochs * (len(data.x_train) // BATCH_SIZE))
    loss = kc.losses.MarginLoss() if HEADS[head].routing else "sparse_categorical_crossentropy"
    model.compile(optimizer, loss, metrics=["accuracy"])
    model.fit(batches, epochs=epochs, shuffle=False, verbose=2)

    answers = {
        name: model.predict(seen_from(data.x_test, *view), 256, verbose=0).argmax(1)
        for name, view in VIEWS.items()
    }
    found = {name: float(np.mean(each == data.y_test)) for name, each in answers.items()}
    sample = data.x_train[np.random.default_rng(0).permutation(len(data.x_train))[:200]]
    with warnings.catch_warnings(action="ignore", category=kc.export.ExportWarning):
        kc.export.to_tflite(
            model, file, quantization="int8", calibration_data=sample, min_agreement=0
        )
    in_int8 = kc.export.TFLiteModel(file).predict(data.x_test).argmax(1)
    return found | {
        "int8": float(np.mean(in_int8 == answers["Test"])),
        "weights": weights_in_use(head, model),
    }


def print_table(runs: dict[str, list[dict[str, Any]]], steps: dict[str, Measurement]) -> None:
    columns = ["Weights", *VIEWS, "Agreement in int8", "Step, ms", "Peak, MB"]
    print(f"| Head | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for head, seeds in runs.items():
        percent = [[100 * each[name] for each in seeds] for name in (*VIEWS, "int8")]
        cells = [f"{np.mean(each):.1f} ± {np.ptp(each) / 2:.1f}" for each in percent]
        cells += [f"{steps[head].step_ms:.0f}", f"{steps[head].peak_mb:.0f}"]
        print(f"| {HEADS[head].title} | {seeds[0]['weights']:,} | {' | '.join(cells)} |")


def plot(runs: dict[str, list[dict[str, Any]]], steps: dict[str, Measurement], path: Path) -> None:
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    *panels, times = figure.subplots(1, len(VIEWS) + 1, sharey=True)
    for head, seeds in reversed(runs.items()):
        title, color = HEADS[head].title, "tab:gray" if HEADS[head].is_control else "tab:blue"
        for axes, name in zip(panels, VIEWS, strict=True):
            axes.plot([100 * x[name] for x in seeds], [title] * len(seeds), "o", c=color, alpha=0.6)
            axes.set_xlabel(f"{name}: accuracy, %")
            axes.grid(True, axis="y", alpha=0.3)
        times.barh(title, steps[head].step_ms, color=color)
    times.set_xlabel("Training step, ms")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", required=True, metavar="NAME_OR_PATH")
    parser.add_argument("--labels", nargs="+", type=Path, metavar="FILE.csv")
    parser.add_argument("--only", nargs="+", choices=HEADS, default=list(HEADS))
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--validate", action="store_true", help="score held-out training images")
    parser.add_argument("--no-table", action="store_true", help="train, but time nothing")
    parser.add_argument("--out", type=Path, default=Path("runs/routings"), metavar="DIR")
    arguments = parser.parse_args()

    data = read_data(arguments.data, arguments.labels, validate=arguments.validate)
    split = "val" if arguments.validate else "test"
    folder = arguments.out / f"{data.name}-{arguments.epochs}-epochs-{split}"
    folder.mkdir(parents=True, exist_ok=True)
    runs: dict[str, list[dict[str, Any]]] = {head: [] for head in arguments.only}
    for seed in arguments.seeds:
        for head, seeds in runs.items():
            if not (path := folder / f"{head}-{seed}.json").exists():
                found = run(head, data, arguments.epochs, seed, path.with_suffix(".tflite"))
                path.write_text(json.dumps(found))
            seeds.append(json.loads(path.read_text()))
            print(head, seed, seeds[-1], flush=True)
    if not arguments.no_table:
        side, _, channels = data.input_shape
        job = Job(batch=BATCH_SIZE, side=side, child_dim=channels, parents=data.num_classes)
        steps = {head: measure(replace(job, layer=f"head:{head}", seconds=6)) for head in runs}
        print_table(runs, steps)
        plot(runs, steps, folder / "routings.png")


if __name__ == "__main__":
    main()
