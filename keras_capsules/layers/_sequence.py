"""Sliding a window over a sequence so that the padding around it changes nothing."""

from typing import Any

import keras
from keras import ops

from keras_capsules._saving import saveable
from keras_capsules._types import Config, Tensor
from keras_capsules.layers._padding_masks import aligned_with, zero_masked
from keras_capsules.layers._window import SlidesWindow, Window


class SlidesOverSequence(SlidesWindow):
    """Adds masking to a layer with a window of rank 1."""

    _grid_axes = ("steps",)

    def call(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        outputs = super().call(self._prepared(inputs, mask))
        return zero_masked(outputs, self.compute_mask(inputs, mask))

    def compute_mask(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        if mask is None:
            return None
        return WindowMask(self.num_capsules, **self._window.get_config())(mask)

    def _prepared(self, inputs: Tensor, mask: Tensor | None) -> Tensor:
        if mask is None:
            return inputs
        return _lined_up(zero_masked(inputs, mask), _extent(mask), self._window)


@saveable
class WindowMask(keras.Operation):
    """Marks the output capsules that a sequence would have without its padding too."""

    def __init__(self, num_capsules: int, *, name: str | None = None, **window: Any) -> None:
        super().__init__(name=name)
        self._num_capsules = num_capsules
        self._window = Window.checked(1, **window)

    def call(self, mask: Tensor) -> Tensor:
        extent = _extent(mask)
        extent = _lined_up(extent, extent, self._window)
        if self._window.padding == "valid":
            taps = self._window.taps(0)
            kept = extent[:, taps[0]] * extent[:, taps[-1]]
        else:
            kept = extent[:, :: self._window.strides[0]]
        # Keras's layers expect a mask for all axes but the last.
        return ops.tile(ops.expand_dims(kept, -1), (1, 1, self._num_capsules)) > 0

    def compute_output_spec(self, mask: Tensor) -> keras.KerasTensor:
        steps = self._window.output_grid(mask.shape[1:2])
        return keras.KerasTensor((mask.shape[0], *steps, self._num_capsules), "bool")

    def get_config(self) -> Config:
        return {"name": self.name, "num_capsules": self._num_capsules, **self._window.get_config()}


def _extent(mask: Tensor) -> Tensor:
    """Returns `(batch, steps)`: 1 from each row's first real step to its last, else 0."""
    real = ops.cast(ops.cast(mask, "bool"), "int32")
    if len(mask.shape) == 3:
        real = ops.sum(real, axis=2)
    so_far = ops.cumsum(real, axis=1)
    from_here = ops.sum(real, axis=1, keepdims=True) - so_far + real
    return ops.minimum(ops.minimum(so_far, from_here), 1)


def _lined_up(values: Tensor, extent: Tensor, window: Window) -> Tensor:
    """Starts each row on a multiple of the stride, and makes it fill at least one window.

    Otherwise padding at the front, as `pad_sequences` adds, would shift the windows.
    """
    (stride,), (least,) = window.strides, window.least_grid
    starts = ops.sum(1 - ops.minimum(ops.cumsum(extent, axis=1), 1), axis=1)
    # One move for each bit of the offset. What wraps round to the end is padding.
    for distance in (2**bit for bit in range((stride - 1).bit_length())):
        moved = ops.concatenate([values[:, distance:], values[:, :distance]], axis=1)
        moves = ops.equal(starts % stride // distance % 2, 1)
        values = ops.where(aligned_with(values, moves), moved, values)

    missing = least - ops.shape(values)[1]
    if isinstance(missing, int) and missing <= 0:
        return values
    margins = [(0, 0)] * len(values.shape)
    margins[1] = (0, missing if isinstance(missing, int) else ops.maximum(missing, 0))
    # Padding by a tensor hides the other axes' sizes, and reshaping shows them again.
    batch, steps, *rest = ops.shape(values)
    return ops.reshape(ops.pad(values, margins), (batch, steps + margins[1][1], *rest))
