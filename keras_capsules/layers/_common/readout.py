"""Layers that read one aspect of any kind of capsules."""

from typing import Any

import keras
from keras import ops

from keras_capsules._common.export_hooks import OutputInfo
from keras_capsules._common.saving import saveable
from keras_capsules._common.types import Capsules, CapsulesShape, Shape, Tensor
from keras_capsules.layers._common.capsules import (
    activation_of,
    check_capsules,
    pose_of,
    pose_shape,
)
from keras_capsules.ops._precision import at_least_float32


@saveable
class CapsuleActivation(keras.layers.Layer):
    """Gives how strongly each capsule is present: the last layer of a classifier.

    That is a vector's length, or the `"activation"` of a dict. The scores are
    independent and need no softmax. They stay in float32 under mixed precision.

    Input shape:
        `(batch, *grid, capsules, dim)`, or a dict of pose and activation.

    Output shape:
        `(batch, *grid, capsules)`.

    Example:
        >>> kc.layers.CapsuleActivation()(keras.Input((10, 16))).shape
        (None, 10)
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{"autocast": False, **kwargs})

    def build(self, input_shape: CapsulesShape) -> None:
        check_capsules(input_shape, type(self).__name__)

    def call(self, inputs: Capsules) -> Tensor:
        return ops.cast(activation_of(inputs), at_least_float32(self.compute_dtype))

    def compute_mask(self, inputs: Capsules, mask: Capsules = None) -> Tensor:
        mask = pose_of(mask)
        # The capsule axis becomes the output's last, which a Keras mask must leave out.
        covers_capsules = mask is not None and len(mask.shape) == len(pose_of(inputs).shape) - 1
        return ops.any(mask, axis=-1) if covers_capsules and len(mask.shape) > 2 else mask

    def compute_output_shape(self, input_shape: CapsulesShape) -> Shape:
        return pose_shape(input_shape)[:-1]

    def compute_output_spec(self, inputs: Capsules) -> keras.KerasTensor:
        shape = super().compute_output_spec(inputs).shape
        return keras.KerasTensor(shape, at_least_float32(self.compute_dtype))

    def _output_info(self) -> OutputInfo:
        return OutputInfo("class_scores")


@saveable
class CapsulePose(keras.layers.Layer):
    """Gives each capsule's pose: a vector itself, or the `"pose"` of a dict.

    Input shape:
        `(batch, *grid, capsules, dim)`, or a dict of pose and activation.

    Output shape:
        `(batch, *grid, capsules, dim)`.

    Example:
        >>> capsules = {"pose": keras.Input((10, 16)), "activation": keras.Input((10,))}
        >>> kc.layers.CapsulePose()(capsules).shape
        (None, 10, 16)
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.supports_masking = True

    def build(self, input_shape: CapsulesShape) -> None:
        check_capsules(input_shape, type(self).__name__)

    def call(self, inputs: Capsules) -> Tensor:
        return pose_of(inputs)

    def compute_output_shape(self, input_shape: CapsulesShape) -> Shape:
        return pose_shape(input_shape)
