"""Sliding a window over a sequence so that the padding around it changes nothing."""

import math
from dataclasses import asdict
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_capsules._common.forms import current_form
from keras_capsules._common.saving import saveable
from keras_capsules._common.types import Config, Tensor
from keras_capsules.layers._common.padding_masks import aligned_with, zero_masked
from keras_capsules.layers._common.window import Window

# The side of the triangular matrix that an integer file stores.
_BLOCK = 64


def align_sequences(inputs: Tensor, mask: Tensor | None, window: Window) -> Tensor:
    """Zeroes the padding, and shifts each row so that its windows fall as they would without it."""
    if mask is None:
        return inputs
    return _aligned_to_stride(zero_masked(inputs, mask), _extent(mask), window)


def output_mask(mask: Tensor | None, window: Window, num_capsules: int) -> Tensor:
    return None if mask is None else WindowMask(num_capsules, **asdict(window))(mask)


@saveable
class WindowMask(keras.Operation):
    """Marks the output capsules that a sequence would have without its padding too."""

    def __init__(self, num_capsules: int, *, name: str | None = None, **window: Any) -> None:
        super().__init__(name=name)
        self._num_capsules = num_capsules
        self._window = Window.checked(1, **window)

    def call(self, mask: Tensor) -> Tensor:
        extent = _extent(mask)
        extent = _aligned_to_stride(ops.cast(extent, "float32"), extent, self._window) > 0.5
        if self._window.padding == "valid":
            taps = self._window.taps(0)
            kept = extent[:, taps[0]] & extent[:, taps[-1]]
        else:
            kept = extent[:, :: self._window.strides[0]]
        # Keras's layers expect a mask for all axes but the last.
        return ops.tile(ops.expand_dims(kept, -1), (1, 1, self._num_capsules))

    def compute_output_spec(self, mask: Tensor) -> keras.KerasTensor:
        steps = self._window.output_grid(mask.shape[1:2])
        return keras.KerasTensor((mask.shape[0], *steps, self._num_capsules), "bool")

    def get_config(self) -> Config:
        return {"name": self.name, "num_capsules": self._num_capsules, **asdict(self._window)}


def _extent(mask: Tensor) -> Tensor:
    """Returns `(batch, steps)`: True from each row's first real step to its last."""
    real = ops.cast(mask, "bool")
    if len(mask.shape) == 3:
        real = ops.any(real, axis=2)
    return _any_so_far(real) & _any_so_far(real, backwards=True)


def _any_so_far(flags: Tensor, *, backwards: bool = False) -> Tensor:
    """Returns True from each row's first True onwards."""
    if not current_form().is_integer:
        ones = ops.cast(flags, "int32")
        counts = ops.cumsum(ones, axis=1)
        return (ops.sum(ones, axis=1, keepdims=True) - counts + ones if backwards else counts) > 0
    # NPUs and microcontrollers have no cumulative sum, so this multiplies by a triangular matrix.
    steps = flags.shape[1]
    if steps <= _BLOCK:
        triangle = np.tri(steps, dtype="float32")
        return ops.matmul(ops.cast(flags, "float32"), triangle if backwards else triangle.T) > 0.5
    count = math.ceil(steps / _BLOCK)
    blocks = ops.reshape(_padded(flags, 0, count * _BLOCK - steps), (-1, _BLOCK))
    reached = _any_so_far(ops.reshape(ops.any(blocks, 1), (-1, count)), backwards=backwards)
    carried = _padded(reached[:, 1:], 0, 1) if backwards else _padded(reached[:, :-1], 1, 0)
    found = _any_so_far(blocks, backwards=backwards) | ops.reshape(carried, (-1, 1))
    return ops.reshape(found, (-1, count * _BLOCK))[:, :steps]


def _padded(flags: Tensor, before: int, after: int) -> Tensor:
    return ops.pad(ops.cast(flags, "float32"), [(0, 0), (before, after)]) > 0.5


def _aligned_to_stride(values: Tensor, extent: Tensor, window: Window) -> Tensor:
    """Starts each row on a multiple of the stride, and makes it fill at least one window.

    Otherwise padding at the front, as `pad_sequences` adds, would shift the windows.
    """
    (stride,), (least,) = window.strides, window.min_input_size
    is_first = extent & ~_padded(extent, 1, 0)[:, :-1]
    offsets = ops.arange(ops.shape(extent)[1], dtype="int32") % stride
    # Shift the rows by one power of two at a time. Whatever wraps round to the end is padding.
    for distance in (2**bit for bit in range((stride - 1).bit_length())):
        moved = ops.concatenate([values[:, distance:], values[:, :distance]], axis=1)
        moves = ops.any(is_first & ops.equal(offsets // distance % 2, 1), axis=1)
        values = ops.where(aligned_with(values, moves), moved, values)

    missing = least - ops.shape(values)[1]
    if isinstance(missing, int) and missing <= 0:
        return values
    margins = [(0, 0)] * len(values.shape)
    margins[1] = (0, missing if isinstance(missing, int) else ops.maximum(missing, 0))
    # Padding by a run-time amount erases the other axes' static sizes, so reshape restores them.
    batch, steps, *rest = ops.shape(values)
    return ops.reshape(ops.pad(values, margins), (batch, steps + margins[1][1], *rest))
