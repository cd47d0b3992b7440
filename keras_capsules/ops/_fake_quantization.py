"""Rounding to 8 bits in floating point. Gradients pass straight through."""

from collections.abc import Collection

import keras
from keras import ops

from keras_capsules._common.types import Tensor

_MIN_SCALE = 1e-12


def fake_quantize(x: Tensor) -> Tensor:
    """Rounds a float tensor to 256 levels over its own range. Any other value is left alone."""
    if not ops.is_tensor(x) or not keras.backend.is_float_dtype(x.dtype):
        return x
    values = ops.cast(x, "float32")
    return _rounded(x, (ops.max(values, initial=0) - ops.min(values, initial=0)) / 255)


def fake_quantize_kernel(kernel: Tensor, channel_axes: Collection[int]) -> Tensor:
    """Rounds symmetrically, with one scale for each channel. The axes count from the end."""
    kernel = ops.convert_to_tensor(kernel)
    rank = len(kernel.shape)
    axes = [axis for axis in range(rank) if axis - rank not in channel_axes]
    largest = ops.max(ops.abs(ops.cast(kernel, "float32")), axes, keepdims=True)
    return _rounded(kernel, largest / 127)


def _rounded(x: Tensor, scale: Tensor) -> Tensor:
    values, scale = ops.cast(x, "float32"), ops.maximum(scale, _MIN_SCALE)
    return x + ops.cast(ops.stop_gradient(ops.round(values / scale) * scale - values), x.dtype)
