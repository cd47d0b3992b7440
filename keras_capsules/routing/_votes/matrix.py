"""Votes that are products of 4x4 matrices."""

from keras import ops

from keras_capsules._common.forms import current_form
from keras_capsules._common.types import Tensor
from keras_capsules.ops._grouped import times_own_kernel
from keras_capsules.ops._precision import dtype_of
from keras_capsules.routing._votes.base import Operands, Votes, lazy_property
from keras_capsules.routing._votes.layout import PARENTS_FIRST

MATRIX_SIDE = 4
POSE_DIM = MATRIX_SIDE * MATRIX_SIDE


class MatrixVotes(Votes):
    """Each child's pose times its own matrix for each parent, stored parent by parent.

    Args:
        operands: The children are `(batch, children, 16)`, and the kernel `(types, parents, 4, 4)`.
        offsets: `(children, 16)`, added to the votes.
    """

    _link_order = PARENTS_FIRST

    def __init__(self, operands: Operands, offsets: Tensor | None = None) -> None:
        super().__init__(operands)
        self.dim = POSE_DIM
        self._offsets = offsets

    @property
    def num_children(self) -> Tensor:
        return ops.cast(ops.shape(self.children)[1], dtype_of(self.children))

    def sum(self) -> Tensor:
        return ops.swapaxes(ops.sum(self._by_parent, 2), 0, 1)

    def agreement(self, poses: Tensor) -> Tensor:
        return ops.sum(self._by_parent * ops.expand_dims(ops.swapaxes(poses, 0, 1), 2), 3)

    def materialize(self) -> Tensor:
        return ops.transpose(self._by_parent, (1, 2, 0, 3))

    @lazy_property
    def _by_parent(self) -> Tensor:
        """Computes every vote, pose @ matrix, as `(parents, batch, children, 16)`."""
        if current_form().file == "int8":
            return ops.swapaxes(self._children_last(), 2, 3)
        # One wide product for each type is many times faster than a 4x4 one for each vote.
        types, parents = self.kernel.shape[:2]
        batch, children, _ = ops.shape(self.children)
        rows = batch * (children // types)
        poses = ops.reshape(self.children, (rows, types, 4, 4))
        # For each type, all its poses are transposed and laid side by side.
        columns = ops.reshape(ops.transpose(poses, (1, 3, 2, 0)), (types, 4, 4 * rows))
        kernel = ops.reshape(ops.swapaxes(self.kernel, 2, 3), (types, parents * 4, 4))
        products = ops.reshape(ops.matmul(kernel, columns), (types, parents, 4, 4, rows))
        # The products are the votes transposed, so their two matrix axes swap back.
        votes = ops.transpose(products, (1, 4, 0, 3, 2))
        votes = ops.reshape(votes, (parents, batch, children, POSE_DIM))
        return votes if self._offsets is None else votes + self._offsets

    def _children_last(self) -> Tensor:
        """Returns `(parents, batch, 16, children)`, the order in which an int8 file fits them."""
        types, parents = self.kernel.shape[:2]
        children = self.children.shape[1]
        rows = ops.swapaxes(ops.reshape(self.children, (-1, children, 4, 4)), 1, 2)
        kernel = ops.reshape(ops.swapaxes(self.kernel, 1, 2), (types, 4, parents * 4))
        products = times_own_kernel(ops.reshape(rows, (-1, types, 4)), kernel)
        votes = ops.transpose(ops.reshape(products, (-1, children, parents, 4)), (2, 0, 3, 1))
        votes = ops.reshape(votes, (parents, -1, POSE_DIM, children))
        return votes if self._offsets is None else votes + ops.transpose(self._offsets)

    def _weighted_sum(self, couplings: Tensor) -> Tensor:
        return ops.swapaxes(ops.sum(ops.expand_dims(couplings, 3) * self._by_parent, 2), 0, 1)
