"""Sweeps over the votes of vector capsules, which hold one child's votes at a time.

Both directions of dynamic routing make the same sweep. For each child i,

    links_j = U_ij . poses_j,    normalise the links,    sums_j += links_j U_ij
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from keras_capsules._common.types import Array
from keras_capsules.routing._kernels.buffers import empty, zeroed
from keras_capsules.routing._kernels.compiler import constants_for, inlined, kernel
from keras_capsules.routing._kernels.products import (
    add_child_gradient,
    add_matrix_gradient,
    add_vote,
    kernel_gradient,
    total,
)
from keras_capsules.routing._kernels.simd import (
    LANES,
    QUAD,
    Vector,
    View,
    exp,
    fours,
    quads,
    vectors,
    weight_quads,
    zeros,
)
from keras_capsules.routing._kernels.softmax import exponentiate
from keras_capsules.routing._kernels.threads import Part, divide, run, run_over
from keras_capsules.routing._kernels.tiles import Range

# The kernel's gradient adds up this many tiles in registers before it sums across the lanes.
_TILES_AT_ONCE = 16


class Sweep(IntEnum):
    """What happens between the agreements and the sums. The first two leave one of them out."""

    AGREEMENT_ONLY = 0
    SUM_ONLY = 1
    SOFTMAX = 2
    LEAKY_SOFTMAX = 3
    SOFTMAX_GRADIENT = 4


@dataclass
class VectorVotes:
    """Votes `children @ kernel`, in tiles and padded to whole quads.

    Attributes:
        children: `(tiles, children, child_dim, LANES)`.
        kernel: `(children or 1, parents, child_dim, dim)`.
        stored: Room for all votes, if loading them is faster than computing them in each sweep.
        is_filled: Whether `stored` holds them yet.
        inverse_lengths: Of the stored votes, if the logits read only their directions.
    """

    children: Array
    kernel: Array
    stored: Array | None = None
    is_filled: bool = False
    inverse_lengths: Array | None = None

    def sweep(self, step: Sweep, poses: Array, links: Array, couplings: Array) -> Array:
        """Returns the sums. Only the softmax's gradient reads `couplings`."""
        _, parents, child_dim, _ = self.kernel.shape
        tiles, children, dim = *links.shape[:2], poses.shape[2]
        parts = divide(tiles, children, links.size * dim * (4 if self.is_filled else 4 + child_dim))
        sweep = _sweep(*constants_for(links.size * dim * child_dim, child_dim // QUAD, dim // QUAD))
        sums = [empty(*poses.shape) for _ in range(parts[-1].inner_index + 1)]

        def sweep_part(part: Part) -> None:
            votes = empty(1, 1, parents, dim, LANES) if self.stored is None else self.stored
            operands = (self.children, self.kernel, votes, self.is_filled, poses, links, couplings)
            sweep(part.outer, part.inner, int(step), *operands, sums[part.inner_index])

        run(sweep_part, parts)
        self.is_filled = self.stored is not None
        return sum(sums[1:], sums[0])

    def gradients(self, links: tuple[Array, Array], poses: Array) -> tuple[Array, Array]:
        """Returns those of children and kernel, given that of the votes as `sum(links * poses)`.

        The first axis of `poses` runs over the terms of that sum, as those of `links` do in turn.
        """
        tiles, children, child_dim, _ = self.children.shape
        d_children, dim = empty(*self.children.shape), poses.shape[3]
        work = self.children.size * poses.shape[2] * dim
        gradients = _gradients(*constants_for(work, child_dim // QUAD, dim // QUAD))
        by_cosine = (self.stored, self.inverse_lengths)
        if self.inverse_lengths is None:
            by_cosine = (empty(0, 1, 1, dim, LANES), empty(0, 1, 1, LANES))

        def add_part(part: Part, d_kernel: Array) -> None:
            scratch = empty(_TILES_AT_ONCE, child_dim, LANES)
            # The spare row keeps the parents out of each other's sets in the cache.
            d_votes = empty(poses.shape[2], min(tiles, _TILES_AT_ONCE) // 2 * 2 + 1, dim, LANES)
            operands = (self.children, self.kernel, *links, poses, *by_cosine, scratch, d_votes)
            gradients(part.outer, part.inner, *operands, d_children, d_kernel)

        return d_children, kernel_gradient(add_part, self.kernel, children, tiles, 2 * work)


class SharedVotes:
    """Sweeps over the children themselves, so that each parent transforms only one vector.

    A vote's agreement with a pose is the child's with `kernel @ pose`, the parent's ideal child.
    """

    def __init__(self, children: Array, kernel: Array) -> None:
        self._children = children
        self._matrices: Array = kernel[0]
        self._as_votes = VectorVotes(children, kernel, children[:, :, None], is_filled=True)

    def sweep(self, step: Sweep, poses: Array, links: Array, couplings: Array) -> Array:
        sums = self._as_votes.sweep(step, self._matrices @ poses, links, couplings)
        return np.asarray(self._matrices.swapaxes(1, 2) @ sums)

    def gradients(self, links: tuple[Array, Array], poses: Array) -> tuple[Array, Array]:
        ideal_children, d_children = self._matrices @ poses, zeroed(*self._children.shape)
        work = (links[0].size + links[1].size) * self._children.shape[2]
        gradient = _shared_gradient(*constants_for(work, d_children.shape[2] // QUAD))
        run_over(len(d_children), work, gradient, *links, ideal_children, d_children)
        terms = zip([*links[0], *links[1]], ideal_children, strict=True)
        sums = np.stack([self._as_votes.sweep(Sweep.SUM_ONLY, x, each, each) for each, x in terms])
        return d_children, np.sum(sums @ poses.swapaxes(3, 4), (0, 1))[None]


@functools.cache
def _sweep(child_quads: int, dim_quads: int) -> Callable[..., None]:
    @kernel
    def sweep(
        tiles: Range,
        child_range: Range,
        step: int,
        children: Array,
        kernel: Array,
        all_votes: Array,
        has_votes: bool,
        all_poses: Array,
        all_links: Array,
        couplings: Array,
        all_sums: Array,
    ) -> None:
        u, matrices, kept = (
            quads(children, (child_quads,)),
            weight_quads(kernel, (QUAD * child_quads, dim_quads)),
            quads(all_votes, (dim_quads,)),
        )
        parents, columns = quads(all_poses, (dim_quads,)).shape[1:]
        # Shared votes are the same for all parents.
        last = kept.shape[2] - 1
        for t in range(*tiles):
            poses, sums = quads(all_poses, (dim_quads,))[t], quads(all_sums, (dim_quads,))[t]
            for j in range(parents):
                for h in range(columns):
                    sums[j, h] = zeros(4)
            held = kept[min(t, len(kept) - 1)]
            for i in range(*child_range):
                votes, links = held[min(i, len(held) - 1)], vectors(all_links)[t, i]
                own = matrices[min(i, len(matrices) - 1)]
                if not has_votes:
                    for j in range(parents):
                        for h in range(columns):
                            votes[j, h] = add_vote(zeros(4), u[t, i], own[j], h)
                if step != Sweep.SUM_ONLY:
                    for j in range(parents):
                        agreement = zeros(4)
                        for h in range(columns):
                            agreement += votes[min(j, last), h] * poses[j, h]
                        links[j] = total(agreement)
                _normalize(step, links, vectors(couplings)[t, i])
                if step != Sweep.AGREEMENT_ONLY:
                    for j in range(parents):
                        link = links[j]
                        for h in range(columns):
                            sums[j, h] += link * votes[min(j, last), h]

    return sweep


@inlined
def _normalize(step: int, links: View, couplings: View) -> None:
    if step == Sweep.SOFTMAX_GRADIENT:
        mean = zeros(1)
        for j in range(len(links)):
            mean += couplings[j] * links[j]
        for j in range(len(links)):
            links[j] = couplings[j] * (links[j] - mean)
    elif step >= Sweep.SOFTMAX:
        is_leaky = step == Sweep.LEAKY_SOFTMAX
        largest, whole = exponentiate(links, 0.0 if is_leaky else -np.inf)
        factor = 1.0 / (whole + exp(0.0 - largest) if is_leaky else whole)
        for j in range(len(links)):
            links[j] *= factor


@inlined
def _vote_gradient(
    first: View, second: View, poses: View, t: int, i: int, j: int, h: int
) -> Vector:
    d_vote = zeros(4)
    for term in range(len(first)):
        d_vote += first[term, t, i, j] * poses[term, t, j, h]
    for term in range(len(second)):
        d_vote += second[term, t, i, j] * poses[len(first) + term, t, j, h]
    return d_vote


@functools.cache
def _gradients(child_quads: int, dim_quads: int) -> Callable[..., None]:
    @kernel
    def gradients(
        child_range: Range,
        tiles: Range,
        children: Array,
        kernel: Array,
        first_links: Array,
        second_links: Array,
        all_poses: Array,
        all_votes: Array,
        all_inverse_lengths: Array,
        scratch: Array,
        vote_scratch: Array,
        d_children: Array,
        d_kernel: Array,
    ) -> None:
        matrices, d_matrices = (
            weight_quads(kernel, (QUAD * child_quads, dim_quads)),
            fours(d_kernel, (QUAD * child_quads, dim_quads)),
        )
        first, second, poses = (
            vectors(first_links),
            vectors(second_links),
            quads(all_poses, (dim_quads,)),
        )
        u, d_u = quads(children, (child_quads,)), quads(d_children, (child_quads,))
        inputs, d_votes = quads(scratch, (child_quads,)), quads(vote_scratch, (dim_quads,))
        votes, inverse_lengths = quads(all_votes, (dim_quads,)), vectors(all_inverse_lengths)
        parents, _, columns = d_votes.shape
        for start in range(tiles[0], tiles[1], _TILES_AT_ONCE):
            count = min(_TILES_AT_ONCE, tiles[1] - start)
            for i in range(*child_range):
                own = min(i, len(matrices) - 1)
                for row in range(count):
                    t = start + row
                    for j in range(parents):
                        for h in range(columns):
                            d_votes[j, row, h] = _vote_gradient(first, second, poses, t, i, j, h)
                    for j in range(parents if len(votes) else 0):
                        # A cosine does not change with the vote's length, so its gradient loses
                        # the part that lies along the vote.
                        scale, along = inverse_lengths[t, i, j], zeros(4)
                        for term in range(len(second)):
                            for h in range(columns):
                                d_vote = second[term, t, i, j] * poses[len(first) + term, t, j, h]
                                along += d_vote * (scale * votes[t, i, j, h])
                        for h in range(columns):
                            d_votes[j, row, h] -= total(along) * (scale * votes[t, i, j, h])
                    for k in range(u.shape[2]):
                        d_child = zeros(4)
                        for j in range(parents):
                            d_child = add_child_gradient(
                                d_child, d_votes[j, row], matrices[own, j], k
                            )
                        inputs[row, k], d_u[t, i, k] = u[t, i, k], d_child
                for k in range(u.shape[2]):
                    for j in range(parents):
                        add_matrix_gradient(d_matrices[own, j], count, inputs, d_votes[j], k)

    return gradients


@functools.cache
def _shared_gradient(child_quads: int) -> Callable[..., None]:
    @kernel
    def shared_gradient(
        tiles: Range,
        first_links: Array,
        second_links: Array,
        ideal_children: Array,
        d_children: Array,
    ) -> None:
        first, second, poses = (
            vectors(first_links),
            vectors(second_links),
            quads(ideal_children, (child_quads,)),
        )
        d_u = quads(d_children, (child_quads,))
        for t in range(*tiles):
            for i in range(d_u.shape[1]):
                for j in range(poses.shape[2]):
                    for k in range(d_u.shape[2]):
                        d_u[t, i, k] += _vote_gradient(first, second, poses, t, i, j, k)

    return shared_gradient
