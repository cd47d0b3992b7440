"""EM routing and its gradient. Kernels handle the votes, and NumPy the few values of a parent."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from keras_capsules._common.types import Array
from keras_capsules.routing._em import MIN_COST_VARIANCE
from keras_capsules.routing._kernels.buffers import empty, zeroed
from keras_capsules.routing._kernels.gaussians import GaussianVotes
from keras_capsules.routing._kernels.geometry import Geometry
from keras_capsules.routing._kernels.simd import LANES
from keras_capsules.routing._kernels.softmax import Scope, sum_over_parents
from keras_capsules.routing._kernels.tiles import (
    Rows,
    Sizes,
    as_input,
    from_tiles,
    to_tiles,
    whole_quads,
)
from keras_capsules.routing._votes.matrix import MATRIX_SIDE, POSE_DIM

_FITTED = ("mass", "mean", "variance")
# The last pass has no E-step, and so no exponents.
_NO_LINKS = empty(0, 0, 0, LANES)


@dataclass(frozen=True)
class EMKernel:
    """`EMRouting.route` on arrays.

    The operands are children, activations, kernel, beta_a and beta_u, and optionally bias and
    offsets. Arrays for the parents are `(tiles, parents, LANES)`.
    """

    geometry: Geometry
    inverse_temperatures: tuple[float, ...]
    standardize_cost: bool
    variance_floor: float
    reference_mass: float | None

    def shapes(self, operands: Mapping[str, Sizes]) -> tuple[list[Sizes], dict[str, Sizes]]:
        rows, passes = Rows.of(self.geometry, operands["children"]), len(self.inverse_temperatures)
        tiles, (children, _) = rows.tiles, rows.children_shape(*operands["children"][-2:])
        self._check_fit(operands)
        (parents, child_columns, columns), side = operands["kernel"][-3:], self._pose_rows
        poses = (passes, tiles, parents, side, whole_quads(columns), LANES)
        return [(rows.count, parents, side * columns), (rows.count, parents)], {
            "children": (tiles, children, side * whole_quads(child_columns), LANES),
            "activations": (tiles, children, 1, LANES),
            "first_couplings": (tiles, children, 1, LANES),
            "couplings": (passes - 1, tiles, children, parents, LANES),
            "mass": (passes, tiles, parents, LANES),
            "sum_log_std": (passes, tiles, parents, LANES),
            "mean": poses,
            "variance": poses,
        }

    def forward(self, operands: Mapping[str, Array], saved: Mapping[str, Array]) -> list[Array]:
        rows, activation_rows, scope = self._rows_and_scope(operands)
        rows.gather(operands["children"], saved["children"])
        activation_rows.gather(operands["activations"][..., None], saved["activations"])
        votes, cost = self._votes(operands, saved), self._cost(operands, saved)
        parents, _, columns = operands["kernel"].shape[-3:]

        couplings = saved["first_couplings"]
        couplings[:] = scope.equal_couplings(saved["couplings"].shape[1:])
        for n, links in enumerate([*saved["couplings"], _NO_LINKS]):
            votes.fit(couplings, tuple(saved[name][n] for name in _FITTED), links)
            log_variance = np.log(saved["variance"][n, ..., :columns, :])
            saved["sum_log_std"][n] = 0.5 * np.einsum("tjrhl->tjl", log_variance)
            logits = cost.logits(n)
            if n < len(saved["couplings"]):
                # The density's constant factor is the same for all parents, and so is left out.
                scope.softmax(links, _log_sigmoid(logits) - saved["sum_log_std"][n])
                couplings = links

        means = saved["mean"][-1].reshape(rows.tiles, parents, votes.pose_size, LANES)
        poses = from_tiles(means, (rows.count, parents, cost.dim))
        activations = from_tiles(_sigmoid(logits)[:, :, None], (rows.count, parents, 1))
        return [poses + operands["bias"] if "bias" in operands else poses, activations]

    def backward(
        self, operands: Mapping[str, Array], saved: Mapping[str, Array], upstream: list[Array]
    ) -> dict[str, Array]:
        rows, activation_rows, scope = self._rows_and_scope(operands)
        votes, cost = self._votes(operands, saved), self._cost(operands, saved)
        first_couplings, couplings = saved["first_couplings"], saved["couplings"]
        last, columns = len(couplings), operands["kernel"].shape[-1]

        d_means, d_variances = zeroed(2, *saved["mean"].shape)
        d_means[last] = to_tiles(upstream[0]).reshape(d_means.shape[1:])
        d_output = Rows.plain(rows.count).gather(upstream[1][..., None])[:, :, 0]
        d_logits = d_output * _sigmoid(cost.logits(last)) * _sigmoid(-cost.logits(last))
        d_activations, d_betas = zeroed(*saved["activations"].shape), zeroed(2, len(cost.beta_a))
        d_links, d_exponents = empty(last + 1, *couplings.shape[1:]), _NO_LINKS
        d_priors = np.zeros_like(d_logits)
        for n in reversed(range(last + 1)):
            d_mass, d_sum_log_std, d_beta = cost.gradients(n, d_logits)
            d_betas += d_beta
            d_log_variance = 0.5 * (d_sum_log_std - d_priors)[:, :, None, None]
            np.divide(d_log_variance, saved["variance"][n], out=d_variances[n])
            d_variances[n, ..., columns:, :] = 0
            fitted = tuple(saved[name][n] for name in _FITTED)
            votes.fit_gradient(
                fitted, d_exponents, (d_mass, d_means[n], d_variances[n]), d_links[n]
            )
            if n:
                # In place, the weights' gradient becomes that of the exponents of the pass before.
                d_exponents, gains = d_links[n], saved["activations"]
                d_activations += scope.softmax_gradient(couplings[n - 1], d_exponents, gains)
                d_priors = d_exponents.sum(1)
                d_logits = d_priors * _sigmoid(-cost.logits(n - 1))
        d_activations += sum_over_parents(first_couplings, d_links[0])

        d_children, d_kernel = votes.gradients(
            (first_couplings, couplings),
            tuple(saved[name] for name in _FITTED),
            (d_links[1:], d_means, d_variances),
        )
        d_children = d_children.reshape(saved["children"].shape)
        return {
            "children": rows.scatter(d_children, operands["children"].shape),
            "activations": activation_rows.scatter(
                d_activations, (*operands["activations"].shape, 1)
            ),
            "kernel": d_kernel[..., : operands["kernel"].shape[-2], :columns],
            **dict(zip(("beta_a", "beta_u"), d_betas, strict=True)),
            **({"bias": upstream[0].sum(0)} if "bias" in operands else {}),
        }

    @property
    def _pose_rows(self) -> int:
        return MATRIX_SIDE if self.geometry.is_matrix else 1

    def _check_fit(self, operands: Mapping[str, Sizes]) -> None:
        poses, activations, kernel = (operands[x] for x in ("children", "activations", "kernel"))
        rows = Rows.of(self.geometry, poses)
        expected = poses[:-1]
        if not self.geometry.is_matrix:
            rows.check_fits(poses, kernel)
            expected = (rows.count, poses[-2])
        if activations != expected:
            raise ValueError(
                f"Poses of shape {poses} need activations of shape {expected}. Received: "
                f"{activations}."
            )
        children, dim = rows.children_shape(*poses[-2:])
        if self.geometry.is_matrix and (children % kernel[0] or dim != POSE_DIM):
            raise ValueError(
                f"The layer was built for {kernel[0]} types of matrix capsule. Received: poses of "
                f"shape {poses}."
            )

    def _rows_and_scope(self, operands: Mapping[str, Array]) -> tuple[Rows, Rows, Scope]:
        """A convolution of vector capsules gives its activations already cut into rows."""
        rows = Rows.of(self.geometry, operands["children"].shape)
        activation_rows = Rows.of(self.geometry, (*operands["activations"].shape, 1))
        return rows, activation_rows, Scope.of(self.geometry, rows, operands["children"].shape[-2])

    def _votes(self, operands: Mapping[str, Array], saved: Mapping[str, Array]) -> GaussianVotes:
        kernel = operands["kernel"]
        kernel = as_input(kernel[None] if kernel.ndim == 3 else kernel, 2)
        tiles, children = saved["children"].shape[:2]
        shape = (children, self._pose_rows, kernel.shape[3])
        offsets = operands["offsets"].reshape(shape) if "offsets" in operands else zeroed(*shape)
        poses = saved["children"].reshape(tiles, *shape[:2], kernel.shape[2], LANES)
        return GaussianVotes(
            poses, saved["activations"], kernel, as_input(offsets), self.variance_floor
        )

    def _cost(self, operands: Mapping[str, Array], saved: Mapping[str, Array]) -> "_Cost":
        parents, _, columns = operands["kernel"].shape[-3:]
        dim, activations = self._pose_rows * columns, saved["activations"]
        gain: Array | float = 1.0
        if self.reference_mass is not None:
            # A vector capsule of length zero is no child.
            children = activations.shape[1] if self.geometry.is_matrix else (activations > 0).sum(1)
            reference = self.reference_mass * parents * min(1, POSE_DIM / dim)
            gain = np.asarray(reference / np.maximum(children, 1), np.float32)
        return _Cost(
            self, operands["beta_a"][:, None], operands["beta_u"][:, None], gain, dim, saved
        )


@dataclass(frozen=True)
class _Cost:
    """The parents' logits, from the Gaussians that each pass has fitted."""

    routing: EMKernel
    beta_a: Array
    beta_u: Array
    gain: Array | float
    dim: int
    saved: Mapping[str, Array]

    def logits(self, n: int) -> Array:
        cost, _ = self._standardized(n)
        return np.asarray(self.routing.inverse_temperatures[n] * (self.beta_a - cost))

    def gradients(self, n: int, d_logits: Array) -> tuple[Array, Array, Array]:
        """Returns those of mass and `sum_log_std`, and those of both betas in one array."""
        d_cost = -self.routing.inverse_temperatures[n] * d_logits
        d_beta_a = -d_cost.sum((0, 2))
        if self.routing.standardize_cost:
            cost, scale = self._standardized(n)
            d_cost = (d_cost - _mean(d_cost) - cost * _mean(d_cost * cost)) * scale
        d_sum_log_std = d_cost * self.gain * self.saved["mass"][n]
        d_mass = np.ascontiguousarray(d_cost * self.gain * self._per_mass(n))
        return d_mass, d_sum_log_std, np.stack([d_beta_a, self.dim * d_sum_log_std.sum((0, 2))])

    def _per_mass(self, n: int) -> Array:
        return np.asarray(self.beta_u * self.dim + self.saved["sum_log_std"][n])

    def _standardized(self, n: int) -> tuple[Array, Array | float]:
        cost = self.saved["mass"][n] * self.gain * self._per_mass(n)
        if not self.routing.standardize_cost:
            return cost, 1.0
        cost -= _mean(cost)
        scale = 1 / np.sqrt(_mean(cost * cost) + MIN_COST_VARIANCE)
        return cost * scale, scale


def _mean(x: Array) -> Array:
    return np.asarray(x.mean(1, keepdims=True))


def _sigmoid(x: Array) -> Array:
    return np.asarray(np.exp(_log_sigmoid(x)))


def _log_sigmoid(x: Array) -> Array:
    return np.asarray(np.minimum(x, 0) - np.log1p(np.exp(-np.abs(x))))
