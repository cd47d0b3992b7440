"""Capsules in three dimensions: telling solids apart, however they are turned.

python examples/volumes.py
"""

import argparse
import json
import os
from pathlib import Path

# Without oneDNN, TensorFlow's gradient of a 3D convolution is a hundred times slower on a CPU.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")

import keras
import numpy as np
from matplotlib.figure import Figure

import keras_capsules as kc

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--out", type=Path, default=Path("runs/volumes"), metavar="DIR")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--quick", action="store_true", help="fewer volumes, for a few seconds")
kc.distribute.add_flags(parser)
arguments = parser.parse_args()
strategy = kc.distribute.get_strategy(arguments.strategy)
out = kc.distribute.output_folder(strategy, arguments.out)
keras.config.set_dtype_policy(arguments.precision)
keras.utils.set_random_seed(arguments.seed)

# A CT scan or a video has the same layout: (samples, depth, height, width, channels).
data = kc.datasets.solids(3000 if arguments.quick else 10_000, seed=arguments.seed)

with strategy.scope():
    model = keras.Sequential([keras.Input(data.input_shape)])
    model.add(keras.layers.Conv3D(16, 4, strides=2, activation="relu"))  # (7, 7, 7, 16)
    model.add(kc.layers.PrimaryCapsule3D(4, 8, 3))  # (5, 5, 5, 4, 8)
    model.add(kc.layers.ConvCapsule3D(8, 8, 3, strides=2))  # (2, 2, 2, 8, 8)
    model.add(kc.CapsuleLayer(data.num_classes, 16))  # (5, 16)
    model.add(kc.layers.CapsuleActivation())

epochs = 5 if arguments.quick else 10
schedule = keras.optimizers.schedules.CosineDecay(5e-3, epochs * len(data.x_train) // 32)
with strategy.scope():
    model.compile(keras.optimizers.Adam(schedule), kc.losses.MarginLoss(), metrics=["accuracy"])
batches = kc.distribute.batches(
    strategy, data.x_train, data.y_train, batch_size=32, seed=arguments.seed
)
model.fit(batches, epochs=epochs, shuffle=False, verbose=2)
model = kc.distribute.local_copy(model)
scores = model.predict(data.x_test, verbose=0)
model.save(out / "model.keras")
report = kc.export.to_tflite(model, out / "model.tflite", verification_data=data.x_test[:100])

figure = Figure(figsize=(12, 3), layout="constrained")
for label, axes in enumerate(figure.subplots(1, data.num_classes, subplot_kw={"projection": "3d"})):
    index = np.argmax(data.y_test == label)
    axes.voxels(data.x_test[index, ..., 0] > 0, edgecolor="white", linewidth=0.2)
    guess = data.class_names[scores[index].argmax()]
    axes.set_title(f"{data.class_names[label]}\npredicted: {guess}, {scores[index].max():.2f}")
    axes.set(xticks=[], yticks=[], zticks=[], aspect="equal")
figure.savefig(out / "solids.png")

results = {
    "test_accuracy": float(np.mean(scores.argmax(-1) == data.y_test)),
    "tflite_agreement": report.agreement,
}
(out / "results.json").write_text(json.dumps(results, indent=2) + "\n")
print(results)
