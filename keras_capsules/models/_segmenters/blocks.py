"""The layers that segmenters are made of, for images and volumes alike."""

from typing import Any

import keras
from keras import ops

from keras_capsules import layers
from keras_capsules._common.saving import saveable
from keras_capsules._common.types import Config, Shape, Tensor
from keras_capsules.models import _stock_layers as stock


@saveable
class Regroup(keras.layers.Layer):
    """Reshapes what lies at each position of a grid. Keras's `Reshape` needs the grid's size."""

    def __init__(self, rank: int, shape: Shape, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.rank, self.shape = rank, tuple(shape)

    def call(self, inputs: Tensor) -> Tensor:
        return ops.reshape(inputs, self.compute_output_shape(ops.shape(inputs)))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[: self.rank + 1], *self.shape)

    def get_config(self) -> Config:
        return {**super().get_config(), "rank": self.rank, "shape": self.shape}


def as_channels(capsules: Tensor) -> Tensor:
    *_, types, dim = capsules.shape
    return Regroup(len(capsules.shape) - 3, (types * dim,))(capsules)


def as_one_type(features: Tensor) -> Tensor:
    return Regroup(len(features.shape) - 2, (1, features.shape[-1]))(features)


def convolve(x: Tensor, filters: int, kernel_size: int, **options: Any) -> Tensor:
    layer = getattr(stock, f"Conv{len(x.shape) - 2}D")
    return layer(filters, kernel_size, padding="same", data_format="channels_last", **options)(x)


def enlarge(x: Tensor, filters: int, kernel_size: int = 2) -> Tensor:
    """Doubles the grid of a feature map."""
    layer = getattr(stock, f"Conv{len(x.shape) - 2}DTranspose")
    return layer(filters, kernel_size, strides=2, padding="same", data_format="channels_last")(x)


def features(
    x: Tensor, filters: int, kernel_size: int = 3, *, is_first: bool = False, **options: Any
) -> Tensor:
    """A convolution with batch normalisation and a ReLU."""
    dtype = stock.input_policy() if is_first else None
    x = convolve(x, filters, kernel_size, use_bias=False, dtype=dtype, **options)
    x = stock.batch_normalization(dtype)(x)
    # A cap on the first activation bounds all later ones. TFLite can fuse a cap of 6.
    return keras.layers.ReLU(max_value=6 if is_first else None)(x)


def route(x: Tensor, types: int, dim: int, kernel_size: int, **options: Any) -> Tensor:
    layer = getattr(layers, f"ConvCapsule{len(x.shape) - 3}D")
    return layer(types, dim, kernel_size, padding="same", **options)(x)


def route_up(x: Tensor, types: int, dim: int, **options: Any) -> Tensor:
    """Doubles a grid of capsules."""
    layer = getattr(layers, f"ConvCapsule{len(x.shape) - 3}DTranspose")
    return layer(types, dim, 4, strides=2, padding="same", **options)(x)


def class_scores(x: Tensor, num_classes: int) -> Tensor:
    activation = "softmax" if num_classes > 1 else "sigmoid"
    return convolve(x, num_classes, 1, activation=activation, dtype="float32", name="scores")


def redraw(x: Tensor, channels: int) -> Tensor:
    """The decoder of both papers, which sees one position at a time."""
    x = convolve(convolve(x, 64, 1, activation="relu"), 128, 1, activation="relu")
    return convolve(x, channels, 1, activation="sigmoid", name="reconstruction")
