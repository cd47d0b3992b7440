"""Reading masks, which have a label for each pixel and may leave some pixels void."""

import numpy as np
from keras import ops

from keras_capsules._common.backend import fail_in_graph_unless
from keras_capsules._common.labels import (
    EncodedLabels,
    encode_labels,
    holds_class_numbers,
    visible,
)
from keras_capsules._common.types import Array, Shape, Tensor, could_match

_IF_CAPSULES = (
    "If the predictions are capsules, end the model with `kc.layers.CapsuleActivation()`."
)


def encode_masks(masks: Tensor, scores_shape: Shape, ignore_class: int | None) -> EncodedLabels:
    """Works as `encode_labels`, for scores of shape `(batch, *grid, classes)`."""
    check_mask_shape(tuple(masks.shape), scores_shape)
    if (values := visible(masks)) is not None:
        check_masks(values, scores_shape, ignore_class)
    masks, classes = ops.cast(masks, "float32"), scores_shape[-1] or 0
    # The mask of a lone class says where it is present, with or without a last axis.
    if len(masks.shape) < len(scores_shape):
        masks = ops.expand_dims(masks, -1)
    if ignore_class is None:
        return encode_labels(masks, scores_shape)
    if masks.shape[-1] == 1:
        is_void = ops.equal(masks[..., 0], ignore_class)
    elif 0 <= ignore_class < classes:
        is_void = masks[..., ignore_class] > 0.5
    else:
        # `one_hot` makes a row of zeros of a label that is out of range.
        is_void = ops.all(ops.equal(masks, 0), -1)
    labels = encode_labels(ops.where(ops.expand_dims(is_void, -1), 0.0, masks), scores_shape)
    return EncodedLabels(labels.targets, labels.valid, is_void)


def check_mask_shape(shape: Shape, scores_shape: Shape) -> None:
    *grid, classes = (None, *scores_shape[1:])
    if not any(could_match(shape, (*grid, *last)) for last in ((), (1,), (classes,))):
        sides = ", ".join(["batch", *map(str, grid[1:])])
        raise ValueError(
            f"Predictions of shape {tuple(scores_shape)} need masks of class numbers, ({sides}), "
            f"or one-hot masks, ({sides}, {classes}). Received: labels of shape {tuple(shape)}. "
            f"{'Give each mask the size of its image.' if len(shape) > 2 else _IF_CAPSULES}"
        )


def check_masks(masks: Array, scores_shape: Shape, ignore_class: int | None) -> None:
    """Raises a `ValueError` that names the first wrong value, and where it is."""
    check_mask_shape(masks.shape, scores_shape)
    classes = scores_shape[-1] or 0
    if classes > 1 and holds_class_numbers(masks.shape, scores_shape):
        rule = f"whole numbers from 0 to {classes - 1}"
        is_right = np.isin(masks, np.arange(classes))
    else:
        rule, is_right = "values from 0 to 1", (masks >= 0) & (masks <= 1)
    if ignore_class is not None:
        rule, is_right = f"{rule}, or {ignore_class}", is_right | (masks == ignore_class)
    if not is_right.all():
        sample, *place = map(int, np.unravel_index(is_right.argmin(), masks.shape))
        raise ValueError(
            f"Masks for {classes} class(es) must hold {rule}. Received: "
            f"{masks[sample, *place]:g} in sample {sample} at {tuple(place)}. Divide a mask of 0 "
            "and 255 by 255, and pass the value of unlabelled pixels as `ignore_class`."
        )


def are_scores(predictions: Tensor) -> Tensor:
    """Returns False where one is negative. Capsules would otherwise pass for a grid of scores."""
    if (values := visible(predictions)) is not None and (values < 0).any():
        raise ValueError(
            f"Predictions of shape {values.shape} are read as (batch, *grid, classes), and scores "
            f"must not be negative. Received: {values.min():g}. {_IF_CAPSULES}"
        )
    is_negative = ops.min(ops.stop_gradient(predictions), initial=0) < 0
    rule = "scores_must_not_be_negative__end_the_model_with_CapsuleActivation"
    return fail_in_graph_unless(ops.logical_not(is_negative), rule)
