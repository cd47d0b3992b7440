"""Keras masks, which mark the steps of a sequence that are not padding.

Keras records a layer's mask arithmetic in the model's graph. Each piece of it is one
`Operation`, so that it takes one row in a summary and works on unknown lengths.
"""

import keras
from keras import ops

from keras_capsules._common.saving import saveable
from keras_capsules._common.types import Tensor, could_match
from keras_capsules.layers._common.capsules import count_capsules, flatten_grid


def given_or_attached(mask: Tensor | None, inputs: Tensor) -> Tensor | None:
    """Returns `mask`, or else the Keras mask on `inputs`, as Keras does for `call` alone."""
    if mask is not None:
        return mask
    # Keras has no public way to read a tensor's mask, but it does pass the mask to any layer.
    return _MaskOf(name="mask_of", autocast=False)(inputs)


class _MaskOf(keras.layers.Layer):
    def call(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor | None:
        return mask

    def compute_mask(self, inputs: Tensor, mask: Tensor | None = None) -> None:
        return None


def zero_masked(values: Tensor, mask: Tensor | None) -> Tensor:
    """Zeroes `values` where a mask over their first axes is False."""
    if mask is None:
        return values
    values = ops.convert_to_tensor(values)
    return ops.where(aligned_with(values, mask), values, ops.zeros((), values.dtype))


@saveable
class FlatMask(keras.Operation):
    """Gives one mask value for each capsule of a flattened grid."""

    def call(self, mask: Tensor, poses: Tensor) -> Tensor:
        each_capsule = (*ops.shape(poses)[:-1], 1)
        return flatten_grid(ops.broadcast_to(aligned_with(poses, mask), each_capsule))[..., 0]

    def compute_output_spec(self, mask: Tensor, poses: Tensor) -> keras.KerasTensor:
        return keras.KerasTensor((poses.shape[0], count_capsules(poses.shape)), "bool")


def aligned_with(values: Tensor, mask: Tensor) -> Tensor:
    """Appends axes to `mask` until it broadcasts against `values`."""
    mask = ops.cast(mask, "bool")
    if not could_match(tuple(mask.shape), tuple(values.shape)[: len(mask.shape)]):
        raise ValueError(
            "`mask` must match the first axes of the input, as (batch, steps) does. Received: "
            f"a mask of shape {tuple(mask.shape)} and an input of shape {tuple(values.shape)}."
        )
    for _ in values.shape[len(mask.shape) :]:
        mask = ops.expand_dims(mask, -1)
    return mask
