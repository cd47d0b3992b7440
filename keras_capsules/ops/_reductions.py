"""Softmax and their kin, each written in the current form."""

import math

from keras import ops

from keras_capsules._common.forms import current_form
from keras_capsules._common.types import Tensor


def divided(parts: Tensor, whole: Tensor) -> Tensor:
    """Returns `parts / whole`. No part may exceed the whole by much."""
    # A product is faster to differentiate, but the range of a reciprocal is too wide for integers.
    return parts / whole if current_form().is_integer else parts * (1.0 / whole)


def largest(x: Tensor, axis: int) -> Tensor:
    """Returns the maximum as a constant to shift by, keeping the axis."""
    return ops.stop_gradient(ops.max(x, axis, keepdims=True, initial=-math.inf))


def log_sum_exp(x: Tensor, axis: int) -> Tensor:
    shift = largest(x, axis)
    return ops.log(ops.sum(ops.exp(x - shift), axis)) + ops.squeeze(shift, axis)


def log_softmax(logits: Tensor, axis: int) -> Tensor:
    shifted = logits - largest(logits, axis)
    return shifted - ops.log(ops.sum(ops.exp(shifted), axis, keepdims=True))


def log_sigmoid(x: Tensor) -> Tensor:
    # The converter expands `ops.log_sigmoid` into a form that overflows.
    shift = ops.stop_gradient(ops.relu(x))
    return x - shift - ops.log(ops.exp(x - shift) + ops.exp(shift * -1.0))


def softplus(x: Tensor) -> Tensor:
    return -log_sigmoid(-x)


def softmax(logits: Tensor, axis: int, *, leaky: bool = False) -> Tensor:
    """If `leaky`, adds a competitor whose logit is zero, and discards its share."""
    if leaky:
        padded = ops.pad(logits, [(0, int(each == axis)) for each in range(len(logits.shape))])
        return softmax(padded, axis)[*[slice(None)] * axis, :-1]
    if logits.shape[axis] == 1:
        return ops.ones_like(logits)
    # The softmax op handles only the last axis, and needs two transposes for any other. On some
    # CPUs TensorFlow's outputs also sum to slightly less than 1, and huge votes amplify that error
    # in the gradient.
    is_fused = axis == len(logits.shape) - 1 and not current_form().is_unfused
    if is_fused or current_form().is_exported:
        return ops.softmax(logits, axis)
    weights = ops.exp(logits - largest(logits, axis))
    # Dividing `weights` is slower to differentiate, and `ops.reciprocal` is not exact at 1.
    return weights * (1.0 / ops.sum(weights, axis, keepdims=True))
