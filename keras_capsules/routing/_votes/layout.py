"""The axis orders of links, which hold one value for each sample, child and parent."""

from keras import ops

from keras_capsules._common.types import Tensor

# Each order permutes (batch, children, parents), as the argument of `ops.transpose` does.
BATCH_FIRST = (0, 1, 2)
PARENTS_FIRST = (2, 0, 1)


def reordered(links: Tensor, order: tuple[int, ...], new_order: tuple[int, ...]) -> Tensor:
    if order == new_order:
        return links
    return ops.transpose(links, [order.index(axis) for axis in new_order])
