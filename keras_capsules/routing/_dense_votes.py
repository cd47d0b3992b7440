"""Votes of a layer in which every child reaches every parent.

Routing is limited by memory traffic rather than arithmetic, so two of the three forms
here repeat the matrix products instead of storing the votes. In the subscripts, b is
the batch, i a child, j a parent, d a child's component and e a parent's.
"""

import math

from keras import ops

from keras_capsules._forms import current_form
from keras_capsules._types import Tensor
from keras_capsules.ops._reductions import total
from keras_capsules.routing._votes import Votes

# Parents are taken in blocks whose temporaries hold about this many values (2 MB).
_BLOCK_VALUES = 2**19
# Each block adds ops to the graph, which has to stay quick to trace.
_MAX_BLOCKS = 32
_ASSUMED_BATCH = 64


def dense_votes(children: Tensor, kernel: Tensor, bias: Tensor | None) -> Votes:
    """Returns the fastest form of the votes for these shapes.

    Args:
        children: `(batch, children, child_dim)`.
        kernel: `(children, parents, child_dim, dim)`, or without the first axis if
            all children share it.
        bias: `(parents, dim)`.
    """
    child_dim, dim = kernel.shape[-2:]
    if len(kernel.shape) == 3:
        return SharedKernelVotes(children, kernel, bias)
    # The temporaries of the factored form are as wide as a child, and votes as a parent.
    if current_form().small_graph or child_dim > dim:
        return StoredVotes(children, kernel, bias)
    return FactoredVotes(children, kernel, bias)


class FactoredVotes(Votes):
    """Weights the children and then transforms them, a block of parents at a time.

    The batch is the innermost axis, so that every broadcast and reduction runs over
    long contiguous rows.
    """

    _link_order = (2, 1, 0)

    def __init__(self, children: Tensor, kernel: Tensor, bias: Tensor | None) -> None:
        super().__init__(children, kernel, bias)
        num_children, _, child_dim, _ = kernel.shape
        self._rows = child_dim * num_children
        self._columns = ops.transpose(children, (2, 1, 0))

        batch = children.shape[0] or _ASSUMED_BATCH
        self._block_size = max(
            _BLOCK_VALUES // (self._rows * batch), math.ceil(self.num_parents / _MAX_BLOCKS)
        )
        by_parent = ops.transpose(kernel, (1, 2, 0, 3))
        self._kernels = self._split(ops.reshape(by_parent, (-1, self._rows, self.dim)))

    def agreement(self, poses: Tensor) -> Tensor:
        blocks = self._split(ops.transpose(poses, (1, 2, 0)))
        agreements = []
        for kernel, block in zip(self._kernels, blocks, strict=True):
            shape = (*kernel.shape[:-2], *ops.shape(self._columns))
            ideal_children = ops.reshape(ops.matmul(kernel, block), shape)
            agreements.append(ops.sum(ideal_children * self._columns, axis=-3))
        return self._join(agreements)

    def _sum(self) -> Tensor:
        return self._transform([self._columns] * len(self._kernels))

    def _weighted_sum(self, couplings: Tensor) -> Tensor:
        blocks = self._split(ops.expand_dims(couplings, 1))
        return self._transform([block * self._columns for block in blocks])

    def _transform(self, blocks: list[Tensor]) -> Tensor:
        """Returns poses, given each block's own copy of the children."""
        poses = []
        for kernel, block in zip(self._kernels, blocks, strict=True):
            *parents, _, _, batch = ops.shape(block)
            rows = ops.reshape(block, (*parents, self._rows, batch))
            poses.append(ops.matmul(ops.swapaxes(kernel, -1, -2), rows))
        return ops.transpose(self._join(poses), (2, 0, 1))

    def _split(self, by_parent: Tensor) -> list[Tensor]:
        # A lone parent drops its axis: a plain matmul beats a batch of one by a third.
        if self._block_size == 1:
            return list(ops.unstack(by_parent))
        starts = list(range(self._block_size, self.num_parents, self._block_size))
        return list(ops.split(by_parent, starts)) if starts else [by_parent]

    def _join(self, blocks: list[Tensor]) -> Tensor:
        return ops.stack(blocks) if self._block_size == 1 else ops.concatenate(blocks)


class SharedKernelVotes(Votes):
    """Sums the children first, so that each parent transforms only one vector."""

    def agreement(self, poses: Tensor) -> Tensor:
        ideal_children = ops.einsum("bje,jde->bjd", poses, self._kernel)
        return ops.einsum("bjd,bid->bji", ideal_children, self._children)

    def _sum(self) -> Tensor:
        return ops.einsum("bd,jde->bje", total(self._children, 1), self._kernel)

    def _weighted_sum(self, couplings: Tensor) -> Tensor:
        pooled = ops.matmul(couplings, self._children)
        return ops.einsum("bjd,jde->bje", pooled, self._kernel)


class StoredVotes(Votes):
    """Computes the votes once. A file then holds few ops, and the kernel only once."""

    def __init__(self, children: Tensor, kernel: Tensor, bias: Tensor | None) -> None:
        super().__init__(children, kernel, bias)
        self._by_parent = ops.transpose(self.materialize(), (0, 2, 1, 3))

    def agreement(self, poses: Tensor) -> Tensor:
        return ops.squeeze(ops.matmul(self._by_parent, ops.expand_dims(poses, 3)), 3)

    def _sum(self) -> Tensor:
        return total(self._by_parent, 2)

    def _weighted_sum(self, couplings: Tensor) -> Tensor:
        return ops.squeeze(ops.matmul(ops.expand_dims(couplings, 2), self._by_parent), 2)
