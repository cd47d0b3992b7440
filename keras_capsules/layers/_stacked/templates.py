"""The learned picture of each part."""

import math
from typing import Any

import keras
from keras import ops

from keras_capsules._common.saving import saveable
from keras_capsules._common.types import Config, Shape, Tensor
from keras_capsules.layers._stacked.base import Float32Layer, bounded

_COLOR_UNITS = 32


@saveable
class Templates(Float32Layer):
    """Gives each part's template, `(batch, parts, *shape)`, coloured by the part's features."""

    def __init__(self, shape: Shape, activation: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.shape, self.activation = tuple(shape), activation

    def build(self, input_shape: Any) -> None:
        _, parts, features = input_shape
        self.raw = self.add_weight(name="raw", shape=(parts, *self.shape), initializer=_distinct)
        self.color_hidden = self._dense("color_hidden", features, _COLOR_UNITS, "relu")
        self.color_output = self._dense("color_output", _COLOR_UNITS, self.raw.shape[-1])

    def call(self, features: Tensor) -> Tensor:
        return self.uncolored() * ops.expand_dims(ops.expand_dims(self.colors(features), 2), 2)

    def uncolored(self) -> Tensor:
        return self._in_range(self.raw)

    def colors(self, features: Tensor) -> Tensor:
        colors = self.color_output(self.color_hidden(bounded(features)))
        # Clipped colours start just below 1. From 1 upwards, clipping would stop their gradient.
        return self._in_range(colors + 0.99 if self.activation == "clip" else colors)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:2], *self.shape)

    def get_config(self) -> Config:
        return {**super().get_config(), "shape": self.shape, "activation": self.activation}

    def _in_range(self, values: Tensor) -> Tensor:
        if self.activation == "sigmoid":
            return ops.sigmoid(values)
        # New templates reach exactly 0 and 1, where JAX's `clip` would halve the gradient.
        values = ops.convert_to_tensor(values)
        clipped = ops.clip(values, 0, 1)
        return ops.where(clipped == values, values, clipped)


def _distinct(shape: tuple[int, ...], dtype: str | None = None) -> Tensor:
    """Returns rows of a random orthogonal matrix, moved into 0..1."""
    parts, values = shape[0], math.prod(shape[1:])
    size = max(parts, values)
    block = ops.qr(keras.random.uniform((size, size), dtype=dtype))[0][:parts, :values]
    block = block - ops.min(block)
    return ops.reshape(block / ops.max(block), shape)
