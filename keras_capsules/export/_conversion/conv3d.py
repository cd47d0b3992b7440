"""Keras's 3D layers as 2D ones. TFLite has no 3D pooling, and no integer 3D convolution."""

import functools
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_capsules._common.types import Tensor
from keras_capsules.layers._common.window import Window
from keras_capsules.models._stock_layers import Conv3D, Conv3DTranspose

_POOLS = {keras.layers.MaxPooling3D: ops.max_pool, keras.layers.AveragePooling3D: ops.average_pool}


def call_in_2d(layer: Any) -> Callable[[Tensor], Tensor] | None:
    """Returns what to run in place of a 3D layer's `call`, or None for any other layer."""
    if getattr(layer, "data_format", None) != "channels_last":
        return None
    if type(layer) in (keras.layers.Conv3D, Conv3D) and layer.groups == 1:
        return functools.partial(_convolved, layer)
    if type(layer) in (keras.layers.Conv3DTranspose, Conv3DTranspose):
        return functools.partial(_transposed, layer)
    return functools.partial(_pooled, layer) if type(layer) in _POOLS else None


def _convolved(layer: Any, inputs: Tensor) -> Tensor:
    window = Window(layer.kernel_size, layer.strides, layer.padding, layer.dilation_rate)
    outputs = window.convolve(inputs, ops.convert_to_tensor(layer.kernel))
    return layer.activation(outputs + layer.bias if layer.use_bias else outputs)


def _pooled(layer: Any, inputs: Tensor) -> Tensor:
    """Pools each slice, and then across the slices."""
    pool = functools.partial(
        _POOLS[type(layer)], padding=layer.padding, data_format="channels_last"
    )
    _, depth, *image = inputs.shape
    slices = pool(ops.reshape(inputs, (-1, *image)), layer.pool_size[1:], layer.strides[1:])
    _, height, width, channels = slices.shape
    slices = ops.reshape(slices, (-1, depth, height * width, channels))
    slices = pool(slices, (layer.pool_size[0], 1), (layer.strides[0], 1))
    return ops.reshape(slices, (-1, slices.shape[1], height, width, channels))


def _transposed(layer: Any, inputs: Tensor) -> Tensor:
    _, depth, height, width, channels = inputs.shape
    output_shape = layer.compute_output_shape(tuple(inputs.shape))[1:]
    stride = layer.strides[0]
    window = Window(layer.kernel_size[:1], (1,), "valid", layer.dilation_rate[:1])
    reach = window.spans[0] - 1

    # Along the depth, this is a plain convolution over slices with zeros between them.
    slices = ops.reshape(inputs, (-1, depth, 1, height * width * channels))
    slices = ops.pad(slices, [(0, 0), (0, 0), (0, stride - 1), (0, 0)])
    slices = ops.reshape(slices, (-1, depth * stride, height * width, channels))
    overhang = max((depth - 1) * stride + reach + 1 - output_shape[0], 0)
    before = reach - (overhang // 2 if layer.padding == "same" else 0)
    slices = ops.pad(slices, [(0, 0), (before, reach + stride), (0, 0), (0, 0)])
    slabs = window.patches(slices[:, : output_shape[0] + reach])

    kernel = ops.moveaxis(ops.flip(layer.kernel, 0), 0, 3)
    outputs = ops.conv_transpose(
        ops.reshape(slabs, (-1, height, width, slabs.shape[-1])),
        ops.reshape(kernel, (*kernel.shape[:3], -1)),
        layer.strides[1:],
        layer.padding,
        layer.output_padding and layer.output_padding[1:],
        "channels_last",
        layer.dilation_rate[1:],
    )
    if layer.use_bias:
        outputs = outputs + layer.bias
    return layer.activation(ops.reshape(outputs, (-1, *output_shape)))
