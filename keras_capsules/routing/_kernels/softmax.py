"""The softmax over parents and its gradient, on links of `(tiles, children, parents, LANES)`."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from keras_capsules._common.types import Array
from keras_capsules.routing._kernels.buffers import empty
from keras_capsules.routing._kernels.compiler import inlined, kernel
from keras_capsules.routing._kernels.geometry import Geometry
from keras_capsules.routing._kernels.simd import LANES, Vector, View, exp, maximum, vectors, zeros
from keras_capsules.routing._kernels.threads import run_over
from keras_capsules.routing._kernels.tiles import Range, Rows
from keras_capsules.routing._votes.softmax_scopes import SoftmaxScope, WholeGrid

_LINK_WORK = 16


@dataclass(frozen=True)
class Scope:
    """The parents of all rows that read the same input compete for it.

    Attributes:
        rows: What each row reads, or None if each row stands alone.
        types: The number of children at one position of that input.
    """

    rows: Rows | None = None
    types: int = 0

    @classmethod
    def of(cls, geometry: Geometry, rows: Rows, types: int) -> Self:
        if geometry.softmax_scope == WholeGrid.name:
            return cls(Rows(rows.batch, 1, np.zeros((len(rows.sources), 1), np.int64)), types)
        return cls() if geometry.softmax_scope == SoftmaxScope.name else cls(rows, types)

    def equal_couplings(self, links_shape: tuple[int, ...]) -> Array:
        """Returns the softmax of zeros, with one parent that stands for all."""
        tiles, children, parents, _ = links_shape
        out = empty(tiles, children, 1, LANES)
        out.fill(parents)
        return np.divide(1, np.maximum(self._across_rows(out), 1), out=out)

    def softmax(self, links: Array, priors: Array, *, leaky: bool = False) -> None:
        """Turns `links + priors`, of which the latter has no axis of children, into couplings."""
        own, totals = (empty(*links.shape[:2], 1, LANES) for _ in range(2))
        run_over(len(links), links.size * _LINK_WORK, _exponentiate, links, priors, own, totals)
        largest = self._across_rows(own, largest=True)
        largest = np.maximum(largest, 0) if leaky else largest
        # Padding belongs to no input, so its largest value and its total come back as zero.
        factors = np.exp(np.minimum(own - largest, 0))
        totals = self._across_rows(totals * factors) + (np.exp(-largest) if leaky else 0)
        factors /= np.maximum(totals, 1)
        run_over(len(links), links.size * _LINK_WORK, _scale, links, factors)

    def softmax_gradient(self, couplings: Array, links: Array, gains: Array) -> Array:
        """Turns the gradient of `couplings * gains` into the logits', and returns the gains'."""
        d_gains = sum_over_parents(couplings, links)
        means = self._across_rows(d_gains * gains)
        run_over(len(links), links.size * _LINK_WORK, _recentre, couplings, links, gains, means)
        return d_gains

    def _across_rows(self, values: Array, *, largest: bool = False) -> Array:
        """Gives each child the sum or the maximum of its values in all rows."""
        if self.rows is None:
            return values
        shape = (self.rows.batch, self.rows.input_positions, self.types, 1)
        return self.rows.gather(self.rows.scatter(values, shape, largest=largest))


def sum_over_parents(couplings: Array, links: Array) -> Array:
    """Returns the sum of their products. One parent in `couplings` stands for all."""
    out = empty(*links.shape[:2], 1, LANES)
    run_over(len(links), links.size * _LINK_WORK, _sum_over_parents, couplings, links, out)
    return out


@inlined
def exponentiate(logits: View, least: float) -> tuple[Vector, Vector]:
    """Replaces one child's logits by `exp(logits - largest)`. Returns `largest`, and their sum."""
    largest, total = zeros(1) + least, zeros(1)
    for j in range(len(logits)):
        largest = maximum(largest, logits[j])
    for j in range(len(logits)):
        logits[j] = exp(logits[j] - largest)
        total += logits[j]
    return largest, total


@kernel
def _exponentiate(tiles: Range, links: Array, priors: Array, largest: Array, totals: Array) -> None:
    logits, prior, shifts, sums = vectors(links), vectors(priors), vectors(largest), vectors(totals)
    for t in range(*tiles):
        for i in range(logits.shape[1]):
            for j in range(logits.shape[2]):
                logits[t, i, j] += prior[t, j]
            shifts[t, i, 0], sums[t, i, 0] = exponentiate(logits[t, i], -np.inf)


@kernel
def _scale(tiles: Range, links: Array, factors: Array) -> None:
    c, factor = vectors(links), vectors(factors)
    for t in range(*tiles):
        for i in range(c.shape[1]):
            for j in range(c.shape[2]):
                c[t, i, j] *= factor[t, i, 0]


@kernel
def _sum_over_parents(tiles: Range, couplings: Array, links: Array, out: Array) -> None:
    c, d, sums = vectors(couplings), vectors(links), vectors(out)
    for t in range(*tiles):
        for i in range(d.shape[1]):
            total = zeros(1)
            for j in range(d.shape[2]):
                total += c[t, i, min(j, c.shape[2] - 1)] * d[t, i, j]
            sums[t, i, 0] = total


@kernel
def _recentre(tiles: Range, couplings: Array, links: Array, gains: Array, means: Array) -> None:
    c, d, gain, mean = vectors(couplings), vectors(links), vectors(gains), vectors(means)
    for t in range(*tiles):
        for i in range(d.shape[1]):
            for j in range(d.shape[2]):
                d[t, i, j] = c[t, i, j] * (d[t, i, j] * gain[t, i, 0] - mean[t, i, 0])
