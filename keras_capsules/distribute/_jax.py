"""JAX's devices and processes, behind what a script uses of a `tf.distribute` strategy."""

import contextlib
import functools
import os
import sys
from typing import Any

import keras
import numpy as np

from keras_capsules._common.backend import device_kind
from keras_capsules._common.data_parallel import num_devices
from keras_capsules._common.types import Array, Strategy
from keras_capsules.distribute._cluster import cluster_is_set, cluster_tasks, interruptible


class OneDevice:
    """The strategy that distributes nothing, on JAX and torch."""

    num_replicas_in_sync = 1

    def scope(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


class DataParallel(keras.distribution.DataParallel):
    """Keras's `DataParallel`, but `batches` divides the data among the processes, and not Keras."""

    def __init__(self, devices: list[str]) -> None:
        super().__init__(devices=devices, auto_shard_dataset=False)

    @property
    def num_replicas_in_sync(self) -> int:
        return num_devices(self)


def jax_strategy(name: str) -> Strategy:
    if name == "default":
        return OneDevice()
    is_described = cluster_is_set() or "KERAS_DISTRIBUTION_JOB_ADDRESSES" in os.environ
    if name == "multi_worker" or (name == "auto" and is_described):
        _join_workers()
    if name == "tpu" and device_kind() != "tpu":
        raise OSError(
            f"JAX found no TPU, only the {device_kind().upper()}. Choose a machine that has one, "
            "and install `jax[tpu]`. To train without it, choose the strategy 'default' "
            "(in the command, --strategy default)."
        )
    devices = keras.distribution.list_devices()
    return DataParallel(devices) if len(devices) > 1 else OneDevice()


def process_index() -> int:
    import jax

    return int(jax.process_index())


def sum_over_processes(values: Array) -> Array:
    """Sums int64 arrays over the processes. Each entry must be non-zero in at most one of them."""
    from jax.experimental import multihost_utils

    # JAX would cut 64-bit integers to 32 bits.
    halves = multihost_utils.process_allgather(values.view("int32"))
    return np.asarray(halves.sum(0, dtype="int32").view("int64"))


# A process can join its cluster only once.
@functools.cache
def _join_workers() -> None:
    import jax

    if jax.distributed.is_initialized():
        return
    # Without these, Keras reads its own variables, and then JAX looks for a pod or a scheduler.
    cluster: dict[str, Any] = {}
    if cluster_is_set():
        addresses, own = cluster_tasks()
        cluster = {
            "job_addresses": addresses[0],
            "num_processes": len(addresses),
            "process_id": own,
        }
    print("Waiting for all workers", file=sys.stderr, flush=True)
    try:
        with interruptible():
            keras.distribution.initialize(**cluster)
    except ValueError as error:
        raise ValueError(
            f"JAX cannot tell who the workers are ({error}). Describe them in TF_CONFIG, or "
            "choose the strategy 'default' "
            "(in the command, --strategy default)."
        ) from error
    except RuntimeError as error:
        if "must be called before" not in str(error):
            raise
        raise RuntimeError(
            "With several workers, `get_strategy` must come before JAX computes anything. Move it "
            "to the top of the program, ahead of any model or tensor."
        ) from error
