"""What groups of rotations share: elements are unit vectors, and zero means no pose."""

from keras import ops

from keras_capsules._common.forms import current_form
from keras_capsules._common.types import Tensor
from keras_capsules.groups._group import Group
from keras_capsules.ops._reductions import divided
from keras_capsules.ops._vectors import safe_to_square, split_vectors

# A shorter vector may be mere rounding error, whose direction does not rotate with the input.
MIN_LENGTH = 1e-4


class UnitVectors(Group):
    """A group whose distances run from 0 to 1."""

    def similarity(self, first: Tensor, second: Tensor) -> Tensor:
        return 1.0 - self.distance(first, second)

    def project(self, values: Tensor) -> Tensor:
        return unit_or_zero(safe_to_square(self._checked(values)))

    def _dot(self, first: Tensor, second: Tensor) -> Tensor:
        return ops.sum(self._checked(first) * self._checked(second), -1)


def unit_or_zero(vectors: Tensor, least: float = MIN_LENGTH) -> Tensor:
    """Normalises vectors. Very short ones become zero, which every rotation preserves."""
    if current_form().file == "int16":
        directions, lengths = split_vectors(vectors)
        return ops.where(ops.expand_dims(lengths, -1) > least, directions, 0.0)
    return vectors * _inverse_length(ops.sum(vectors * vectors, -1, keepdims=True), least)


def planar_unit_or_zero(x: Tensor, y: Tensor, least: float = MIN_LENGTH) -> tuple[Tensor, Tensor]:
    """Like `unit_or_zero`, with x and y apart, since a last axis of 2 vectorises badly."""
    if current_form().is_integer:
        return tuple(ops.unstack(unit_or_zero(ops.stack([x, y], -1), least), axis=-1))
    shrink = _inverse_length(x * x + y * y, least)
    return x * shrink, y * shrink


def _inverse_length(squared: Tensor, least: float) -> Tensor:
    """Takes squared lengths, and gives zero for those of at most `least`."""
    is_long = ops.cast(squared > least * least, squared.dtype)
    return is_long * ops.rsqrt(squared + (1.0 - is_long))


def shares(weights: Tensor, axis: int) -> Tensor:
    """Scales the weights of a mean to a sum of 1, unless their sum is nearly zero."""
    sums = ops.sum(ops.stop_gradient(weights), axis, keepdims=True)
    return divided(weights, ops.maximum(sums, MIN_LENGTH))
