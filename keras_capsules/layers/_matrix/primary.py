"""The layer that turns a feature map into matrix capsules."""

import math
from collections.abc import Sequence
from dataclasses import astuple
from typing import Any, ClassVar

import keras
from keras import ops

from keras_capsules._common.arguments import positive_int
from keras_capsules._common.saving import saveable
from keras_capsules._common.types import Capsules, CapsulesShape, Shape, Tensor
from keras_capsules.layers._base import KernelLayer
from keras_capsules.layers._common.dict_output import (
    capsule_dict,
    dict_shape,
    gives_capsule_dict,
)
from keras_capsules.layers._common.primary import check_feature_map, convolve_features
from keras_capsules.layers._common.window import Window
from keras_capsules.ops._precision import upcast
from keras_capsules.routing._votes.matrix import POSE_DIM


@gives_capsule_dict()
class BasePrimaryMatrixCapsule(KernelLayer):
    """A convolution whose channels are poses and activations, for any grid rank."""

    _rank: ClassVar[int]

    def __init__(
        self,
        num_capsules: int,
        kernel_size: int | Sequence[int] = 1,
        *,
        strides: int | Sequence[int] = 1,
        padding: str = "valid",
        dilation_rate: int | Sequence[int] = 1,
        use_bias: bool = True,
        kernel_initializer: Any = None,
        bias_initializer: Any = None,
        kernel_regularizer: Any = None,
        bias_regularizer: Any = None,
        kernel_constraint: Any = None,
        bias_constraint: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(kernel_initializer, kernel_regularizer, kernel_constraint, **kwargs)
        self._set_bias_options(use_bias, bias_initializer, bias_regularizer, bias_constraint)
        self.num_capsules = positive_int("num_capsules", num_capsules)
        self._window = Window.checked(self._rank, kernel_size, strides, padding, dilation_rate)
        self.kernel_size, self.strides, self.padding, self.dilation_rate = astuple(self._window)

    def build(self, input_shape: Shape) -> None:
        check_feature_map(self, self._window, input_shape)
        patch_shape = (*self.kernel_size, input_shape[-1] or 0)
        filters = self.num_capsules * (POSE_DIM + 1)
        initializer = primary_matrix_kernel(math.prod(patch_shape))
        self.kernel = self._add_kernel((*patch_shape, filters), initializer)
        self.bias = self._add_bias((filters,))

    def call(self, inputs: Tensor) -> Capsules:
        features = convolve_features(self, self._window, inputs)
        poses, logits = ops.split(features, [self.num_capsules * POSE_DIM], axis=1)
        shape = (ops.shape(inputs)[0], *self._window.output_grid_of(inputs), self.num_capsules)
        activations = ops.reshape(ops.sigmoid(upcast(logits)), shape)
        return capsule_dict(ops.reshape(poses, (*shape, POSE_DIM)), activations, self.compute_dtype)

    def compute_output_shape(self, input_shape: Shape) -> CapsulesShape:
        check_feature_map(self, self._window, input_shape)
        grid = self._window.output_grid(input_shape[1:-1])
        return dict_shape((input_shape[0], *grid, self.num_capsules, POSE_DIM))


@saveable
class PrimaryMatrixCapsule2D(BasePrimaryMatrixCapsule):
    """Turns an image's feature map into a grid of matrix capsules.

    Of a convolution's `17 * num_capsules` channels, the first are the poses, in runs of
    16, and the last `num_capsules` pass through a sigmoid to become the activations.
    The remaining arguments mean what they do in `keras.layers.Conv2D`.

    Args:
        num_capsules: The number of capsules at each position.
        kernel_size: The height and width of the window.
        kernel_initializer: None selects a normal distribution scaled to the window.
        bias_initializer: None selects zeros.

    Input shape:
        `(batch, height, width, channels)`.

    Output shape:
        A dict of `"pose"`, `(batch, new_height, new_width, num_capsules, 16)`, which
        holds 4x4 matrices row by row, and `"activation"`, without the last axis.

    Example:
        >>> capsules = kc.layers.PrimaryMatrixCapsule2D(32)(keras.Input((14, 14, 32)))
        >>> capsules["pose"].shape, capsules["activation"].shape
        ((None, 14, 14, 32, 16), (None, 14, 14, 32))

    Reference:
        Hinton, Sabour and Frosst, "Matrix capsules with EM routing", 2018.
    """

    _rank = 2


@saveable
class PrimaryMatrixCapsule3D(BasePrimaryMatrixCapsule):
    """Turns the feature map of a volume or a video into a grid of matrix capsules.

    It works as `PrimaryMatrixCapsule2D` does.

    Input shape:
        `(batch, depth, height, width, channels)`.

    Output shape:
        A dict of `"pose"`, `(batch, new_depth, new_height, new_width, num_capsules, 16)`,
        and `"activation"`, without the last axis.

    Example:
        >>> layer = kc.layers.PrimaryMatrixCapsule3D(8, (3, 9, 9))
        >>> layer(keras.Input((8, 28, 28, 16)))["activation"].shape
        (None, 6, 20, 20, 8)
    """

    _rank = 3


def primary_matrix_kernel(fan_in: int) -> keras.Initializer:
    return keras.initializers.RandomNormal(stddev=0.3 / math.sqrt(fan_in))
