"""Votes in which every child reaches every parent, in a dense layer or in one window.

Routing is limited by memory traffic rather than arithmetic, so each form here stores as
little as its shapes allow, and works on pieces that fit in cache.
"""

from keras import ops

from keras_capsules._common.forms import current_form
from keras_capsules._common.types import Tensor
from keras_capsules.ops._grouped import times_own_kernel
from keras_capsules.ops._vectors import times_own_matrix
from keras_capsules.routing._votes.base import Operands, Votes, lazy_property
from keras_capsules.routing._votes.blocks import Blocks

_ASSUMED_BATCH = 64
# TensorFlow Lite 2.17, which iOS apps have, can get a float product with narrower votes wrong.
_MIN_PRODUCT_WIDTH = 8


def dense_votes(operands: Operands, positions: int = 1) -> Votes:
    """Returns the fastest layout of the votes for these shapes.

    `positions` is about how many rows of the batch make one sample. It affects speed only.
    """
    kernel = operands.kernel
    if len(kernel.shape) == 3:
        return SharedKernelVotes(operands)
    if current_form().file == "int8" and positions > 1:
        return ConvolvedVotes(operands)
    if current_form().is_exported:
        return StoredVotes(operands)
    _, parents, child_dim, dim = kernel.shape
    # An unknown batch size is None on TensorFlow, and a symbol while Keras infers shapes on JAX.
    rows = operands.children.shape[0]
    batch = rows if isinstance(rows, int) and rows else _ASSUMED_BATCH * positions
    # The factored layout's temporaries have a child's size, and stored votes have a parent's.
    if child_dim <= dim:
        return FactoredVotes(operands, batch)
    # The blocked layout has the parents innermost, and rows of two are too short to be fast.
    if parents <= 2:
        return StoredVotes(operands)
    return BlockedVotes(operands, batch)


class FactoredVotes(Votes):
    """Weights the children and then transforms them, a block of parents at a time.

    The batch is the innermost axis, so that every broadcast and reduction runs over
    long contiguous rows.
    """

    _link_order = (2, 1, 0)

    def __init__(self, operands: Operands, batch: int) -> None:
        super().__init__(operands)
        num_children, _, child_dim, _ = self.kernel.shape
        self._rows = child_dim * num_children
        self._blocks = Blocks.for_cache(self.num_parents, self._rows * batch)

    @lazy_property
    def _columns(self) -> Tensor:
        return ops.transpose(self.children, (2, 1, 0))

    @lazy_property
    def _flat_kernel(self) -> Tensor:
        return ops.reshape(ops.transpose(self.kernel, (1, 3, 2, 0)), (-1, self.dim, self._rows))

    @lazy_property
    def _kernels(self) -> list[Tensor]:
        return self._blocks.split(self._flat_kernel)

    @lazy_property
    def _transposed(self) -> list[Tensor]:
        """Made once for all passes, so that the gradient is transposed only once too."""
        return [ops.swapaxes(each, -1, -2) for each in self._kernels]

    def sum(self) -> Tensor:
        batch = ops.shape(self._columns)[-1]
        rows = ops.reshape(self._columns, (self._rows, batch))
        poses = ops.matmul(ops.reshape(self._flat_kernel, (-1, self._rows)), rows)
        return ops.transpose(ops.reshape(poses, (self.num_parents, self.dim, batch)), (2, 0, 1))

    def agreement(self, poses: Tensor) -> Tensor:
        blocks = self._blocks.split(ops.transpose(poses, (1, 2, 0)))
        agreements = []
        for kernel, block in zip(self._transposed, blocks, strict=True):
            shape = (*kernel.shape[:-2], *ops.shape(self._columns))
            ideal_children = ops.reshape(ops.matmul(kernel, block), shape)
            agreements.append(ops.sum(ideal_children * self._columns, axis=-3))
        return self._blocks.join(agreements)

    def _weighted_sum(self, couplings: Tensor) -> Tensor:
        blocks = self._blocks.split(ops.expand_dims(couplings, 1))
        poses = []
        for kernel, block in zip(self._kernels, blocks, strict=True):
            shape = (*kernel.shape[:-2], self._rows, ops.shape(self._columns)[-1])
            poses.append(ops.matmul(kernel, ops.reshape(block * self._columns, shape)))
        return ops.transpose(self._blocks.join(poses), (2, 0, 1))


class BlockedVotes(Votes):
    """Computes the votes once, and keeps them as `(children, batch, dim, parents)` blocks."""

    _link_order = (1, 0, 2)

    def __init__(self, operands: Operands, batch: int) -> None:
        super().__init__(operands)
        # A block of votes shares the cache with a product of the same size.
        values_per_child = 2 * batch * self.dim * self.num_parents
        self._blocks = Blocks.for_cache(self.kernel.shape[0], values_per_child)

    @lazy_property
    def _votes(self) -> list[Tensor]:
        _, parents, child_dim, dim = self.kernel.shape
        kernel = ops.transpose(self.kernel, (0, 2, 3, 1))
        kernel = ops.reshape(kernel, (-1, child_dim, dim * parents))
        by_child = ops.swapaxes(self.children, 0, 1)
        shape = (ops.shape(self.children)[0], dim, parents)
        return [
            ops.reshape(ops.matmul(block, matrices), (*matrices.shape[:-2], *shape))
            for block, matrices in zip(*map(self._blocks.split, (by_child, kernel)), strict=True)
        ]

    def sum(self) -> Tensor:
        return ops.swapaxes(self._blocks.sum(self._votes), 1, 2)

    def agreement(self, poses: Tensor) -> Tensor:
        poses = ops.swapaxes(poses, 1, 2)
        return self._blocks.join([ops.sum(block * poses, axis=-2) for block in self._votes])

    def _weighted_sum(self, couplings: Tensor) -> Tensor:
        pairs = zip(self._blocks.split(ops.expand_dims(couplings, 2)), self._votes, strict=True)
        return ops.swapaxes(self._blocks.sum([shares * block for shares, block in pairs]), 1, 2)


class SharedKernelVotes(Votes):
    """Sums the children first, so that each parent transforms only one vector."""

    def sum(self) -> Tensor:
        return ops.einsum("bd,jde->bje", ops.sum(self.children, 1), self.kernel)

    def agreement(self, poses: Tensor) -> Tensor:
        ideal_children = times_own_matrix(poses, ops.swapaxes(self.kernel, 1, 2))
        return ops.einsum("bjd,bid->bji", ideal_children, self.children)

    def _weighted_sum(self, couplings: Tensor) -> Tensor:
        return times_own_matrix(ops.matmul(couplings, self.children), self.kernel)


class StoredVotes(Votes):
    """Computes all votes once, which gives an exported file few ops and one copy of the kernel."""

    @lazy_property
    def _votes(self) -> Tensor:
        return ops.transpose(self.materialize(), (0, 2, 1, 3))

    def sum(self) -> Tensor:
        return ops.sum(self._votes, 2)

    def agreement(self, poses: Tensor) -> Tensor:
        return ops.squeeze(ops.matmul(self._votes, ops.expand_dims(poses, 3)), 3)

    def _weighted_sum(self, couplings: Tensor) -> Tensor:
        if current_form().file == "float" and self.dim < _MIN_PRODUCT_WIDTH:
            return ops.sum(ops.expand_dims(couplings, 3) * self._votes, 2)
        return ops.squeeze(ops.matmul(ops.expand_dims(couplings, 2), self._votes), 2)


class ConvolvedVotes(StoredVotes):
    """For an int8 file, where each matrix serves many positions."""

    def materialize(self) -> Tensor:
        children, parents, child_dim, dim = self.kernel.shape
        kernel = ops.reshape(ops.swapaxes(self.kernel, 1, 2), (children, child_dim, -1))
        return ops.reshape(times_own_kernel(self.children, kernel), (-1, children, parents, dim))
