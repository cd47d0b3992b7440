"""Putting batches on JAX's devices under `keras.distribution.DataParallel`.

Keras gives each device an equal part of a batch, and fails on a batch that does not divide, such
as the last of an epoch. Such a batch goes whole to every device instead, and the compiled step
divides the work.
"""

from collections.abc import Sequence
from typing import Any

import keras
from keras.distribution import DataParallel, TensorLayout

from keras_capsules._common.arguments import spelled
from keras_capsules._common.backend import device_kind
from keras_capsules._common.types import Array, Tensor


class WholeBatches(DataParallel):
    """Sends every device the whole batch. All processes must pass the same one."""

    def __init__(self, distribution: DataParallel) -> None:
        super().__init__(distribution.device_mesh, auto_shard_dataset=False)
        self.original = distribution

    def get_data_layout(self, data_shape: Sequence[int]) -> TensorLayout:
        return TensorLayout([None] * len(data_shape), self.device_mesh)


class _AwaitsEachStep(keras.callbacks.Callback):
    """Makes Keras wait for each step, since it needs the step's logs to call these hooks."""

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        pass

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        pass


def with_steps_awaited(callbacks: Any, distribution: DataParallel | None) -> Any:
    """Makes Keras wait for each step, since queued steps deadlock XLA's all-reduce on CPUs."""
    is_built = isinstance(callbacks, keras.callbacks.CallbackList)
    if distribution is None or device_kind() != "cpu" or is_built:
        return callbacks
    return [_AwaitsEachStep(), *keras.tree.flatten(callbacks or [])]


def active_data_parallel() -> DataParallel | None:
    active = keras.distribution.distribution()
    is_on_jax = keras.backend.backend() == "jax"
    return active if is_on_jax and isinstance(active, DataParallel) else None


def num_devices(distribution: DataParallel) -> int:
    return int(distribution.device_mesh.shape[0])


def num_processes(distribution: DataParallel) -> int:
    return len({each.process_index for each in distribution.device_mesh.backend_mesh.devices.flat})


def split_in_step(data: Any) -> Any:
    """Has the compiler divide a batch among the devices, padding it if it does not divide."""
    if (distribution := active_data_parallel()) is None:
        return data
    layout = TensorLayout([distribution.batch_dim_name], distribution.device_mesh)
    return keras.tree.map_structure(
        lambda each: None if each is None else keras.distribution.distribute_tensor(each, layout),
        data,
    )


def placed(batch: Array, distribution: DataParallel | None) -> Tensor:
    """Turns a batch that all processes have into what Keras needs from this one.

    Args:
        batch: The whole batch.
        distribution: The one to use if none is active. Keras then leaves the batch where it is,
            so it is put on the devices here.
    """
    active = active_data_parallel()
    if isinstance(active, WholeBatches) or (distribution := active or distribution) is None:
        return batch
    import jax

    divides = len(batch) % num_devices(distribution) == 0
    if active is None and batch.dtype.kind in "OSU":
        return batch
    if active is None:
        layout = (distribution if divides else WholeBatches(distribution)).get_data_layout([1])
        return jax.make_array_from_callback(batch.shape, layout.backend_layout, batch.__getitem__)
    if not divides:
        raise ValueError(
            f"A batch must divide among the {num_devices(active)} devices while a distribution is "
            f"active. Received: a batch of {len(batch)}. Choose a {spelled('batch_size')} that "
            "divides and drop the short last batch, or pass `kc.distribute.batches(strategy, "
            "...)` to the model outside `strategy.scope()`, which takes any size."
        )
    if num_processes(active) == 1:
        return batch
    if active.auto_shard_dataset:
        raise ValueError(
            "These batches divide themselves among the processes, so Keras must not divide them "
            "again. Use `kc.distribute.get_strategy()`, or pass `auto_shard_dataset=False` to "
            "`DataParallel`."
        )
    sharding = active.get_data_layout([1]).backend_layout
    own = sorted(
        rows for (rows,) in sharding.addressable_devices_indices_map((len(batch),)).values()
    )
    return batch[[row for rows in own for row in range(len(batch))[rows]]]
