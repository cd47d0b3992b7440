"""Adapts a ready model's calls of `fit`, `evaluate` and `predict` to JAX's `DataParallel`."""

from typing import Any

import keras
import numpy as np
from keras.distribution import DataParallel

from keras_capsules._common.data_parallel import (
    WholeBatches,
    active_data_parallel,
    num_devices,
    num_processes,
    with_steps_awaited,
)
from keras_capsules.models._training.streams import is_stream


def distribution_for(x: Any, own: DataParallel | None) -> Any:
    """Returns the active distribution, or else the model's own, in a form that takes `x`."""
    distribution = keras.distribution.distribution() or own
    if isinstance(distribution, WholeBatches):
        # `fit` is calling `evaluate`, so choose again for the validation data.
        distribution = distribution.original
    if isinstance(distribution, DataParallel) and _may_not_divide(x, distribution):
        return WholeBatches(distribution)
    return distribution


def adapted_arguments(method: str, given: dict[str, Any]) -> dict[str, Any]:
    """Takes and returns all arguments of one of Keras's methods, by name."""
    changes: dict[str, Any] = {}
    if method == "fit" and getattr(given.get("x"), "batch_sizes", None):
        # These batches shuffle themselves, and Keras would shuffle differently in each process.
        changes["shuffle"] = False
    if (distribution := active_data_parallel()) is None:
        return given | changes
    if method in ("fit", "evaluate"):
        changes["callbacks"] = with_steps_awaited(given.get("callbacks"), distribution)
    elif method in ("train_on_batch", "test_on_batch") and not given.get("class_weight"):
        # Keras 3.13 fails to put a None on the devices.
        ones = np.ones(len(keras.tree.flatten(given["x"])[0]), "float32")
        changes = {name: ones for name in ("y", "sample_weight") if given.get(name) is None}
    return given | changes


def _may_not_divide(x: Any, distribution: DataParallel) -> bool:
    if (sizes := getattr(x, "batch_sizes", None)) is not None:
        return any(size % num_devices(distribution) for size in sizes)
    # With several processes, Keras takes each one's arrays as only its share of the data.
    return not is_stream(x) and num_processes(distribution) == 1
