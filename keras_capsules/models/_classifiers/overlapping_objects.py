"""Targets for images that hold several objects."""

from collections.abc import Mapping
from typing import Any

from keras import ops

from keras_capsules._common.labels import encode_labels
from keras_capsules._common.types import Tensor


def each_object(x: Tensor, y: Any) -> list[tuple[Tensor, Tensor]]:
    """Returns the images that a decoder should draw, each with the labels to draw it from."""
    if not isinstance(y, Mapping):
        return [(x, y)]
    return [(y["objects"][:, at], y["labels"][:, at]) for at in range(y["labels"].shape[1])]


def one_weight(sample_weight: Any) -> Tensor | None:
    """Returns the samples' weights, which Keras repeats for each key of a dict of targets."""
    return sample_weight["labels"] if isinstance(sample_weight, Mapping) else sample_weight


def joint_labels(y: Any, num_classes: int) -> Tensor:
    """Turns the labels of all objects into one multi-hot row, and leaves other labels alone."""
    if not isinstance(y, Mapping):
        return y
    labels = encode_labels(y["labels"], (*y["labels"].shape, num_classes))
    # Where a wrong label cannot raise an error, as under XLA, a row of -1 makes the loss NaN.
    return ops.where(ops.all(labels.valid, 1, keepdims=True), ops.max(labels.targets, 1), -1.0)
