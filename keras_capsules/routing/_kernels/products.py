"""Votes and their gradients, in blocks of 4x4 weights. All sizes are in quads."""

from collections.abc import Callable

from keras_capsules._common.types import Array
from keras_capsules.routing._kernels.buffers import empty
from keras_capsules.routing._kernels.compiler import inlined
from keras_capsules.routing._kernels.simd import QUAD, Vector, View, join, split, sum_lanes, zeros
from keras_capsules.routing._kernels.threads import Part, divide, run


def kernel_gradient(
    function: Callable[[Part, Array], None], kernel: Array, children: int, tiles: int, work: int
) -> Array:
    """Has `function(part, d_kernel)` add up the gradient, on ranges of children and of tiles."""
    parts = divide(children, tiles, work)
    # Threads can share one array as long as their children have different matrices.
    is_own = len(kernel) == children
    copies = [
        empty(*kernel.shape) for _ in range(parts[-1].inner_index + 1 if is_own else len(parts))
    ]

    def run_part(part: Part) -> None:
        d_kernel = copies[part.inner_index if is_own else parts.index(part)]
        d_kernel[slice(*part.outer) if is_own else slice(None)] = 0
        function(part, d_kernel)

    run(run_part, parts)
    first, *others = copies
    for each in others:
        first += each
    return first


@inlined
def total(quad: Vector) -> Vector:
    a, b, c, d = split(quad)
    return (a + b) + (c + d)


@inlined
def add_vote(start: Vector, child: View, matrix: View, column: int) -> Vector:
    """Returns `start` plus one quad of `child @ matrix`."""
    for k in range(len(child)):
        a, b, c, d = split(child[k])
        start += a * matrix[QUAD * k, column]
        start += b * matrix[QUAD * k + 1, column]
        start += c * matrix[QUAD * k + 2, column]
        start += d * matrix[QUAD * k + 3, column]
    return start


@inlined
def add_child_gradient(start: Vector, d_vote: View, matrix: View, k: int) -> Vector:
    """Returns `start` plus one quad of `d_vote @ matrix.T`."""
    for column in range(len(d_vote)):
        a, b, c, d = split(d_vote[column])
        w0, w1 = split(matrix[QUAD * k, column]), split(matrix[QUAD * k + 1, column])
        w2, w3 = split(matrix[QUAD * k + 2, column]), split(matrix[QUAD * k + 3, column])
        start += a * join(w0[0], w1[0], w2[0], w3[0])
        start += b * join(w0[1], w1[1], w2[1], w3[1])
        start += c * join(w0[2], w1[2], w2[2], w3[2])
        start += d * join(w0[3], w1[3], w2[3], w3[3])
    return start


@inlined
def add_matrix_gradient(d_matrix: View, rows: int, children: View, d_votes: View, k: int) -> None:
    """Adds one quad of the rows of `children[:rows].T @ d_votes[:rows]`, summed over the lanes."""
    for column in range(d_votes.shape[1]):
        # The sixteen sums of a whole block would not fit in the registers of AVX2.
        _add_half_block(d_matrix, rows, children, d_votes, k, column, 0)
        _add_half_block(d_matrix, rows, children, d_votes, k, column, 2)


@inlined
def _add_half_block(
    d_matrix: View, rows: int, children: View, d_votes: View, k: int, column: int, at: int
) -> None:
    first, second = zeros(4), zeros(4)
    for row in range(rows):
        child, d_vote = split(children[row, k]), d_votes[row, column]
        first += child[at] * d_vote
        second += child[at + 1] * d_vote
    d_matrix[QUAD * k + at, column] += sum_lanes(first)
    d_matrix[QUAD * k + at + 1, column] += sum_lanes(second)
