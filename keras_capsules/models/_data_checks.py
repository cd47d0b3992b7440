"""Looks at training data on the host, where an error can still be explained."""

import inspect
import itertools
import warnings
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from keras_capsules._labels import check_labels
from keras_capsules._types import Array

# Overshoot, in units of the expected range. Resizing or noise explains the first.
_HARMLESS_OVERSHOOT = 0.5
_HOPELESS_OVERSHOOT = 10.0


def visible_data(x: Any, y: Any) -> tuple[Any, Any, Any]:
    """Returns inputs and labels to check, and an `x` that has lost nothing.

    Arrays are seen whole, and a stream by its first batch. Inputs are None if the
    stream is empty or cannot be read here.
    """
    if not _is_stream(x):
        return x, y, x
    batch, x = _first_batch(x)
    inputs, labels, _ = keras.utils.unpack_x_y_sample_weight(batch)
    return inputs, labels, x


def check_targets(labels: Any, num_classes: int) -> None:
    if labels is None or isinstance(labels, Mapping):
        raise ValueError(
            "CapsuleClassifier needs one array of labels: pass `y`, or a dataset of "
            f"(x, y) batches. Received: {'no labels' if labels is None else 'a dict'}."
        )
    check_labels(np.asarray(labels), (None, num_classes))


def check_pixels(pixels: Array, low: float, high: float) -> None:
    if pixels.size == 0:
        return
    least, most = float(pixels.min()), float(pixels.max())
    overshoot = max(low - least, most - high) / (high - low)
    message = (
        f"The decoder draws pixels from {low:g} to {high:g}, so `x` must be on that "
        f"scale. Received: values from {least:g} to {most:g}. Rescale the images (for "
        "0..255 and a decoder of 0..1, `x / 255`), or build the model with "
        "`decoder=False`."
    )
    if overshoot > _HOPELESS_OVERSHOOT:
        raise ValueError(message)
    if overshoot > _HARMLESS_OVERSHOOT:
        warnings.warn(message, stacklevel=4)


def _is_stream(x: Any) -> bool:
    return (
        isinstance(x, keras.utils.PyDataset)
        or inspect.isgenerator(x)
        or hasattr(x, "element_spec")
        or hasattr(x, "batch_sampler")
    )


def _first_batch(stream: Any) -> tuple[Any, Any]:
    """Returns the first batch, if it can be seen, and a stream that still holds it."""
    if isinstance(stream, keras.utils.PyDataset):
        return stream[0], stream
    if inspect.isgenerator(stream):
        first = list(itertools.islice(stream, 1))
        return next(iter(first), None), (each for each in itertools.chain(first, stream))
    if hasattr(stream, "take"):
        return next(iter(stream), None), stream
    # A distributed dataset or a PyTorch loader: the loss checks its labels.
    return None, stream
