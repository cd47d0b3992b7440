"""Sweeps over the votes of vector capsules, which hold one child's votes at a time.

Both directions of dynamic routing make the same sweep. For each child i,

    links_j = U_ij . poses_j,    normalise the links,    sums_j += links_j U_ij
"""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from keras_capsules._common.types import Array
from keras_capsules.routing._kernels.compiler import inlined, kernel
from keras_capsules.routing._kernels.products import (
    add_vote,
    add_vote_gradients,
    kernel_gradient,
    total,
)
from keras_capsules.routing._kernels.simd import (
    LANES,
    Vector,
    View,
    exp,
    quads,
    vectors,
    weight_quads,
    zeros,
)
from keras_capsules.routing._kernels.softmax import exponentiate
from keras_capsules.routing._kernels.threads import Part, divide, run, run_over
from keras_capsules.routing._kernels.tiles import Range, empty, zeroed

# The kernel's gradient adds up this many tiles in registers before it sums across the lanes.
_TILES_AT_ONCE = 8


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
    """

    children: Array
    kernel: Array
    stored: Array | None = None
    is_filled: bool = False

    def sweep(self, step: Sweep, poses: Array, links: Array, couplings: Array) -> Array:
        """Returns the sums. Only the softmax's gradient reads `couplings`."""
        _, parents, child_dim, _ = self.kernel.shape
        tiles, children, dim = *links.shape[:2], poses.shape[2]
        parts = divide(tiles, children, links.size * dim * (4 if self.is_filled else 4 + child_dim))
        sums = empty(parts[-1].inner_index + 1, *poses.shape)

        def sweep_part(part: Part) -> None:
            votes = empty(1, 1, parents, dim, LANES) if self.stored is None else self.stored
            operands = (self.children, self.kernel, votes, self.is_filled, poses, links, couplings)
            _sweep(part.outer, part.inner, int(step), *operands, sums[part.inner_index])

        run(sweep_part, parts)
        self.is_filled = self.stored is not None
        for each in sums[1:]:
            sums[0] += each
        return sums[0]

    def gradients(self, links: tuple[Array, Array], poses: Array) -> tuple[Array, Array]:
        """Returns those of children and kernel, given that of the votes as `sum(links * poses)`.

        The first axis of `poses` runs over the terms of that sum, as those of `links` do in turn.
        """
        tiles, children, child_dim, _ = self.children.shape
        d_children = empty(*self.children.shape)

        def add_part(part: Part, d_kernel: Array) -> None:
            scratch = empty(2, _TILES_AT_ONCE, child_dim, LANES)
            d_votes = empty(_TILES_AT_ONCE, poses.shape[3], LANES)
            operands = (self.children, self.kernel, *links, poses, scratch, d_votes)
            _gradients(part.outer, part.inner, *operands, d_children, d_kernel)

        work = 2 * self.children.size * self.kernel[0].size // child_dim if children else 0
        return d_children, kernel_gradient(add_part, self.kernel, children, tiles, work)


class SharedVotes:
    """Sweeps over the children themselves, so that each parent transforms only one vector."""

    def __init__(self, children: Array, kernel: Array) -> None:
        self._children, self._matrices = children, kernel[0]
        self._as_votes = VectorVotes(children, kernel, children[:, :, None], is_filled=True)

    def sweep(self, step: Sweep, poses: Array, links: Array, couplings: Array) -> Array:
        sums = self._as_votes.sweep(step, self._matrices @ poses, links, couplings)
        return self._matrices.swapaxes(1, 2) @ sums

    def gradients(self, links: tuple[Array, Array], poses: Array) -> tuple[Array, Array]:
        ideal_children, d_children = self._matrices @ poses, zeroed(*self._children.shape)
        work = (links[0].size + links[1].size) * self._children.shape[2]
        run_over(len(d_children), work, _shared_gradient, *links, ideal_children, d_children)
        terms = zip([*links[0], *links[1]], ideal_children, strict=True)
        sums = np.stack([self._as_votes.sweep(Sweep.SUM_ONLY, x, each, each) for each, x in terms])
        return d_children, np.sum(sums @ poses.swapaxes(3, 4), (0, 1))[None]


@kernel
def _sweep(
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
    u, matrices, kept = quads(children), weight_quads(kernel), quads(all_votes)
    parents, columns = quads(all_poses).shape[1:]
    # Shared votes are the same for all parents.
    last = kept.shape[2] - 1
    for t in range(*tiles):
        poses, sums = quads(all_poses)[t], quads(all_sums)[t]
        for j in range(parents):
            for h in range(columns):
                sums[j, h] = zeros(4)
        for i in range(*child_range):
            votes, links = kept[t % len(kept), i % kept.shape[1]], vectors(all_links)[t, i]
            own = matrices[i % len(matrices)]
            for j in range(parents):
                agreement = zeros(4)
                for h in range(columns):
                    if not has_votes:
                        votes[j, h] = add_vote(zeros(4), u[t, i], own[j], h)
                    if step != Sweep.SUM_ONLY:
                        agreement += votes[min(j, last), h] * poses[j, h]
                if step != Sweep.SUM_ONLY:
                    links[j] = total(agreement)
            if step == Sweep.AGREEMENT_ONLY:
                continue
            _normalize(step, links, vectors(couplings)[t, i])
            for j in range(parents):
                for h in range(columns):
                    sums[j, h] += links[j] * votes[min(j, last), h]


@inlined
def _normalize(step: int, links: View, couplings: View) -> None:
    if step == Sweep.SOFTMAX_GRADIENT:
        mean = zeros(1)
        for j in range(len(links)):
            mean += couplings[j] * links[j]
        for j in range(len(links)):
            links[j] = couplings[j] * (links[j] - mean)
    elif step != Sweep.SUM_ONLY:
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


@kernel
def _gradients(
    child_range: Range,
    tiles: Range,
    children: Array,
    kernel: Array,
    first_links: Array,
    second_links: Array,
    all_poses: Array,
    scratch: Array,
    vote_scratch: Array,
    d_children: Array,
    d_kernel: Array,
) -> None:
    matrices, d_matrices = weight_quads(kernel), weight_quads(d_kernel)
    first, second, poses = vectors(first_links), vectors(second_links), quads(all_poses)
    u, d_u, d_votes = quads(scratch)[0], quads(scratch)[1], quads(vote_scratch)
    for start in range(tiles[0], tiles[1], _TILES_AT_ONCE):
        count = min(_TILES_AT_ONCE, tiles[1] - start)
        for i in range(*child_range):
            for t in range(count):
                for k in range(u.shape[1]):
                    u[t, k], d_u[t, k] = quads(children)[start + t, i, k], zeros(4)
            own = i % len(matrices)
            for j in range(matrices.shape[1]):
                for t in range(count):
                    for h in range(d_votes.shape[1]):
                        d_votes[t, h] = _vote_gradient(first, second, poses, start + t, i, j, h)
                add_vote_gradients(count, u, matrices[own, j], d_votes, d_u, d_matrices[own, j])
            for t in range(count):
                for k in range(u.shape[1]):
                    quads(d_children)[start + t, i, k] = d_u[t, k]


@kernel
def _shared_gradient(
    tiles: Range, first_links: Array, second_links: Array, ideal_children: Array, d_children: Array
) -> None:
    first, second, poses = vectors(first_links), vectors(second_links), quads(ideal_children)
    d_u = quads(d_children)
    for t in range(*tiles):
        for i in range(d_u.shape[1]):
            for j in range(poses.shape[2]):
                for k in range(d_u.shape[2]):
                    d_u[t, i, k] += _vote_gradient(first, second, poses, t, i, j, k)
