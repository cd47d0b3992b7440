"""Reading the two kinds of capsules that pass between layers."""

import math
from collections.abc import Mapping

from keras import ops

from keras_capsules._types import Capsules, CapsulesShape, Shape, Tensor
from keras_capsules.ops import length
from keras_capsules.ops._precision import widen


def pose_of(capsules: Capsules) -> Tensor:
    return capsules["pose"] if isinstance(capsules, Mapping) else capsules


def activation_of(capsules: Capsules) -> Tensor:
    """Returns activations in at least float32."""
    if isinstance(capsules, Mapping):
        return widen(capsules["activation"])
    return length(widen(capsules))


def pose_shape(shape: CapsulesShape) -> tuple[int | None, ...]:
    return tuple(shape["pose"] if isinstance(shape, Mapping) else shape)


def count_capsules(shape: Shape) -> int | None:
    """Returns how many capsules one sample holds, or None if that varies."""
    return None if None in shape[1:-1] else math.prod(filter(None, shape[1:-1]))


def flatten_grid(poses: Tensor) -> Tensor:
    """Turns `(batch, *grid, capsules, dim)` into `(batch, all_capsules, dim)`."""
    batch, *grid, dim = ops.shape(poses)
    return ops.reshape(poses, (batch, math.prod(grid), dim))
