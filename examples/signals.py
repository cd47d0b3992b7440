"""Sensor signals of varying length: from raw values to a file for a microcontroller.

python examples/signals.py
python examples/signals.py --data PATH/TO/class_folders_of_csv_files
"""

import argparse
import json
from pathlib import Path

import keras
import numpy as np
from matplotlib.figure import Figure

import keras_capsules as kc

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--data", type=Path, metavar="PATH", help="(default: generated vibrations)")
parser.add_argument("--out", type=Path, default=Path("runs/signals"), metavar="DIR")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--quick", action="store_true", help="fewer epochs, for a few seconds")
kc.distribute.add_flags(parser)
arguments = parser.parse_args()
strategy = kc.distribute.get_strategy(arguments.strategy)
out = kc.distribute.output_folder(strategy, arguments.out)
keras.config.set_dtype_policy(arguments.precision)
keras.utils.set_random_seed(arguments.seed)


def write_vibrations(path: Path, count: int = 600, steps: int = 128) -> Path:
    """A motor shakes in two directions, and each fault adds a pattern of its own."""
    rng = np.random.default_rng(arguments.seed)
    x, y = np.zeros((count, steps, 2)), rng.choice(["sound", "misaligned", "worn"], count)
    for series, label in zip(x, y, strict=True):
        angle = rng.uniform(0.25, 0.45) * np.arange(rng.integers(64, steps + 1)) + rng.uniform(0, 7)
        faults = {"misaligned": 0.5 * np.sin(2 * angle), "worn": 1.5 * (angle % 4 < 0.4)}
        shaking = np.stack([np.sin(angle) + faults.get(label, 0), np.cos(angle) + 9.81], 1)
        # A shorter series ends in zeros.
        series[: len(angle)] = shaking + rng.normal(0, 0.2, shaking.shape)
    np.savez(path, x=x, y=y, channel_names=["sideways", "vertical"])
    return path


path = arguments.data or write_vibrations(out / "vibrations.npz")
data = kc.datasets.load_signals(path, seed=arguments.seed)

with strategy.scope():
    model = kc.models.signal_capsnet(data.input_shape, data.num_classes, mask_zero=data.mask_zero)
model.class_names, model.channel_names = data.class_names, data.channel_names

# The model keeps each channel's mean and deviation, so the data needs no scaling, here or later.
model.adapt(data.x_train)

batches = kc.distribute.batches(
    strategy, data.x_train, data.y_train, batch_size=16, seed=arguments.seed
)
epochs = 8 if arguments.quick else 30
rate = keras.optimizers.schedules.CosineDecay(5e-3, epochs * len(batches))
with strategy.scope():
    model.compile(keras.optimizers.Adam(rate), metrics=["accuracy"])
model.fit(batches, epochs=epochs, shuffle=False, verbose=2)
model = kc.distribute.local_copy(model)
model.save(out / "model.keras")

report = kc.export.to_tflite(
    model, out / "model.tflite", quantization="int8", calibration_data=data.x_train[:200]
)
kc.export.to_c_header(report.path, out / "model.h")
scores = kc.export.TFLiteModel(report.path).predict(data.x_test)

rows = np.unique(data.y_test, return_index=True)[1][:5]
figure = Figure(figsize=(3.5 * len(rows), 2.6), layout="constrained")
for row, axes in zip(rows, figure.subplots(1, len(rows), squeeze=False)[0], strict=True):
    axes.plot(data.x_test[row][data.x_test[row].any(1)])
    label, guess = (data.class_names[each] for each in (data.y_test[row], scores[row].argmax()))
    axes.set_title(f"{label}\npredicted: {guess}, {scores[row].max():.2f}", parse_math=False)
figure.savefig(out / "signals.png")

results = {
    "test_accuracy": float(np.mean(scores.argmax(-1) == data.y_test)),
    "tflite_agreement": report.agreement,
    "tflite_bytes": report.size_bytes,
}
(out / "results.json").write_text(json.dumps(results, indent=2) + "\n")
print(results)
