"""The layer that removes a grid."""

from collections.abc import Mapping
from typing import Any

import keras
from keras import ops

from keras_capsules._common.saving import saveable
from keras_capsules._common.types import Capsules, CapsulesShape
from keras_capsules.layers._common.capsules import (
    check_capsules,
    count_capsules,
    flatten_grid,
    pose_of,
    pose_shape,
)
from keras_capsules.layers._common.dict_output import dict_output, spec_with_input_dtypes
from keras_capsules.layers._common.padding_masks import FlatMask


@saveable
class FlattenCapsules(keras.layers.Layer):
    """Turns a grid of capsules into a list, by row, then column, then capsule.

    `CapsuleLayer` does this itself. Use it to concatenate grids of different sizes.
    A Keras mask is flattened with the grid.

    Input shape:
        `(batch, *grid, capsules, dim)`, or a dict of pose and activation.

    Output shape:
        `(batch, all_capsules, dim)`, or a dict of the same kind.

    Example:
        >>> kc.layers.FlattenCapsules()(keras.Input((6, 6, 32, 8))).shape
        (None, 1152, 8)
    """

    output = dict_output("pose", "activation")

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{"autocast": False, **kwargs})

    def build(self, input_shape: CapsulesShape) -> None:
        check_capsules(input_shape, type(self).__name__)

    def call(self, inputs: Capsules) -> Capsules:
        if not isinstance(inputs, Mapping):
            return flatten_grid(ops.cast(inputs, self.compute_dtype))
        poses = flatten_grid(inputs["pose"])
        activations = ops.reshape(inputs["activation"], ops.shape(poses)[:2])
        return {"pose": poses, "activation": activations}

    def compute_mask(self, inputs: Capsules, mask: Capsules = None) -> Capsules:
        if pose_of(mask) is None:
            return None
        flat = FlatMask()(pose_of(mask), pose_of(inputs))
        return dict.fromkeys(inputs, flat) if isinstance(inputs, Mapping) else flat

    def compute_output_shape(self, input_shape: CapsulesShape) -> CapsulesShape:
        shape = pose_shape(input_shape)
        flat = (shape[0], count_capsules(shape), shape[-1])
        if isinstance(input_shape, Mapping):
            return {"pose": flat, "activation": flat[:-1]}
        return flat

    def compute_output_spec(self, inputs: Capsules) -> Capsules:
        return spec_with_input_dtypes(super().compute_output_spec(inputs), inputs)
