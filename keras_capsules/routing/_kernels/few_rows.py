"""Sweeps for so few rows that they would leave most lanes empty. Here, lanes are children."""

import numpy as np

from keras_capsules._common.types import Array
from keras_capsules.routing._kernels.buffers import empty, zeroed
from keras_capsules.routing._kernels.compiler import kernel
from keras_capsules.routing._kernels.simd import LANES, QUAD, fours
from keras_capsules.routing._kernels.threads import run_over
from keras_capsules.routing._kernels.tiles import Range, Rows
from keras_capsules.routing._kernels.vector_votes import Sweep, VectorVotes

# Loading a weight from memory takes as long as this many multiply-adds.
_WEIGHT_WORK = 16


class FewRowsVotes:
    """Takes and gives children and poses as `VectorVotes` does, in a single tile.

    `stored` is `(rows, tiles_of_children, parents, dim, LANES)`, and links lack its `dim`.
    """

    def __init__(self, children: Array, kernel: Array, stored: Array, *, is_filled: bool) -> None:
        self._children, self._kernel, self._rows = children[0], kernel, len(stored)
        if not is_filled:
            votes = empty(self._rows, *kernel.shape[:2], kernel.shape[3])
            run_over(len(kernel), kernel.size * _WEIGHT_WORK, _votes, children[0], kernel, votes)
            for row, out in zip(votes, stored, strict=True):
                Rows.plain(len(kernel)).gather(row, out)
        self._by_child = VectorVotes(children, kernel, stored, is_filled=True)

    def sweep(self, step: Sweep, poses: Array, links: Array, couplings: Array) -> Array:
        in_all_lanes = np.repeat(poses[0].T[: self._rows].swapaxes(1, 2)[..., None], LANES, -1)
        sums = zeroed(*poses.shape)
        by_lane = self._by_child.sweep(step, in_all_lanes, links, couplings)
        sums[0, ..., : self._rows] = np.einsum("rjhl->jhr", by_lane)
        return sums

    def gradients(self, links: tuple[Array, Array], poses: Array) -> tuple[Array, Array]:
        by_row = np.ascontiguousarray(poses[:, 0, ..., : self._rows].transpose(3, 0, 1, 2))
        d_children, d_kernel = zeroed(*self._children.shape), empty(*self._kernel.shape)
        operands = (self._children, self._kernel, np.concatenate(links), by_row)
        work = self._kernel.size * _WEIGHT_WORK
        run_over(len(self._kernel), work, _gradients, *operands, d_children, d_kernel)
        return d_children[None], d_kernel


@kernel
def _votes(children: Range, u: Array, kernel: Array, out: Array) -> None:
    matrices, votes = fours(kernel, (0,)), fours(out, (0,))
    for i in range(*children):
        for row in range(len(votes)):
            for j in range(matrices.shape[1]):
                for h in range(matrices.shape[3]):
                    vote = u[i, 0, row] * matrices[i, j, 0, h]
                    for k in range(1, matrices.shape[2]):
                        vote += u[i, k, row] * matrices[i, j, k, h]
                    votes[row, i, j, h] = vote


@kernel
def _gradients(
    children: Range, u: Array, kernel: Array, links: Array, by_row: Array, d_u: Array, out: Array
) -> None:
    matrices, poses, d_matrices = fours(kernel, (0,)), fours(by_row, (0,)), fours(out, (0,))
    _, parents, child_dim, columns = matrices.shape
    # For one child and row: the gradient of one vote, and that of the child in four parts each.
    vote_scratch = np.empty(QUAD * columns, np.float32)
    child_scratch = np.empty((child_dim, QUAD), np.float32)
    d_vote, d_child = fours(vote_scratch, (0,)), fours(child_scratch, (1,))
    for i in range(*children):
        for row in range(len(poses)):
            child_scratch[:] = 0
            for j in range(parents):
                vote_scratch[:] = 0
                for term in range(len(links)):
                    link = links[term, row, i // LANES, j, i % LANES]
                    for h in range(columns):
                        d_vote[h] += link * poses[row, term, j, h]
                for k in range(child_dim):
                    child, summed = u[i, k, row], d_child[k, 0]
                    for h in range(columns):
                        summed += d_vote[h] * matrices[i, j, k, h]
                        product = child * d_vote[h]
                        d_matrices[i, j, k, h] = (
                            d_matrices[i, j, k, h] + product if row else product
                        )
                    d_child[k, 0] = summed
            for k in range(child_dim):
                d_u[i, k, row] = child_scratch[k].sum()
