"""Votes in SO(2), summed once however many passes routing takes.

A vote v has similarity (1 + q . v) / 2 to a pose q, which is linear in v. So every sum
that routing needs follows from the moments m = sum a v and S = sum a v v^T:

    sum a s(q) v     = (m + S q) / 2
    sum a s(q) s(r)  = (sum a + (q + r) . m + q^T S r) / 4

The moments are matrix products with the angles' cosines and sines; no vote is formed.
"""

from keras import ops

from keras_capsules._common.types import Tensor
from keras_capsules.groups import SO2
from keras_capsules.groups._unit_vectors import MIN_LENGTH, planar_unit_or_zero
from keras_capsules.ops._reductions import divided
from keras_capsules.routing._votes.group import GroupVotes

# x and y are separate `(batch, parents)` tensors, since a last axis of 2 vectorises badly.
_Planar = tuple[Tensor, Tensor]


class SO2Votes(GroupVotes):
    """Takes `angles` of shape `(children, parents)`, with or without a batch axis."""

    def __init__(self, poses: Tensor, activations: Tensor, angles: Tensor) -> None:
        super().__init__(SO2(), poses, activations, ops.expand_dims(angles, -1))
        self._mass = ops.sum(activations, 1, keepdims=True)
        self._scale = ops.maximum(ops.stop_gradient(self._mass), MIN_LENGTH)
        shares = divided(activations, self._scale)
        x, y = ops.unstack(poses, axis=2)
        ax, ay = shares * x, shares * y
        cos, sin = ops.cos(angles), ops.sin(angles)
        self._first = _rotated_sum(ax, ay, cos, sin)

        axx, axy, ayy = ax * x, ax * y, ay * y
        real, imaginary = _rotated_sum(axx - ayy, 2.0 * axy, cos * cos, cos * sin)
        sum_xx, sum_xy, sum_yy = (ops.sum(each, 1, keepdims=True) for each in (axx, axy, ayy))
        self._second = (sum_yy + real, imaginary - sum_xy, sum_xx - real)

    def mean(self, previous: _Planar | None = None) -> _Planar:
        return planar_unit_or_zero(
            *(self._first if previous is None else self._weighted_sum(previous))
        )

    def agreement(self, mean: _Planar, previous: _Planar) -> Tensor:
        along = _dot(previous, self._first) + _dot(mean, self._weighted_sum(previous))
        return 0.25 * self._mass + (0.25 * self._scale) * along

    def as_poses(self, mean: _Planar) -> Tensor:
        return ops.stack(mean, -1)

    def _weighted_sum(self, previous: _Planar) -> _Planar:
        """Returns m + S q."""
        xx, xy, yy = self._second
        return self._first[0] + _dot((xx, xy), previous), self._first[1] + _dot((xy, yy), previous)


def _rotated_sum(x: Tensor, y: Tensor, cos: Tensor, sin: Tensor) -> _Planar:
    """Sums the complex products (x + iy) (cos + i sin) over the children."""
    both = ops.stack([x, y], 1)
    x_cos, y_cos = ops.unstack(ops.matmul(both, cos), axis=1)
    x_sin, y_sin = ops.unstack(ops.matmul(both, sin), axis=1)
    return x_cos - y_sin, x_sin + y_cos


def _dot(first: _Planar, second: _Planar) -> Tensor:
    return first[0] * second[0] + first[1] * second[1]
