"""The CapsNet of Sabour, Frosst and Hinton (2017), and what its decoder draws.

python examples/dynamic_routing.py --data mnist
"""

import argparse
import json
from pathlib import Path

import keras
import numpy as np
from matplotlib.figure import Figure

import keras_capsules as kc

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--data", metavar="NAME_OR_PATH", help="default: mnist")
parser.add_argument("--epochs", type=int, default=1)
parser.add_argument("--out", type=Path, default=Path("runs/capsnet"), metavar="DIR")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--quick", action="store_true", help="a narrow network on the embedded digits")
arguments = parser.parse_args()
keras.utils.set_random_seed(arguments.seed)

data = kc.datasets.load(arguments.data or ("digits" if arguments.quick else "mnist"))
x_train, y_train, x_test = data.x_train, data.y_train, data.x_test
if arguments.quick:
    x_train, y_train = x_train[:1500], y_train[:1500]
# Two 9x9 windows need at least 17x17 pixels, so tiny images are enlarged.
if min(data.input_shape[:2]) < 17:
    x_train, x_test = (np.array(keras.ops.image.resize(x, (24, 24))) for x in (x_train, x_test))
arguments.out.mkdir(parents=True, exist_ok=True)

# With no widths given, these are the paper's sizes, decoder included.
if arguments.quick:
    model = kc.models.capsnet(x_train.shape[1:], data.num_classes, filters=16, primary_capsules=4)
else:
    model = kc.models.capsnet(x_train.shape[1:], data.num_classes)

# The loss is the paper's: margin loss, plus the error in redrawing each image from its
# true class's capsule. The paper trains for hundreds of epochs on shifted images; a
# learning rate that warms up and decays within the run suits a short one better.
epochs = 10 if arguments.quick else arguments.epochs
steps = epochs * len(x_train) // 64
schedule = keras.optimizers.schedules.CosineDecay(
    0.0,
    steps - steps // 10,
    warmup_target=2e-3 if arguments.quick else 1e-3,
    warmup_steps=steps // 10,
)
model.compile(keras.optimizers.Adam(schedule), metrics=["accuracy"])
model.fit(x_train, y_train, batch_size=64, epochs=epochs, verbose=2)
_, accuracy = model.evaluate(x_test, data.y_test, verbose=0)
model.save(arguments.out / "model.keras")

# Without labels the decoder draws from the longest capsule. Given a wrong label, it
# has only that class's short capsule to go on.
images, labels = x_test[:10], data.y_test[:10]
rows = {
    "input": images,
    "longest\ncapsule": model.reconstruct(images),
    "next\nclass": model.reconstruct(images, (labels + 1) % data.num_classes),
}
figure = Figure(figsize=(10, 3.2), layout="constrained")
grid = figure.subplots(len(rows), len(images), squeeze=False)
for row, (title, pictures) in zip(grid, rows.items(), strict=True):
    row[0].set_ylabel(title)
    for axes, picture in zip(row, pictures, strict=True):
        axes.imshow(picture, cmap="gray", vmin=0, vmax=1)
        axes.set(xticks=[], yticks=[])
figure.savefig(arguments.out / "reconstructions.png")

results = {
    "weights": model.count_params(),
    "test_accuracy": accuracy,
    "reconstruction_mse": float(np.mean((model.reconstruct(x_test) - x_test) ** 2)),
}
(arguments.out / "results.json").write_text(json.dumps(results, indent=2) + "\n")
print(results)
