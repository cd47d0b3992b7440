"""Times `model.fit` for whole networks, on any backend and whatever devices it has.

    KERAS_BACKEND=jax python -m benchmarks.devices

Prints a Markdown table. It needs no data. Leave the machine otherwise idle.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

import keras_capsules as kc
from keras_capsules._common.backend import device_kind

_SHAPE, _CLASSES = (28, 28, 1), 10
# Each with its defaults, decoders and moving margins included.
_MODELS: dict[str, Callable[[], keras.Model]] = {
    "compact_capsnet": lambda: kc.models.compact_capsnet(_SHAPE, _CLASSES),
    "capsnet": lambda: kc.models.capsnet(_SHAPE, _CLASSES),
    "efficient_capsnet": lambda: kc.models.efficient_capsnet(_SHAPE, _CLASSES),
    "deepcaps": lambda: kc.models.deepcaps(_SHAPE, _CLASSES),
    "matrix_capsnet": lambda: kc.models.matrix_capsnet(_SHAPE, _CLASSES),
    "group_capsnet": lambda: kc.models.group_capsnet(_SHAPE, _CLASSES),
    "StackedCapsuleAutoencoder": lambda: kc.models.StackedCapsuleAutoencoder(_SHAPE),
}


def epoch_seconds(model: keras.Model, strategy: Any, batch_size: int, steps: int) -> list[float]:
    """Times four epochs. The first compiles, and each waits for the device to finish."""
    rng, count = np.random.default_rng(0), batch_size * steps
    x, y = rng.random((count, *_SHAPE), "float32"), rng.integers(_CLASSES, size=count)
    batches = kc.distribute.batches(strategy, x, y, batch_size=batch_size)
    times = [time.perf_counter()]
    clock = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: times.append(time.perf_counter())
    )
    history = model.fit(batches, epochs=4, callbacks=[clock], shuffle=False, verbose=0).history
    if not np.isfinite(history["loss"]).all():
        raise FloatingPointError(f"{model.name} had the losses {history['loss']}.")
    return list(np.diff(times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=list(_MODELS), metavar="MODEL")
    parser.add_argument("--per-replica", type=int, default=64, help="images in a step")
    parser.add_argument("--steps", type=int, default=100, help="in each of three timed epochs")
    kc.distribute.add_flags(parser)
    arguments = parser.parse_args()

    backend = keras.backend.backend()
    strategy = kc.distribute.get_strategy(arguments.strategy)
    replicas = strategy.num_replicas_in_sync
    batch_size = arguments.per_replica * replicas
    # A TPU would wait for Python between steps.
    is_tpu = type(strategy).__name__.startswith("TPU")
    keras.config.set_dtype_policy(arguments.precision)
    print(
        f"Keras {keras.version()} on {backend}, {arguments.precision}, batch {batch_size}, "
        f"replicas: {replicas}, on the {device_kind().upper()}\n\n"
        "| Model | Training step, ms | Images a second | First epoch, s |\n|---|--:|--:|--:|"
    )
    for name in arguments.only or _MODELS:
        with strategy.scope():
            model = _MODELS[name]()
            model.compile("adam", steps_per_execution=arguments.steps if is_tpu else 1)
        first, *others = epoch_seconds(model, strategy, batch_size, arguments.steps)
        step = np.median(others) / arguments.steps
        print(
            f"| `{name}` | {1000 * step:.2f} | {batch_size / step:,.0f} | {first:.0f} |", flush=True
        )


if __name__ == "__main__":
    main()
