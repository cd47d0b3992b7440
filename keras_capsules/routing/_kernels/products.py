"""Votes and their gradients, in blocks of 4x4 weights. All sizes are in quads."""

from collections.abc import Callable

from keras_capsules._common.types import Array
from keras_capsules.routing._kernels.compiler import inlined
from keras_capsules.routing._kernels.simd import QUAD, Vector, View, join, split, sum_lanes, zeros
from keras_capsules.routing._kernels.threads import Part, divide, run
from keras_capsules.routing._kernels.tiles import zeroed


def kernel_gradient(
    function: Callable[[Part, Array], None], kernel: Array, children: int, tiles: int, work: int
) -> Array:
    """Has `function(part, d_kernel)` add up the gradient, on ranges of children and of tiles."""
    parts = divide(children, tiles, work)
    # Threads can share one array as long as their children have different matrices.
    owners = [x.inner_index if len(kernel) == children else n for n, x in enumerate(parts)]
    first, *others = copies = [zeroed(*kernel.shape) for _ in set(owners)]
    run(lambda part: function(part, copies[owners[parts.index(part)]]), parts)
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
def add_vote_gradients(
    rows: int, children: View, matrix: View, d_votes: View, d_children: View, d_matrix: View
) -> None:
    """Backpropagates through `votes[:rows] = children[:rows] @ matrix`."""
    for k in range(children.shape[1]):
        for column in range(d_votes.shape[1]):
            w0, w1 = split(matrix[QUAD * k, column]), split(matrix[QUAD * k + 1, column])
            w2, w3 = split(matrix[QUAD * k + 2, column]), split(matrix[QUAD * k + 3, column])
            d_block = zeros(16)
            for row in range(rows):
                d_vote = d_votes[row, column]
                a, b, c, d = split(children[row, k])
                d_block += join(a * d_vote, b * d_vote, c * d_vote, d * d_vote)
                a, b, c, d = split(d_vote)
                d_children[row, k] = (
                    d_children[row, k]
                    + a * join(w0[0], w1[0], w2[0], w3[0])
                    + b * join(w0[1], w1[1], w2[1], w3[1])
                    + c * join(w0[2], w1[2], w2[2], w3[2])
                    + d * join(w0[3], w1[3], w2[3], w3[3])
                )
            first, second, third, fourth = split(d_block)
            d_matrix[QUAD * k, column] += sum_lanes(first)
            d_matrix[QUAD * k + 1, column] += sum_lanes(second)
            d_matrix[QUAD * k + 2, column] += sum_lanes(third)
            d_matrix[QUAD * k + 3, column] += sum_lanes(fourth)
