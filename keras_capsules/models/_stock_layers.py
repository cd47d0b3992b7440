"""Keras's own layers, adapted to `tf.distribute` for the ready models. Saved files name them.

A replica can get none of a short last batch. With oneDNN, Keras's convolutions then give the wrong
shape or fail, and the gradient of its max pooling ends the process.

The convolutions also avoid TensorFlow's "same" padding where oneDNN's gradient of the kernel is
slow or wrong with it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import keras
from keras import ops

from keras_capsules._common.backend import num_replicas
from keras_capsules._common.forms import current_form
from keras_capsules._common.normalization import BatchNormalization
from keras_capsules._common.saving import saveable
from keras_capsules._common.types import Tensor
from keras_capsules.layers._common.window import Window, is_too_narrow_for_onednn


def _call_on_filled_batch(call: Callable[[Tensor], Any], inputs: Tensor) -> Any:
    """Runs an empty batch with one sample of zeros, and drops that sample's outputs."""
    if num_replicas() == 1 or inputs.shape[0]:
        return call(inputs)
    # This concatenates because oneDNN would fuse a `pad` into the convolution.
    count, *sizes = ops.shape(inputs)
    filler = ops.zeros((ops.maximum(1 - count, 0), *sizes), inputs.dtype)
    outputs = call(ops.concatenate([inputs, filler]))
    return keras.tree.map_structure(lambda each: each[:count], outputs)


class _TakesEmptyBatch(keras.layers.Layer):
    def call(self, inputs: Tensor) -> Tensor:
        return _call_on_filled_batch(super().call, inputs)


class _PadsItsInput(keras.layers.Layer):
    def convolution_op(self, inputs: Tensor, kernel: Tensor) -> Tensor:
        if not _must_avoid_same_padding(self, inputs):
            return super().convolution_op(inputs, kernel)
        window = Window(self.kernel_size, self.strides, self.padding, self.dilation_rate)
        return window.convolve(inputs, kernel)


@saveable
class Conv1D(_TakesEmptyBatch, keras.layers.Conv1D):
    pass


@saveable
class Conv2D(_TakesEmptyBatch, _PadsItsInput, keras.layers.Conv2D):
    pass


@saveable
class Conv3D(_TakesEmptyBatch, _PadsItsInput, keras.layers.Conv3D):
    pass


@saveable
class Conv2DTranspose(_TakesEmptyBatch, keras.layers.Conv2DTranspose):
    pass


class _CropsValidOutput(keras.layers.Conv3DTranspose):
    """Gives the output of "same" padding as the middle of the "valid" one."""

    def call(self, inputs: Tensor) -> Tensor:
        if not _must_avoid_same_padding(self, inputs):
            return super().call(inputs)
        # The crop's gradient is a `Pad`, which TensorFlow would try to fuse into the convolution's
        # gradient, and log an error. Negating the kernel and then the output keeps the two apart.
        kernel = ops.negative(self.kernel)
        outputs = -ops.conv_transpose(inputs, kernel, self.strides, data_format="channels_last")
        axes = zip(self.kernel_size, self.strides, strict=True)
        start = [max(size - stride, 0) // 2 for size, stride in axes]
        count, *grid, _ = ops.shape(inputs)
        grid = [size * stride for size, stride in zip(grid, self.strides, strict=True)]
        outputs = ops.slice(outputs, [0, *start, 0], [count, *grid, self.filters])
        return self.activation(outputs + self.bias if self.use_bias else outputs)


@saveable
class Conv3DTranspose(_TakesEmptyBatch, _CropsValidOutput):
    pass


@saveable
class DepthwiseConv2D(_TakesEmptyBatch, keras.layers.DepthwiseConv2D):
    pass


@saveable
class MaxPooling2D(_TakesEmptyBatch, keras.layers.MaxPooling2D):
    pass


@saveable
class Functional(keras.Model):
    """Holds a pretrained network, whose layers are Keras's own.

    Weight files key layers by class name, so this keeps Keras's name, and older files still load.
    """

    def call(self, inputs: Tensor, training: bool | None = None, mask: Any = None) -> Any:
        return _call_on_filled_batch(partial(super().call, training=training, mask=mask), inputs)


def _must_avoid_same_padding(layer: keras.layers.Layer, inputs: Tensor) -> bool:
    if layer.padding != "same" or layer.data_format != "channels_last":
        return False
    pads_depth = layer.rank == 3 and layer.kernel_size[0] > 1 and current_form().is_unfused
    return pads_depth or is_too_narrow_for_onednn(inputs, layer.strides)


def input_policy() -> str | None:
    """Keeps raw pixels, which may be 16-bit, from overflowing under mixed_float16."""
    return "float32" if keras.config.dtype_policy().name == "mixed_float16" else None


def batch_normalization(dtype: str | None, momentum: float = 0.9) -> keras.layers.Layer:
    # The usual momentum of 0.99 leaves stale statistics after a short run.
    return BatchNormalization(momentum=momentum, dtype=dtype)
