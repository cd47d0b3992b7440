"""The layer that turns a feature map into vector capsules."""

import math
from collections.abc import Sequence
from dataclasses import astuple
from typing import Any, ClassVar

from keras import ops

from keras_capsules._common.arguments import positive_int
from keras_capsules._common.saving import saveable
from keras_capsules._common.types import Shape, Tensor
from keras_capsules.layers._base import KernelLayer
from keras_capsules.layers._common.padding_masks import zero_masked
from keras_capsules.layers._common.primary import check_feature_map, convolve_features
from keras_capsules.layers._common.window import Window
from keras_capsules.layers._vector.initializers import primary_bias, primary_kernel
from keras_capsules.layers._vector.sequence import align_sequences, output_mask
from keras_capsules.ops import squash


class BasePrimaryCapsule(KernelLayer):
    """A convolution whose channels are grouped and squashed, for any grid rank."""

    _rank: ClassVar[int]

    def __init__(
        self,
        num_capsules: int,
        capsule_dim: int,
        kernel_size: int | Sequence[int],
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
        self.capsule_dim = positive_int("capsule_dim", capsule_dim)
        self._window = Window.checked(self._rank, kernel_size, strides, padding, dilation_rate)
        self.kernel_size, self.strides, self.padding, self.dilation_rate = astuple(self._window)

    def build(self, input_shape: Shape) -> None:
        check_feature_map(self, self._window, input_shape)
        patch_shape = (*self.kernel_size, input_shape[-1] or 0)
        filters = self.num_capsules * self.capsule_dim
        initializer = primary_kernel(math.prod(patch_shape), self.capsule_dim)
        self.kernel = self._add_kernel((*patch_shape, filters), initializer)
        self.bias = self._add_bias((filters,), primary_bias(self.capsule_dim))

    def call(self, inputs: Tensor) -> Tensor:
        features = convolve_features(self, self._window, inputs)
        # Squashing before the grid is restored keeps exported tensors within rank 4.
        vectors = squash(ops.reshape(features, (-1, self.capsule_dim)))
        grid = self._window.output_grid_of(inputs)
        return ops.reshape(
            vectors, (ops.shape(inputs)[0], *grid, self.num_capsules, self.capsule_dim)
        )

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        check_feature_map(self, self._window, input_shape)
        grid = self._window.output_grid(input_shape[1:-1])
        return (input_shape[0], *grid, self.num_capsules, self.capsule_dim)


@saveable
class PrimaryCapsule1D(BasePrimaryCapsule):
    """Turns a sequence of features, such as embedded words, into vector capsules.

    It works as `PrimaryCapsule2D` does, and also honours Keras masks: padding before or
    after a sequence changes none of its outputs, and gives zero capsules, masked.
    `padding` may also be `"causal"`. With `"same"`, output t is centred on input
    `t * strides` whatever the length, unlike in `keras.layers.Conv1D`.

    Input shape:
        `(batch, steps, channels)`.

    Output shape:
        `(batch, new_steps, num_capsules, capsule_dim)`.

    Example:
        >>> kc.layers.PrimaryCapsule1D(8, 4, 3)(keras.Input((None, 64))).shape
        (None, None, 8, 4)
    """

    _rank = 1

    def call(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        outputs = super().call(align_sequences(inputs, mask, self._window))
        return zero_masked(outputs, self.compute_mask(inputs, mask))

    def compute_mask(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor | None:
        return output_mask(mask, self._window, self.num_capsules)


@saveable
class PrimaryCapsule2D(BasePrimaryCapsule):
    """Turns an image's feature map into a grid of vector capsules.

    A linear convolution gives `num_capsules * capsule_dim` channels. Each run of
    `capsule_dim` channels at one position is a capsule:

        u = squash(conv(x) + bias)

    The remaining arguments mean what they do in `keras.layers.Conv2D`.

    Args:
        num_capsules: The number of capsules at each position.
        capsule_dim: The number of components in each.
        kernel_size: The height and width of the window.
        kernel_initializer: None selects a normal distribution scaled to the window.
        bias_initializer: None selects a random bias, which keeps capsules from
            starting at zero length after a faint feature map.

    Input shape:
        `(batch, height, width, channels)`.

    Output shape:
        `(batch, new_height, new_width, num_capsules, capsule_dim)`.

    Example:
        >>> kc.layers.PrimaryCapsule2D(32, 8, 9, strides=2)(
        ...     keras.Input((20, 20, 256))
        ... ).shape
        (None, 6, 6, 32, 8)

    Reference:
        Sabour, Frosst and Hinton, "Dynamic Routing Between Capsules", 2017.
    """

    _rank = 2


@saveable
class PrimaryCapsule3D(BasePrimaryCapsule):
    """Turns the feature map of a volume or a video into a grid of vector capsules.

    It works as `PrimaryCapsule2D` does.

    Input shape:
        `(batch, depth, height, width, channels)`.

    Output shape:
        `(batch, new_depth, new_height, new_width, num_capsules, capsule_dim)`.

    Example:
        >>> kc.layers.PrimaryCapsule3D(4, 8, 3, strides=2)(keras.Input((9, 15, 15, 1))).shape
        (None, 4, 7, 7, 4, 8)
    """

    _rank = 3
