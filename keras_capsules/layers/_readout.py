"""Layers that read one aspect of any kind of capsules."""

from typing import Any

import keras
from keras import ops

from keras_capsules._saving import saveable
from keras_capsules._types import Capsules, CapsulesShape, Shape, Tensor
from keras_capsules.layers._capsules import activation_of, pose_of, pose_shape
from keras_capsules.layers._input_checks import TakesCapsules
from keras_capsules.ops._precision import wide_dtype


@saveable
class CapsuleActivation(TakesCapsules):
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

    def call(self, inputs: Capsules) -> Tensor:
        return ops.cast(activation_of(inputs), wide_dtype(self.compute_dtype))

    def compute_mask(self, inputs: Capsules, mask: Capsules = None) -> Tensor:
        mask = pose_of(mask)
        # The capsules become the features, which a mask does not cover.
        covers_capsules = mask is not None and len(mask.shape) == len(pose_of(inputs).shape) - 1
        return ops.any(mask, axis=-1) if covers_capsules and len(mask.shape) > 2 else mask

    def compute_output_shape(self, input_shape: CapsulesShape) -> Shape:
        return pose_shape(input_shape)[:-1]

    def compute_output_spec(self, inputs: Capsules) -> keras.KerasTensor:
        shape = super().compute_output_spec(inputs).shape
        return keras.KerasTensor(shape, wide_dtype(self.compute_dtype))


@saveable
class CapsulePose(TakesCapsules):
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

    def call(self, inputs: Capsules) -> Tensor:
        return pose_of(inputs)

    def compute_output_shape(self, input_shape: CapsulesShape) -> Shape:
        return pose_shape(input_shape)
