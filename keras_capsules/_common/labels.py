"""Reading integer, one-hot and multi-hot labels, and refusing wrong ones."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_capsules._common.arguments import invalid, number, spelled
from keras_capsules._common.backend import fail_in_graph_unless
from keras_capsules._common.types import Array, Shape, Tensor


@dataclass(frozen=True)
class EncodedLabels:
    """Labels in one form.

    Attributes:
        targets: `(..., classes)`, from 0 to 1. All zero where the label is wrong.
        valid: `(...)`, False where the label is wrong.
        is_void: `(...)`, True where the label is to be ignored, or None if none is.
    """

    targets: Tensor
    valid: Tensor
    is_void: Tensor = None


def encode_labels(labels: Tensor, scores_shape: Shape) -> EncodedLabels:
    """Encodes labels for scores of shape `(..., classes)`.

    A wrong label raises a `ValueError` if its value can be seen, and the backend's own
    error in a graph on the CPU. XLA and GPUs cannot raise, so callers must use `valid`.
    """
    check_label_shape(tuple(labels.shape), scores_shape)
    if (values := visible(labels)) is not None:
        check_labels(values, scores_shape)

    classes = scores_shape[-1] or 0
    labels = ops.cast(labels, "float32")
    if holds_class_numbers(tuple(labels.shape), scores_shape):
        if len(labels.shape) < len(scores_shape):
            labels = ops.expand_dims(labels, -1)
        matches = ops.equal(labels, ops.arange(classes, dtype="float32"))
        targets, valid = ops.cast(matches, "float32"), ops.any(matches, axis=-1)
        rule = f"labels_must_be_whole_numbers_from_0_to_{classes - 1}"
    else:
        # If the width is known only at run time, this reshape fails on a wrong one. Otherwise it
        # would broadcast silently.
        targets = ops.reshape(labels, (*ops.shape(labels)[:-1], classes))
        valid = ops.all((targets >= 0) & (targets <= 1), axis=-1)
        rule = "one_hot_and_multi_hot_labels_must_be_from_0_to_1"
    valid = fail_in_graph_unless(valid, rule)
    return EncodedLabels(ops.where(ops.expand_dims(valid, -1), targets, 0.0), valid)


def check_label_shape(shape: Shape, scores_shape: Shape) -> None:
    classes = scores_shape[-1]
    if not shape:
        raise ValueError(
            "Labels must come in batches. Received: a single label, of shape (). Call "
            "`.batch(32)` on a dataset."
        )
    is_row = len(shape) == len(scores_shape) and shape[-1] in (classes, None)
    if not (is_row or holds_class_numbers(shape, scores_shape)):
        raise ValueError(
            f"Labels for {classes} classes must be integers of shape (batch,) or "
            f"(batch, 1), or one-hot or multi-hot rows of shape (batch, {classes}). "
            f"Received: labels of shape {tuple(shape)}. Give the model one output "
            "capsule for each class."
        )


def check_labels(labels: Array, scores_shape: Shape) -> None:
    """Raises a `ValueError` that names the first wrong label."""
    if labels.dtype.kind in "OSU":
        raise ValueError(
            f"Labels must be numbers. Received: labels of dtype {labels.dtype}. Number "
            "the classes from 0: `names, y = np.unique(y, return_inverse=True)`."
        )
    check_label_shape(labels.shape, scores_shape)
    classes = scores_shape[-1] or 0
    if holds_class_numbers(labels.shape, scores_shape):
        wrong = ~np.isin(labels, np.arange(classes))
        rule = f"Labels for {classes} classes must be whole numbers from 0 to {classes - 1}"
        fix = "Number the classes from 0, and give the model one capsule for each."
        if classes == 1:
            fix = "To mark one class as present or absent, pass a column: `y[:, None]`."
    else:
        wrong = ~((labels >= 0) & (labels <= 1))
        rule = "One-hot and multi-hot labels must be from 0 to 1"
        fix = "Mark each class that is present with 1, and the others with 0."
    if wrong.any():
        position = tuple(np.argwhere(wrong)[0])
        raise ValueError(f"{rule}. Received: {labels[position]:g} for sample {position[0]}. {fix}")


def checked_names(names: Any, count: int | None = None) -> tuple[str, ...]:
    if not isinstance(names, Iterable) or isinstance(names, str | bytes | Mapping | set):
        raise invalid("class_names", "a list, in the order of the scores", names)
    texts = tuple(map(str, names))
    if count not in (None, len(texts)):
        raise ValueError(
            f"{spelled('class_names')} must name each of the {count} classes. Received: "
            f"{len(texts)} names."
        )
    return texts


def checked_class_weight(weights: Any) -> tuple[float, ...] | None:
    if weights is None:
        return None
    values = weights
    if isinstance(weights, Mapping) and set(weights) == set(range(len(weights))):
        values = [weights[each] for each in range(len(weights))]
    if not isinstance(values, list | tuple | np.ndarray) or not len(values):
        raise invalid("class_weight", "a list, or a dict, with a weight for every class", weights)
    return tuple(number("class_weight", each) for each in values)


def checked_void(ignore_class: Any) -> int | None:
    if ignore_class is None:
        return None
    if not isinstance(ignore_class, Integral) or isinstance(ignore_class, bool):
        raise invalid("ignore_class", "a whole number, such as 255, or None", ignore_class)
    return int(ignore_class)


def holds_class_numbers(shape: Shape, scores_shape: Shape) -> bool:
    if len(shape) == len(scores_shape):
        return shape[-1] == 1 and scores_shape[-1] != 1
    return len(shape) == len(scores_shape) - 1


def visible(tensor: Tensor) -> Array | None:
    """Returns a tensor's value, or None in a graph, under a gradient, or on torch's GPU."""
    if keras.backend.is_keras_tensor(tensor):
        return None
    try:
        return np.asarray(tensor)
    except (RuntimeError, TypeError):
        return None
