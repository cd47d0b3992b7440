"""A capsule network on a Cloud TPU VM or a pod, on JAX or TensorFlow. Not run on a TPU.

KERAS_BACKEND=jax python examples/tpu.py --strategy tpu --data fashion-mnist

docs/how-to/distribution.md tells what to install, and colab.ipynb is the same for Colab and Kaggle.
After a stop, the same command goes on from the last epoch, if `--out` is on a disk that outlasts
the machine, such as a mounted bucket.
"""

import argparse
import json
from pathlib import Path

import keras
import numpy as np
from matplotlib.figure import Figure

import keras_capsules as kc

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--data", metavar="NAME_OR_PATH", help="default: fashion-mnist")
parser.add_argument("--epochs", type=int, default=20)
parser.add_argument("--out", type=Path, default=Path("runs/tpu"), metavar="DIR")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--quick", action="store_true", help="a short run on the embedded digits")
kc.distribute.add_flags(parser)
# A TPU multiplies in bfloat16 anyway, and needs no loss scaling with it.
parser.set_defaults(precision="mixed_bfloat16")
arguments = parser.parse_args()

# Starting a TPU wipes its memory, so this comes before anything else.
strategy = kc.distribute.get_strategy(arguments.strategy)
out = kc.distribute.output_folder(strategy, arguments.out)
keras.config.set_dtype_policy(arguments.precision)
keras.utils.set_random_seed(arguments.seed)

# Each new batch shape costs a compilation, so `batches` drops the short last one.
data = kc.datasets.load(arguments.data or ("digits" if arguments.quick else "fashion-mnist"))
batch_size = (32 if arguments.quick else 128) * strategy.num_replicas_in_sync
batches = kc.distribute.batches(
    strategy, data.x_train, data.y_train, batch_size=batch_size, seed=arguments.seed
)
epochs = 3 if arguments.quick else arguments.epochs
steps = epochs * len(batches)
schedule = keras.optimizers.schedules.CosineDecay(
    0.0, steps - steps // 10, warmup_target=7e-3, warmup_steps=steps // 10
)

with strategy.scope():
    model = kc.models.compact_capsnet(data.input_shape, data.num_classes, dropout=0.2)
    model.compile(
        keras.optimizers.AdamW(schedule, weight_decay=0.1),
        metrics=["accuracy"],
        # Under TensorFlow, a TPU would wait for Python between steps.
        steps_per_execution=16 if type(strategy).__name__.startswith("TPU") else 1,
    )

# A run with other settings must not go on from this one's weights.
settings = (data.name, epochs, batch_size, arguments.seed, arguments.precision)
backup = kc.distribute.Backup(arguments.out / "-".join(["backup", *map(str, settings)]))
done = backup.restore(model)
model.fit(batches, initial_epoch=done, epochs=epochs, callbacks=[backup], shuffle=False, verbose=2)

# Testing and export use a copy that belongs to no strategy.
model = kc.distribute.local_copy(model)
model.save(out / "model.keras")
calibration = np.random.default_rng(arguments.seed).choice(data.x_train, 200)
print(
    kc.export.to_tflite(
        model, out / "model.tflite", quantization="int8", calibration_data=calibration
    )
)
_, accuracy = model.evaluate(data.x_test, data.y_test, batch_size=256, verbose=0)

figure = Figure(figsize=(9, 3.5), layout="constrained")
for axes, name in zip(figure.subplots(1, 2), ("loss", "accuracy"), strict=True):
    axes.plot(range(1, len(backup.history[name]) + 1), backup.history[name], "o-")
    axes.set(xlabel="Epoch", title=f"Training {name}")
    axes.locator_params("x", integer=True)
figure.savefig(out / "training.png")

results = {
    "replicas": strategy.num_replicas_in_sync,
    "train_seconds": round(backup.seconds, 1),
    "test_accuracy": accuracy,
}
(out / "results.json").write_text(json.dumps(results, indent=2) + "\n")
backup.delete()
print(results)
