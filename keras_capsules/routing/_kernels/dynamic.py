"""Dynamic routing and its gradient, as sweeps over the votes."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from keras_capsules._common.types import Array
from keras_capsules.routing._kernels.buffers import empty, zeroed
from keras_capsules.routing._kernels.few_rows import FewRowsVotes
from keras_capsules.routing._kernels.geometry import Geometry
from keras_capsules.routing._kernels.simd import LANES
from keras_capsules.routing._kernels.softmax import Scope
from keras_capsules.routing._kernels.squash import inverse_lengths, squash, squash_gradient
from keras_capsules.routing._kernels.tiles import (
    Rows,
    Sizes,
    as_input,
    from_tiles,
    to_tiles,
    whole_quads,
)
from keras_capsules.routing._kernels.vector_votes import SharedVotes, Sweep, VectorVotes

# A vote of a child with more components takes longer to compute again than to load from memory.
_MAX_RECOMPUTED_DIM = 24
# With fewer children, it does not pay to sum them before a shared kernel, or to put them in lanes.
_MANY_CHILDREN = 64
_MAX_FEW_ROWS = LANES // 4


@dataclass(frozen=True)
class DynamicKernel:
    """`DynamicRouting.route` on arrays. The operands are children, kernel and an optional bias."""

    geometry: Geometry
    iterations: int
    leaky: bool
    stop_gradient: bool
    is_cosine: bool

    def shapes(self, operands: Mapping[str, Sizes]) -> tuple[list[Sizes], dict[str, Sizes]]:
        rows = Rows.of(self.geometry, operands["children"])
        rows.check_fits(operands["children"], operands["kernel"])
        children, child_dim = rows.children_shape(*operands["children"][-2:])
        parents, _, dim = operands["kernel"][-3:]
        poses = (rows.tiles, parents, whole_quads(dim), LANES)
        links: Sizes = (rows.tiles, children, parents, LANES)
        votes = {"votes": (*links[:3], *poses[2:])} if child_dim > _MAX_RECOMPUTED_DIM else {}
        is_own = len(operands["kernel"]) == 4 and self.geometry.softmax_scope == "position"
        if self.is_cosine:
            votes = {"votes": (*links[:3], *poses[2:]), "inverse_lengths": links}
        elif is_own and 0 < rows.count <= _MAX_FEW_ROWS and children >= _MANY_CHILDREN:
            links = (rows.count, Rows.plain(children).tiles, parents, LANES)
            votes = {"votes_by_child": (*links[:3], *poses[2:])}
        saved: dict[str, Sizes] = {
            "children": (rows.tiles, children, whole_quads(child_dim), LANES),
            "couplings": (self.iterations, *links),
            "sums": (self.iterations, *poses),
            "summed_poses": (self.iterations, *poses),
            **votes,
        }
        return [(rows.count, parents, dim)], saved

    def forward(self, operands: Mapping[str, Array], saved: Mapping[str, Array]) -> list[Array]:
        rows, scope = self._rows_and_scope(operands)
        rows.gather(operands["children"], saved["children"])
        votes = _votes(operands["kernel"], saved, is_filled=False)
        parents, _, dim = operands["kernel"].shape[-3:]
        bias = as_input(operands["bias"], 1)[..., None] if "bias" in operands else 0
        couplings, sums, summed_poses = saved["couplings"], saved["sums"], saved["summed_poses"]

        competitors = parents * (1 if scope.rows is None else len(rows.sources)) + self.leaky
        couplings[0], summed_poses[0], poses = 1 / max(competitors, 1), 0, empty(*sums.shape[1:])
        for n, links in enumerate(couplings):
            step = Sweep.LEAKY_SOFTMAX if self.leaky else Sweep.SOFTMAX
            if n:
                np.add(summed_poses[n - 1], poses, out=summed_poses[n])
            if n and self._normalizes_apart(scope):
                votes.sweep(Sweep.AGREEMENT_ONLY, summed_poses[n], links, links)
                if self.is_cosine:
                    links *= saved["inverse_lengths"]
                scope.softmax(links, zeroed(rows.tiles, parents, LANES), leaky=self.leaky)
            if not n or self._normalizes_apart(scope):
                step = Sweep.SUM_ONLY
            np.add(votes.sweep(step, summed_poses[n], links, links), bias, out=sums[n])
            squash(sums[n], poses, to_unit=self.is_cosine and n < self.iterations - 1)
            if self.is_cosine and not n:
                inverse_lengths(saved["votes"], saved["inverse_lengths"])
        return [from_tiles(poses, (rows.count, parents, dim))]

    def backward(
        self, operands: Mapping[str, Array], saved: Mapping[str, Array], upstream: list[Array]
    ) -> dict[str, Array]:
        rows, scope = self._rows_and_scope(operands)
        votes = _votes(operands["kernel"], saved, is_filled=True)
        # With constant couplings, the output depends on the votes through the last pass alone.
        passes = 1 if self.stop_gradient else self.iterations
        couplings, sums = saved["couplings"][-passes:], saved["sums"][-passes:]

        # The votes' gradient is the sum of `couplings * d_sums` and `d_logits * summed_poses`.
        factors = empty(2 * passes - 1, *sums.shape[1:])
        d_sums, d_logits = factors[:passes], empty(passes - 1, *couplings.shape[1:])
        factors[passes:] = saved["summed_poses"][1:passes]
        squash_gradient(sums[-1], to_tiles(upstream[0]), d_sums[-1])
        d_poses = zeroed(*sums.shape[1:])
        for n in reversed(range(1, passes)):
            step, links = Sweep.SOFTMAX_GRADIENT, d_logits[n - 1]
            if self._normalizes_apart(scope):
                votes.sweep(Sweep.AGREEMENT_ONLY, d_sums[n], links, links)
                scope.softmax_gradient(
                    couplings[n], links, np.ones_like(links[:, :, :1], order="C")
                )
                if self.is_cosine:
                    links *= saved["inverse_lengths"]
                step = Sweep.SUM_ONLY
            d_poses += votes.sweep(step, d_sums[n], links, couplings[n])
            squash_gradient(sums[n - 1], d_poses, d_sums[n - 1], to_unit=self.is_cosine)

        d_children, d_kernel = votes.gradients((couplings, d_logits), factors)
        *_, child_dim, dim = operands["kernel"].shape
        return {
            "children": rows.scatter(d_children, operands["children"].shape),
            "kernel": d_kernel[..., :child_dim, :dim],
            **({"bias": d_sums.sum((0, 1)).sum(-1)[:, :dim]} if "bias" in operands else {}),
        }

    def _normalizes_apart(self, scope: Scope) -> bool:
        """True if the softmax is not the plain one over a child's parents that a sweep has."""
        return self.is_cosine or scope.rows is not None

    def _rows_and_scope(self, operands: Mapping[str, Array]) -> tuple[Rows, Scope]:
        rows = Rows.of(self.geometry, operands["children"].shape)
        return rows, Scope.of(self.geometry, rows, operands["children"].shape[-2])


def _votes(
    kernel: Array, saved: Mapping[str, Array], *, is_filled: bool
) -> VectorVotes | SharedVotes | FewRowsVotes:
    children, is_shared = saved["children"], kernel.ndim == 3
    kernel = as_input(kernel[None] if is_shared else kernel, 2)
    if "votes_by_child" in saved:
        return FewRowsVotes(children, kernel, saved["votes_by_child"], is_filled=is_filled)
    if "votes" in saved:
        return VectorVotes(
            children, kernel, saved["votes"], is_filled, saved.get("inverse_lengths")
        )
    if is_shared and children.shape[1] >= _MANY_CHILDREN:
        return SharedVotes(children, kernel)
    return VectorVotes(children, kernel)
