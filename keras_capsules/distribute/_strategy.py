"""Choosing the devices to train on, from the backend and the environment."""

import argparse
import functools
import os
import sys
from typing import Any

import keras

from keras_capsules._common.arguments import invalid, one_of
from keras_capsules._common.backend import is_on_tensorflow, tensorflow
from keras_capsules._common.types import Strategy
from keras_capsules.distribute._cluster import check_cluster, cluster_is_set, interruptible
from keras_capsules.distribute._jax import OneDevice, jax_strategy

STRATEGIES = ("auto", "default", "mirrored", "multi_worker", "tpu")

PRECISIONS = ("float32", "mixed_float16", "mixed_bfloat16")


def get_strategy(name: str = "auto", *, tpu: str | None = None) -> Strategy:
    """Returns a strategy under which `model.fit` works.

    On TensorFlow it is a `tf.distribute` strategy, and on JAX's devices a
    `keras.distribution.DataParallel`. On every backend it has `scope()` and
    `num_replicas_in_sync`. Call this before the backend computes anything. Then make and compile
    the model, and its optimizer, loss and metrics, inside `strategy.scope()`.

    Args:
        name: On TensorFlow, `"auto"` takes the first that applies of `"tpu"`, if `tpu` or the
            environment names one; `"multi_worker"`, if `TF_CONFIG` is set; `"mirrored"`, if
            there are several GPUs; and `"default"`, one device. On JAX it takes every device,
            with those of the workers in `TF_CONFIG`. torch trains on one device.
        tpu: For TensorFlow: a Cloud TPU's name, which it looks up through Google Cloud, a
            `"grpc://"` address, or `"local"` on a TPU VM.

    Example:
        >>> strategy = kc.distribute.get_strategy()
        >>> with strategy.scope():
        ...     model = kc.models.compact_capsnet((8, 8, 1), 10)
        ...     model.compile("adam")
    """
    one_of("name", name, STRATEGIES)
    if tpu is not None and not (isinstance(tpu, str) and tpu and name in ("auto", "tpu")):
        raise invalid("tpu", "None, or a name or an address if `name` is 'auto' or 'tpu'", tpu)
    if is_on_tensorflow():
        return _tensorflow_strategy(name, tpu or _named_tpu())
    backend = keras.backend.backend()
    if tpu not in (None, "local"):
        fix = "Only TensorFlow drives a TPU from afar. Run the program on each of its machines."
        raise invalid("tpu", f"None or 'local' on {backend}", tpu, fix)
    name = "tpu" if tpu else name
    if backend == "jax":
        return jax_strategy(name)
    if name != "default" and (name != "auto" or cluster_is_set()):
        asked = "the workers in TF_CONFIG" if name == "auto" else f"the strategy {name!r}"
        raise ValueError(
            f"On {backend}, training uses one device. Received: {asked}. Use the backend jax or "
            "tensorflow, or choose the strategy 'default' "
            "(in the command, --strategy default)."
        )
    return OneDevice()


def _tensorflow_strategy(name: str, tpu: str | None) -> Strategy:
    tf = tensorflow("A strategy")
    if name == "tpu" or (name == "auto" and tpu):
        return _on_tpu(tpu or "local")
    if name == "multi_worker" or (name == "auto" and cluster_is_set()):
        check_cluster()
        return _on_workers()
    if name == "mirrored" or (name == "auto" and len(tf.config.list_logical_devices("GPU")) > 1):
        devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
        return _on_devices(*(each.name for each in devices))
    return tf.distribute.get_strategy()


def _named_tpu() -> str | None:
    if name := os.environ.get("TPU_NAME"):
        return name
    if address := os.environ.get("COLAB_TPU_ADDR"):
        return f"grpc://{address.removeprefix('grpc://')}"
    return "local" if os.environ.get("TPU_ACCELERATOR_TYPE") else None


# Starting a TPU again would wipe its variables.
@functools.cache
def _on_tpu(tpu: str) -> Strategy:
    tf: Any = tensorflow("A TPU")
    try:
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver(tpu)
        tf.config.experimental_connect_to_cluster(resolver)
        tf.tpu.experimental.initialize_tpu_system(resolver)
        return tf.distribute.TPUStrategy(resolver)
    except (ImportError, RuntimeError, ValueError, tf.errors.OpError) as error:
        raise OSError(
            f"Could not start the TPU {tpu!r} ({_first_line(error)}). TensorFlow needs the package "
            "tensorflow-tpu, and no other process on the TPU. On Colab and Kaggle, set "
            "KERAS_BACKEND=jax instead. To train without it, choose the strategy 'default' "
            "(in the command, --strategy default)."
        ) from error


# A second strategy would reuse the first one's collective keys, and abort all of its operations.
@functools.cache
def _on_devices(*names: str) -> Strategy:
    from keras_capsules.distribute._mirrored import MirroredStrategy

    return MirroredStrategy(list(names))


# A process can join its cluster only once.
@functools.cache
def _on_workers() -> Strategy:
    from keras_capsules.distribute._mirrored import MultiWorkerMirroredStrategy

    print(f"Waiting for all workers of {os.environ['TF_CONFIG']}", file=sys.stderr, flush=True)
    try:
        with interruptible():
            return MultiWorkerMirroredStrategy()
    except tensorflow("A cluster").errors.OpError as error:
        raise OSError(
            f"Could not join the workers ({_first_line(error)}). Check the addresses in "
            "TF_CONFIG, and that no earlier run still holds this task's port."
        ) from error
    except RuntimeError as error:
        if "program startup" not in str(error):
            raise
        raise RuntimeError(
            "With TF_CONFIG set, `get_strategy` must come before TensorFlow computes anything. "
            "Move it to the top of the program, ahead of any model, tensor or `tf.data` set."
        ) from error


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300]


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Adds `--strategy`, for `get_strategy`, and `--precision`, for Keras's dtype policy.

    Example:
        >>> import argparse
        >>> parser = argparse.ArgumentParser()
        >>> kc.distribute.add_flags(parser)
        >>> arguments = parser.parse_args([])
        >>> strategy = kc.distribute.get_strategy(arguments.strategy)
        >>> keras.config.set_dtype_policy(arguments.precision)
    """
    parser.add_argument(
        "--strategy", choices=STRATEGIES, default=STRATEGIES[0], help="default: %(default)s"
    )
    parser.add_argument(
        "--precision", choices=PRECISIONS, default=PRECISIONS[0], help="default: %(default)s"
    )
