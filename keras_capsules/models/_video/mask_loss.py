"""The loss on segmentation masks."""

from collections.abc import Sequence

from keras import ops

from keras_capsules._common.types import Tensor
from keras_capsules.ops._precision import upcast


def mask_crossentropy(masks: Tensor, levels: Sequence[Tensor], weights: Tensor) -> Tensor:
    """Returns each clip's mean cross-entropy over its labelled frames, summed over the levels.

    Args:
        masks: `(batch, frames, height, width)`.
        levels: Logits of that shape, or a whole number of times smaller in space. Their
            target is the share of each cell that the mask covers.
        weights: `(batch, frames)`. The masks of frames with 0 may hold anything.
    """
    _, frames, height, width = levels[-1].shape
    masks = ops.where((weights > 0)[:, :, None, None], ops.cast(masks, weights.dtype), 0.0)
    masks = ops.reshape(masks, (-1, height, width, 1))
    costs = 0.0
    for logits in levels:
        cell = height // logits.shape[2]
        shares = masks
        if cell > 1:
            shares = ops.average_pool(masks, cell, cell, data_format="channels_last")
        shares = ops.reshape(shares, (-1, frames, *logits.shape[2:]))
        costs += ops.mean(ops.binary_crossentropy(shares, upcast(logits), from_logits=True), (2, 3))
    labelled = ops.sum(ops.cast(weights > 0, weights.dtype), 1)
    return ops.sum(weights * costs, 1) / ops.maximum(labelled, 1.0)
