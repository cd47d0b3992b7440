"""`ops.squash`, unit vectors and their gradients, on `(tiles, parents, dim, LANES)`."""

from keras_capsules._common.types import Array
from keras_capsules.ops._vectors import EPSILON, MAX_UNSCALED
from keras_capsules.routing._kernels.compiler import inlined, kernel
from keras_capsules.routing._kernels.simd import Vector, View, maximum, sqrt, vectors, zeros
from keras_capsules.routing._kernels.threads import run_over
from keras_capsules.routing._kernels.tiles import Range

_WORK = 16


def squash(sums: Array, out: Array, *, to_unit: bool = False) -> None:
    run_over(len(sums), sums.size * _WORK, _squash, sums, to_unit, out)


def squash_gradient(sums: Array, upstream: Array, out: Array, *, to_unit: bool = False) -> None:
    run_over(len(sums), sums.size * _WORK, _squash_gradient, sums, upstream, to_unit, out)


def inverse_lengths(votes: Array, out: Array) -> None:
    """Takes `(tiles, children, parents, dim, LANES)`, and gives links."""
    run_over(len(votes), votes.size * _WORK, _inverse_lengths, votes, out)


@kernel
def _squash(tiles: Range, sums: Array, to_unit: bool, out: Array) -> None:
    x, poses = vectors(sums), vectors(out)
    for t in range(*tiles):
        for j in range(x.shape[1]):
            shrink, squared = _shrunk_square(x[t, j])
            length = sqrt(squared + EPSILON)
            factor = 1.0 / length if to_unit else length / (shrink * shrink + squared)
            for h in range(x.shape[2]):
                poses[t, j, h] = x[t, j, h] * shrink * factor


@kernel
def _squash_gradient(tiles: Range, sums: Array, upstream: Array, to_unit: bool, out: Array) -> None:
    x, d_poses, d_x = vectors(sums), vectors(upstream), vectors(out)
    for t in range(*tiles):
        for j in range(x.shape[1]):
            shrink, squared = _shrunk_square(x[t, j])
            length = sqrt(squared + EPSILON)
            divisor = squared + EPSILON if to_unit else shrink * shrink + squared
            factor, along = length / divisor, zeros(1)
            for h in range(x.shape[2]):
                along += x[t, j, h] * shrink * d_poses[t, j, h]
            along *= (1.0 / length - 2.0 * factor) / divisor
            for h in range(x.shape[2]):
                d_x[t, j, h] = (factor * d_poses[t, j, h] + along * (x[t, j, h] * shrink)) * shrink


@kernel
def _inverse_lengths(tiles: Range, all_votes: Array, out: Array) -> None:
    votes, links = vectors(all_votes), vectors(out)
    for t in range(*tiles):
        for i in range(votes.shape[1]):
            for j in range(votes.shape[2]):
                shrink, squared = _shrunk_square(votes[t, i, j])
                links[t, i, j] = shrink / sqrt(squared + EPSILON)


@inlined
def _shrunk_square(x: View) -> tuple[Vector, Vector]:
    """Returns a factor that makes `x` safe to square, and the squared length after it."""
    largest, squared = zeros(1) + MAX_UNSCALED, zeros(1)
    for h in range(len(x)):
        largest = maximum(largest, maximum(x[h], 0.0 - x[h]))
    shrink = MAX_UNSCALED / largest
    for h in range(len(x)):
        shrunk = x[h] * shrink
        squared += shrunk * shrunk
    return shrink, squared
