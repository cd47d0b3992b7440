"""Sum and softmax, each written in the current form."""

import math

from keras import ops

from keras_capsules._forms import current_form
from keras_capsules._types import Tensor


def total(x: Tensor, axis: int, *, keepdims: bool = False) -> Tensor:
    if current_form().sums_as_means:
        return ops.mean(x, axis, keepdims=keepdims) * float(x.shape[axis])
    return ops.sum(x, axis, keepdims=keepdims)


def softmax(logits: Tensor, axis: int) -> Tensor:
    if logits.shape[axis] == 1:
        return ops.ones_like(logits)
    if current_form().small_graph:
        return ops.softmax(logits, axis)
    # The fused kernel works on the last axis alone, and would transpose twice.
    largest = ops.stop_gradient(ops.max(logits, axis, keepdims=True, initial=-math.inf))
    weights = ops.exp(logits - largest)
    return weights / ops.sum(weights, axis, keepdims=True)
