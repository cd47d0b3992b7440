"""Keras masks, which mark the steps of a sequence that are not padding.

Keras records a layer's mask arithmetic in the model's graph. Each piece of it here is
one `Operation`, so that it takes one row in a summary and works on unknown lengths.
"""

import functools
from typing import Any

import keras
from keras import ops

from keras_capsules._saving import saveable
from keras_capsules._types import Config, Tensor
from keras_capsules.layers._capsules import count_capsules, flatten_grid
from keras_capsules.layers._window import SlidesWindow, Window


def given_or_attached(mask: Tensor | None, inputs: Tensor) -> Tensor | None:
    """Finds the mask as Keras does for `call`, in a method that Keras does not wrap."""
    return getattr(inputs, "_keras_mask", None) if mask is None else mask


def zero_masked(values: Tensor, mask: Tensor | None) -> Tensor:
    """Zeroes `values` where a mask over their first axes is False."""
    if mask is None:
        return values
    values = ops.convert_to_tensor(values)
    return ops.where(_aligned_with(values, mask), values, ops.zeros((), values.dtype))


@saveable
class FlatMask(keras.Operation):
    """Gives one mask value for each capsule of a flattened grid."""

    def call(self, mask: Tensor, poses: Tensor) -> Tensor:
        each_capsule = (*ops.shape(poses)[:-1], 1)
        return flatten_grid(ops.broadcast_to(_aligned_with(poses, mask), each_capsule))[..., 0]

    def compute_output_spec(self, mask: Tensor, poses: Tensor) -> keras.KerasTensor:
        return keras.KerasTensor((poses.shape[0], count_capsules(poses.shape)), "bool")


@saveable
class WindowMask(keras.Operation):
    """Marks the outputs of a window that an unpadded sequence would have too."""

    def __init__(self, *, name: str | None = None, **window: Any) -> None:
        super().__init__(name=name)
        self._window = Window.checked(1, **window)

    def call(self, mask: Tensor) -> Tensor:
        (stride,) = self._window.strides
        steps = _real_steps(mask)
        steps = _on_stride(steps, steps, stride)
        if self._window.padding != "valid":
            return steps[:, ::stride]
        return functools.reduce(ops.logical_and, [steps[:, tap] for tap in self._window.taps(0)])

    def compute_output_spec(self, mask: Tensor) -> keras.KerasTensor:
        steps = self._window.output_grid(mask.shape[1:2])
        return keras.KerasTensor((mask.shape[0], *steps), "bool")

    def get_config(self) -> Config:
        return {"name": self.name, **self._window.get_config()}


class SlidesOverSequence(SlidesWindow):
    """Makes a layer's output independent of the padding around a masked sequence."""

    _grid_axes = ("steps",)

    def call(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        outputs = super().call(self._prepared(inputs, mask))
        return zero_masked(outputs, self.compute_mask(inputs, mask))

    def compute_mask(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor | None:
        return None if mask is None else WindowMask(**self._window.get_config())(mask)

    def _prepared(self, inputs: Tensor, mask: Tensor | None) -> Tensor:
        if mask is None:
            return inputs
        return _on_stride(zero_masked(inputs, mask), _real_steps(mask), *self.strides)


def _real_steps(mask: Tensor) -> Tensor:
    """Returns `(batch, steps)`, also for a mask with a value for each capsule."""
    mask = ops.cast(mask, "bool")
    return ops.any(mask, axis=2) if len(mask.shape) == 3 else mask


def _on_stride(values: Tensor, real_steps: Tensor, stride: int) -> Tensor:
    """Moves each row back until its first real step is a multiple of `stride`.

    Otherwise padding at the front, as `pad_sequences` adds, would shift the windows.
    """
    if stride == 1:
        return values
    has_not_begun = ops.equal(ops.cumsum(ops.cast(real_steps, "int32"), axis=1), 0)
    offsets = ops.sum(ops.cast(has_not_begun, "int32"), axis=1) % stride
    # One move for each bit of the offset. What wraps round to the end is padding.
    for distance in (2**bit for bit in range((stride - 1).bit_length())):
        moved = ops.concatenate([values[:, distance:], values[:, :distance]], axis=1)
        moves = ops.equal(offsets // distance % 2, 1)
        values = ops.where(_aligned_with(values, moves), moved, values)
    return values


def _aligned_with(values: Tensor, mask: Tensor) -> Tensor:
    """Appends axes to `mask` until it broadcasts against `values`."""
    mask = ops.cast(mask, "bool")
    sizes = zip(mask.shape, values.shape, strict=False)
    fits = all(None in (own, other) or own == other for own, other in sizes)
    if not fits or len(mask.shape) > len(values.shape):
        raise ValueError(
            "`mask` must match the first axes of the input, as (batch, steps) does. Received: "
            f"a mask of shape {tuple(mask.shape)} and an input of shape {tuple(values.shape)}."
        )
    for _ in values.shape[len(mask.shape) :]:
        mask = ops.expand_dims(mask, -1)
    return mask
