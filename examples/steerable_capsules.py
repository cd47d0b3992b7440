"""Steerable capsules: train on upright images, and read class and pose at any angle.

python examples/steerable_capsules.py --data mnist
python examples/steerable_capsules.py --data FLOWERS --image-size 64 --epochs 20
"""

import argparse
import dataclasses
import json
import time
from pathlib import Path
from typing import Any

import keras
import numpy as np
from matplotlib.figure import Figure
from scipy import ndimage

import keras_capsules as kc

MODELS = {"capsules": "Steerable capsules", "cnn": "CNN", "augmented_cnn": "CNN, trained on turns"}
ANGLES = range(0, 360, 15)
BATCH_SIZE = 64

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--data", metavar="NAME_OR_PATH", help="default: mnist")
parser.add_argument("--image-size", type=int, metavar="SIDE", help="for a folder of photos")
parser.add_argument("--epochs", type=int, default=8)
parser.add_argument("--learning-rate", type=float, default=0.01)
parser.add_argument("--iterations", type=int, default=0, help="routing passes after the first mean")
parser.add_argument("--last-strides", type=int, choices=(1, 2), default=2, help="1 is more exact")
parser.add_argument("--models", nargs="+", choices=MODELS, help="default: all")
parser.add_argument("--validate", action="store_true", help="score on held-out training images")
parser.add_argument("--out", type=Path, default=Path("runs/steerable"), metavar="DIR")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--quick", action="store_true", help="capsules alone, on the embedded digits")
kc.distribute.add_flags(parser)
arguments = parser.parse_args()
strategy = kc.distribute.get_strategy(arguments.strategy)
out = kc.distribute.output_folder(strategy, arguments.out)
keras.config.set_dtype_policy(arguments.precision)

source = arguments.data or ("digits" if arguments.quick else "mnist")
# The embedded digits are 8x8, which is too coarse to turn.
size = arguments.image_size or {"digits": 16}.get(source)
data = kc.datasets.load(source, image_size=size, validation_split=0.04 * arguments.validate)
if arguments.validate:
    data = dataclasses.replace(data, x_test=data.x_val, y_test=data.y_val)
rng = np.random.default_rng(arguments.seed)

# A turn loses the corners, so no model gets to see them.
rows, columns = (np.linspace(-1, 1, side + 2)[1:-1] for side in data.input_shape[:2])
is_inside = (np.hypot(rows[:, None], columns) <= 1)[..., None]
x_train, x_test = (each[:] * is_inside for each in (data.x_train, data.x_test))
labels = np.arange(len(x_test)), data.y_test


def turned(images: Any, degrees: Any) -> Any:
    """Turns images clockwise, by one angle or by one each."""
    pairs = zip(images, np.broadcast_to(degrees, len(images)), strict=True)
    return np.stack([ndimage.rotate(x, -by, reshape=False, order=1) for x, by in pairs]) * is_inside


def trained(name: str) -> Any:
    keras.utils.set_random_seed(arguments.seed)
    steps = arguments.epochs * len(x_train) // BATCH_SIZE
    sizes = data.input_shape, data.num_classes
    with strategy.scope():
        if name == "capsules":
            model = kc.models.steerable_capsnet(
                *sizes, last_strides=arguments.last_strides, iterations=arguments.iterations
            )
        else:
            model = kc.models.compact_cnn(*sizes, dropout=0.2)
        rate = keras.optimizers.schedules.CosineDecay(arguments.learning_rate, steps)
        optimizer = keras.optimizers.AdamW(rate, weight_decay=0.05)
        model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    for epoch in range(arguments.epochs):
        x = x_train
        if name == "augmented_cnn":
            x = turned(x, rng.uniform(0, 360, len(x)))
        batches = kc.distribute.batches(
            strategy, x, data.y_train, batch_size=BATCH_SIZE, seed=epoch
        )
        model.fit(batches, shuffle=False, verbose=2)
    return kc.distribute.local_copy(model)


def accuracy(scores: Any) -> float:
    return float(np.mean(scores.argmax(1) == data.y_test))


def pose_error(before: Any, after: Any) -> float:
    """The mean angle by which the true class's pose misses the image's turn. Chance gives 90."""
    first, second = (each["pose"][labels] @ [1, 1j] for each in (before, after))
    misses = np.angle(second * first.conj() / np.exp(1j * np.radians(random_angles)), deg=True)
    return float(np.where(first * second, abs(misses), 90).mean())


def draw_poses(model: Any, figure: Any) -> None:
    """Shows one test image of each of three classes, turning, with its class's pose."""
    shown = np.unique(data.y_test, return_index=True)[1][-3:]
    grid = figure.subplots(len(shown), 12, squeeze=False)
    for row, index in zip(grid, shown, strict=True):
        images = turned(x_test[[index] * len(row)], np.arange(0, 360, 30))
        angles = model.predict_angles(images)[:, data.y_test[index]]
        for axes, image, angle in zip(row, images, angles, strict=True):
            axes.imshow(image.squeeze().clip(0, 1), cmap="gray", extent=(-1, 1, 1, -1))
            tip = 0.6 * np.cos(angle), 0.6 * np.sin(angle)
            axes.arrow(0, 0, *tip, facecolor="tab:red", edgecolor="white", width=0.06, lw=0.5)
            axes.set_axis_off()


names = arguments.models or (["capsules"] if arguments.quick else MODELS)
# Only capsules have poses to draw above the curves.
num_panels = 1 + ("capsules" in names)
figure = Figure(figsize=(10, 3 * num_panels), layout="constrained")
panels = figure.subfigures(num_panels, squeeze=False)[:, 0]
curves = panels[-1].subplots()
random_angles = rng.uniform(0, 360, len(x_test))
x_turned = turned(x_test, random_angles)
results: dict[str, Any] = {}

for name in names:
    start = time.perf_counter()
    model = trained(name)
    results[name] = found = {"train_seconds": round(time.perf_counter() - start, 1)}
    model.save(out / f"{name}.keras")
    by_angle = [accuracy(model.predict(turned(x_test, by), 200, verbose=0)) for by in ANGLES]
    found["weights"] = model.count_params()
    found["upright"], found["worst"], found["best"] = by_angle[0], min(by_angle), max(by_angle)
    found["random_angles"] = accuracy(model.predict(x_turned, 200, verbose=0))
    curves.plot(ANGLES, by_angle, "o-", label=MODELS[name])
    if name != "capsules":
        continue

    found["pose_error"] = pose_error(model.encode(x_test), model.encode(x_turned))
    draw_poses(model, panels[0])
    # The encoder gives poses as well as scores. Expect a warning, since the exporter also compares
    # the poses of absent classes, which are mostly noise.
    report = kc.export.to_tflite(
        model.encoder,
        out / "encoder.tflite",
        quantization="int8",
        calibration_data=x_train[rng.permutation(len(x_train))[:200]],
        min_agreement=0.95,
    )
    before, after = map(kc.export.TFLiteModel(report.path).predict, (x_test, x_turned))
    found["int8_random_angles"] = accuracy(after["activation"])
    found["int8_pose_error"] = pose_error(before, after)

results["test_accuracy"] = next(iter(results.values()))["upright"]
curves.set(xlabel="Turn, in degrees", ylabel="Accuracy", xticks=ANGLES[::3])
curves.legend()
figure.savefig(out / "poses.png")
(out / "results.json").write_text(json.dumps(results, indent=2) + "\n")
print(results)
