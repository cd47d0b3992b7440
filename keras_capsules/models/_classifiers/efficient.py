"""The Efficient-CapsNet of Mazzia, Salvetti and Chiaberge."""

import math
from collections.abc import Sequence
from typing import Any

import keras

from keras_capsules._common.arguments import (
    boolean,
    image_shape,
    invalid,
    one_of,
    positive_int,
    positive_ints,
)
from keras_capsules._common.types import Tensor
from keras_capsules.layers import CapsuleLayer, Squash
from keras_capsules.models._classifiers.classifier import CapsuleClassifier
from keras_capsules.models._classifiers.decoders import dense_decoder, weight_for
from keras_capsules.models._stock_layers import (
    Conv2D,
    DepthwiseConv2D,
    batch_normalization,
    input_policy,
)
from keras_capsules.routing import Routing


def efficient_capsnet(
    input_shape: Sequence[int],
    num_classes: int,
    *,
    decoder: bool = True,
    routing: str | Routing = "self_attention",
    filters: Sequence[int] = (32, 64, 64, 128),
    kernel_sizes: int | Sequence[int] = (5, 3, 3, 3),
    strides: int | Sequence[int] = (1, 1, 1, 2),
    hidden_activation: Any = "relu",
    normalization: str = "batch",
    primary_dim: int = 8,
    capsule_dim: int = 16,
    decoder_units: Sequence[int] = (512, 1024),
    reconstruction_weight: float | None = None,
    name: str = "efficient_capsnet",
) -> CapsuleClassifier:
    """Builds a small network that routes a few image-wide capsules in one pass.

    Each unpadded convolution is followed by its activation and then its normalisation.
    A depthwise convolution as large as the last feature map reduces each channel to one
    number, and runs of those are the primary capsules. The defaults are the paper's for
    MNIST.

    Args:
        input_shape: `(height, width, channels)`; with the default stem, at least 11x11.
        num_classes: The number of class capsules.
        decoder: Also learn to redraw the image, which must then lie in 0..1.
        routing: The class layer's algorithm.
        filters: The width of each convolution.
        kernel_sizes: The side of each one's window.
        strides: The stride of each. Raise them for large images.
        hidden_activation: Any Keras activation.
        normalization: `"batch"` or `"instance"`.
        primary_dim: The number of components in a primary capsule.
        capsule_dim: The number of components in a class capsule.
        decoder_units: The widths of the decoder's hidden layers.
        reconstruction_weight: Scales the decoder's error, summed over pixels. None selects
            0.392 over their number.
        name: The model's name.

    Returns:
        A built, uncompiled model.

    Example:
        >>> model = kc.models.efficient_capsnet((28, 28, 1), 10, decoder=False)
        >>> sum(int(np.prod(each.shape)) for each in model.trainable_weights)
        161824

    Reference:
        Mazzia, Salvetti and Chiaberge, "Efficient-CapsNet: capsule network with
        self-attention routing", 2021.
    """
    decoder = boolean("decoder", decoder)
    num_classes = positive_int("num_classes", num_classes)
    primary_dim = positive_int("primary_dim", primary_dim)
    one_of("normalization", normalization, ("batch", "instance"))
    widths = positive_ints("filters", filters)
    if not widths or widths[-1] % primary_dim:
        allowed = f"widths that end in a multiple of `primary_dim`, which is {primary_dim}"
        raise invalid("filters", allowed, filters)
    sides = positive_ints("kernel_sizes", kernel_sizes, len(widths))
    steps = positive_ints("strides", strides, len(widths))
    shape = image_shape(
        input_shape,
        least=1 + sum((side - 1) * math.prod(steps[:depth]) for depth, side in enumerate(sides)),
        fix="Use larger images, or smaller `kernel_sizes` or `strides`.",
    )

    x = images = keras.Input(shape, name="image")
    for width, side, step in zip(widths, sides, steps, strict=True):
        dtype = input_policy() if x is images else None
        x = Conv2D(
            width,
            side,
            strides=step,
            activation=hidden_activation,
            kernel_initializer="he_normal",
            data_format="channels_last",
            dtype=dtype,
        )(x)
        if normalization == "batch":
            x = batch_normalization(dtype)(x)
        else:
            x = keras.layers.GroupNormalization(groups=width, dtype=dtype)(x)
    parts = _primary_capsules(x, primary_dim)
    # He initialization, with the fan-in that Keras computes for the authors' layout of the kernel.
    stddev = math.sqrt(2 / (num_classes * widths[-1]))
    classes = CapsuleLayer(
        num_classes,
        capsule_dim,
        routing=routing,
        kernel_initializer=keras.initializers.RandomNormal(stddev=stddev),
        name="class_capsules",
    )(parts)

    return CapsuleClassifier(
        keras.Model(images, classes, name="encoder"),
        dense_decoder(num_classes * capsule_dim, decoder_units, shape) if decoder else None,
        reconstruction_weight=weight_for(shape, reconstruction_weight),
        pixel_range=(0, 1),
        name=name,
    )


def _primary_capsules(features: Tensor, dim: int) -> Tensor:
    whole_map = features.shape[1:3]
    x = DepthwiseConv2D(whole_map, data_format="channels_last", name="depthwise")(features)
    x = keras.layers.Reshape((-1, dim))(x)
    return Squash(kind="exponential", name="primary_capsules")(x)
