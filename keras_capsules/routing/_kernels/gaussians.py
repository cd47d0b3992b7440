"""Fitting a Gaussian to each parent's votes, holding one parent's votes at a time.

With shares s_i = c_i a_i / (mass + epsilon) and offsets D_i = V_i - mean,

    mean = sum_i s_i V_i,    variance = floor + sum_i s_i D_i^2,    e_i = -D_i^2 / (2 variance)

A pose has one row if it is a vector and four if it is a matrix, and `V = pose @ matrix + offset`.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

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
    fours,
    quads,
    vectors,
    weight_quads,
    zeros,
)
from keras_capsules.routing._kernels.threads import Part, divide, run
from keras_capsules.routing._kernels.tiles import Range
from keras_capsules.routing._votes.gaussians import MIN_MASS


@dataclass(frozen=True)
class GaussianVotes:
    """The votes for EM routing, in tiles and padded to whole quads.

    Means and variances are `(tiles, parents, rows, columns, LANES)`, and masses lack the rows
    and columns. In `couplings`, one parent may stand for all.

    Attributes:
        children: `(tiles, children, rows, child_columns, LANES)`.
        activations: `(tiles, children, 1, LANES)`.
        kernel: `(types, parents, child_columns, columns)`.
        offsets: `(children, rows, columns)`.
    """

    children: Array
    activations: Array
    kernel: Array
    offsets: Array
    variance_floor: float

    def fit(self, couplings: Array, fitted: tuple[Array, ...], exponents: Array) -> None:
        """Fills in mass, mean and variance, and each vote's exponent if there is room for it."""
        self._for_each_parent(_fit(*self._constants), couplings, *fitted, exponents)

    def fit_gradient(
        self,
        fitted: tuple[Array, ...],
        d_exponents: Array,
        d_fitted: tuple[Array, ...],
        d_weights: Array,
    ) -> None:
        """Fills in the gradient of `couplings * activations`.

        In `d_fitted`, those of mean and variance gain the parts that come by way of `d_exponents`.
        """
        self._for_each_parent(
            _fit_gradient(*self._constants), *fitted, d_exponents, *d_fitted, d_weights
        )

    def gradients(
        self, couplings: tuple[Array, ...], fitted: tuple[Array, ...], upstream: tuple[Array, ...]
    ) -> tuple[Array, Array]:
        """Returns those of children and kernel. Arrays have a first axis for the passes.

        The gradient of the votes is the sum over passes of `c a (p + q D) + d_exponents s D`.

        Args:
            couplings: Those of the first pass, and those of all others.
            fitted: Masses, means and variances.
            upstream: The gradients of exponents, means and variances. The last two are overwritten.
        """
        (masses, means, variances), (d_exponents, p, q) = fitted, upstream
        per_mass = 1 / (masses + MIN_MASS)[:, :, :, None, None]
        p *= per_mass
        q *= 2 * per_mass
        factors = (means, p, q, np.divide(-1, variances, out=empty(*variances.shape)))
        tiles, children, rows, _, _ = self.children.shape
        d_children, gradients = zeroed(*self.children.shape), _gradients(*self._constants)

        def add_part(part: Part, d_kernel: Array) -> None:
            d_votes = empty(rows, self.kernel.shape[3], LANES)
            operands = (self.children, self.activations, self.kernel, self.offsets, *couplings)
            outputs = (d_votes, d_children, d_kernel)
            gradients(part.outer, part.inner, *operands, d_exponents, factors, *outputs)

        return d_children, kernel_gradient(add_part, self.kernel, children, tiles, 4 * self._work)

    @property
    def pose_size(self) -> int:
        return int(self.offsets.shape[1] * self.offsets.shape[2])

    @property
    def _work(self) -> int:
        return int(self.children.size * self.kernel.shape[1] * self.kernel.shape[3] * 2)

    @property
    def _constants(self) -> tuple[int, ...]:
        sizes = (size // QUAD for size in self.kernel.shape[2:])
        return constants_for(self._work, self.children.shape[2], *sizes)

    def _for_each_parent(self, function: Callable[..., None], *arguments: Array) -> None:
        tiles, children = self.children.shape[:2]
        operands = (self.children, self.activations, self.kernel, self.offsets, self.variance_floor)

        def run_part(part: Part) -> None:
            scratch = empty(children, QUAD, LANES), empty(2, children, LANES)
            function(part.outer, part.inner, *operands, *scratch, *arguments)

        run(run_part, divide(tiles, self.kernel.shape[1], self._work))


@inlined
def _vote(poses: View, matrices: View, offsets: View, i: int, j: int, r: int, h: int) -> Vector:
    # The children run through the types repeatedly. Most layers can do without the division.
    own = i if i < len(matrices) else i % len(matrices)
    return add_vote(zeros(4) + offsets[i, r, h], poses[i, r], matrices[own, j], h)


@functools.cache
def _fit(pose_rows: int, child_quads: int, dim_quads: int) -> Callable[..., None]:
    @kernel
    def fit(
        tiles: Range,
        parents: Range,
        children: Array,
        activations: Array,
        kernel: Array,
        vote_offsets: Array,
        floor: float,
        quad_scratch: Array,
        scratch: Array,
        couplings: Array,
        masses: Array,
        means: Array,
        variances: Array,
        all_exponents: Array,
    ) -> None:
        matrices, offsets = (
            weight_quads(kernel, (QUAD * child_quads, dim_quads)),
            weight_quads(vote_offsets, (pose_rows, dim_quads)),
        )
        c, a, votes = vectors(couplings), vectors(activations), quads(quad_scratch, (1,))
        weights, exponents = vectors(scratch)[0], vectors(scratch)[1]
        count, rows, columns = offsets.shape
        for t in range(*tiles):
            poses = quads(children, (pose_rows, child_quads))[t]
            for j in range(*parents):
                mass = zeros(1)
                for i in range(count):
                    weights[i], exponents[i] = (
                        c[t, i, min(j, c.shape[2] - 1)] * a[t, i, 0],
                        zeros(1),
                    )
                    mass += weights[i]
                vectors(masses)[t, j] = mass
                for i in range(count):
                    weights[i] *= 1.0 / (mass + MIN_MASS)
                for r in range(rows):
                    for h in range(columns):
                        mean, variance = zeros(4), zeros(4)
                        for i in range(count):
                            votes[i, 0] = _vote(poses, matrices, offsets, i, j, r, h)
                            mean += weights[i] * votes[i, 0]
                        for i in range(count):
                            offset = votes[i, 0] - mean
                            votes[i, 0] = offset * offset
                            variance += weights[i] * votes[i, 0]
                        (
                            quads(means, (pose_rows, dim_quads))[t, j, r, h],
                            quads(variances, (pose_rows, dim_quads))[t, j, r, h],
                        ) = mean, variance + floor
                        scale = -0.5 / (variance + floor)
                        for i in range(count if len(all_exponents) else 0):
                            exponents[i] += total(scale * votes[i, 0])
                for i in range(count if len(all_exponents) else 0):
                    vectors(all_exponents)[t, i, j] = exponents[i]

    return fit


@functools.cache
def _fit_gradient(pose_rows: int, child_quads: int, dim_quads: int) -> Callable[..., None]:
    @kernel
    def fit_gradient(
        tiles: Range,
        parents: Range,
        children: Array,
        activations: Array,
        kernel: Array,
        vote_offsets: Array,
        floor: float,
        quad_scratch: Array,
        scratch: Array,
        masses: Array,
        means: Array,
        variances: Array,
        all_d_exponents: Array,
        d_masses: Array,
        d_means: Array,
        d_variances: Array,
        d_weights: Array,
    ) -> None:
        matrices, offsets, votes = (
            weight_quads(kernel, (QUAD * child_quads, dim_quads)),
            weight_quads(vote_offsets, (pose_rows, dim_quads)),
            quads(quad_scratch, (1,)),
        )
        d_exponents, d_shares = vectors(scratch)[0], vectors(scratch)[1]
        count, rows, columns = offsets.shape
        for t in range(*tiles):
            poses = quads(children, (pose_rows, child_quads))[t]
            for j in range(*parents):
                per_mass, d_all_shares = 1.0 / (vectors(masses)[t, j] + MIN_MASS), zeros(1)
                for i in range(count):
                    d_shares[i] = zeros(1)
                    d_exponents[i] = (
                        vectors(all_d_exponents)[t, i, j] if len(all_d_exponents) else zeros(1)
                    )
                for r in range(rows):
                    for h in range(columns):
                        mean, variance = (
                            quads(means, (pose_rows, dim_quads))[t, j, r, h],
                            quads(variances, (pose_rows, dim_quads))[t, j, r, h],
                        )
                        first, second = zeros(4), zeros(4)
                        for i in range(count):
                            votes[i, 0] = _vote(poses, matrices, offsets, i, j, r, h) - mean
                            weighted = d_exponents[i] * votes[i, 0]
                            first += weighted
                            second += weighted * votes[i, 0]
                        d_variance = (
                            quads(d_variances, (pose_rows, dim_quads))[t, j, r, h]
                            + second / variance / variance * 0.5
                        )
                        # The variance depends on the mean only where the shares fall short of 1.
                        d_mean = (
                            quads(d_means, (pose_rows, dim_quads))[t, j, r, h] + first / variance
                        )
                        d_mean -= d_variance * mean * (per_mass * (2 * MIN_MASS))
                        quads(d_means, (pose_rows, dim_quads))[t, j, r, h] = d_mean
                        quads(d_variances, (pose_rows, dim_quads))[t, j, r, h] = d_variance
                        d_all_shares += total(d_variance * (variance - floor))
                        for i in range(count):
                            d_shares[i] += total((d_mean + d_variance * votes[i, 0]) * votes[i, 0])
                for i in range(count):
                    d_weight = (d_shares[i] - d_all_shares) * per_mass + vectors(d_masses)[t, j]
                    vectors(d_weights)[t, i, j] = d_weight

    return fit_gradient


@functools.cache
def _gradients(pose_rows: int, child_quads: int, dim_quads: int) -> Callable[..., None]:
    @kernel
    def gradients(
        child_range: Range,
        tiles: Range,
        children: Array,
        activations: Array,
        kernel: Array,
        vote_offsets: Array,
        first_couplings: Array,
        later_couplings: Array,
        all_d_exponents: Array,
        factors: tuple[Array, ...],
        scratch: Array,
        d_children: Array,
        d_kernel: Array,
    ) -> None:
        matrices, d_matrices = (
            weight_quads(kernel, (QUAD * child_quads, dim_quads)),
            fours(d_kernel, (QUAD * child_quads, dim_quads)),
        )
        offsets, d_votes, a = (
            weight_quads(vote_offsets, (pose_rows, dim_quads)),
            quads(scratch, (pose_rows, dim_quads)),
            vectors(activations),
        )
        c, d_exponents = vectors(later_couplings), vectors(all_d_exponents)
        mean, p, q, s = (
            quads(factors[0], (pose_rows, dim_quads)),
            quads(factors[1], (pose_rows, dim_quads)),
            quads(factors[2], (pose_rows, dim_quads)),
            quads(factors[3], (pose_rows, dim_quads)),
        )
        passes, (rows, columns) = len(mean), d_votes.shape
        for t in range(*tiles):
            poses, d_poses = (
                quads(children, (pose_rows, child_quads))[t],
                quads(d_children, (pose_rows, child_quads))[t],
            )
            for j in range(matrices.shape[1]):
                for i in range(*child_range):
                    for r in range(rows):
                        for h in range(columns):
                            vote, d_vote = _vote(poses, matrices, offsets, i, j, r, h), zeros(4)
                            for n in range(passes):
                                offset = vote - mean[n, t, j, r, h]
                                share = (
                                    c[n - 1, t, i, j] if n else vectors(first_couplings)[t, i, 0]
                                )
                                slope = p[n, t, j, r, h] + q[n, t, j, r, h] * offset
                                d_vote += share * a[t, i, 0] * slope
                                if n < passes - 1:
                                    d_vote += d_exponents[n, t, i, j] * (s[n, t, j, r, h] * offset)
                            d_votes[r, h] = d_vote
                    own = i if i < len(matrices) else i % len(matrices)
                    for k in range(poses.shape[2]):
                        for r in range(rows):
                            d_poses[i, r, k] = add_child_gradient(
                                d_poses[i, r, k], d_votes[r], matrices[own, j], k
                            )
                        add_matrix_gradient(d_matrices[own, j], rows, poses[i], d_votes, k)

    return gradients
