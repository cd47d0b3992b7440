"""A small capsule network for sensor signals, and its twin without capsules."""

import math
from collections.abc import Sequence
from typing import Any

import keras

from keras_capsules._common.arguments import boolean, invalid, positive_int, share_below_one
from keras_capsules._common.types import Tensor
from keras_capsules.layers import CapsuleLayer, PrimaryCapsule1D
from keras_capsules.layers._vector.initializers import last_layer_gain
from keras_capsules.models._signals.classifier import SignalClassifier
from keras_capsules.models._signals.layers import MeanOverSteps, Standardization, ZeroAtPadding
from keras_capsules.models._stock_layers import Conv1D, batch_normalization
from keras_capsules.routing import Routing

_KERNEL_SIZES = (7, 5, 3)
# The convolutions halve a series until it has at most this many steps.
_FINAL_STEPS = 48
_ASSUMED_STEPS = 96


def signal_capsnet(
    input_shape: Sequence[int | None],
    num_classes: int,
    *,
    mask_zero: bool | None = None,
    routing: str | Routing = "dynamic",
    filters: int = 32,
    primary_capsules: int = 8,
    primary_dim: int = 8,
    capsule_dim: int = 16,
    dropout: float = 0.0,
    name: str = "signal_capsnet",
) -> SignalClassifier:
    """Builds a classifier of multichannel series that is small enough for a microcontroller.

    It takes raw values in any units, and standardises each channel itself. Convolutions give
    primary capsules at each step. Each type is averaged over the steps, so that poses that last
    add up and others cancel, and the means are routed to the class capsules.

    Args:
        input_shape: `(steps, channels)`. `steps` may be None, though a TFLite file needs a number.
        num_classes: The number of class capsules.
        mask_zero: Treat steps that are zero in every channel as padding, which then changes no
            score if it is at the end. None does so if `steps` is None.
        routing: The class layer's algorithm.
        filters: The width of the first convolution. The others are twice as wide.
        primary_capsules: The number of primary capsules at each step.
        primary_dim: The number of components in a primary capsule.
        capsule_dim: The number of components in a class capsule.
        dropout: The rate of dropout ahead of the primary capsules.
        name: The model's name.

    Returns:
        A built, uncompiled model.

    Example:
        >>> kc.models.signal_capsnet((None, 6), 4).output_shape
        (None, 4)
    """
    num_classes = positive_int("num_classes", num_classes)
    primary = PrimaryCapsule1D(
        positive_int("primary_capsules", primary_capsules),
        positive_int("primary_dim", primary_dim),
        1,
        name="primary_capsules",
    )
    series, means = _means_over_steps(input_shape, mask_zero, filters, dropout, primary)
    classes = CapsuleLayer(
        num_classes,
        capsule_dim,
        routing=routing,
        initial_gain=last_layer_gain(num_classes),
        name="class_capsules",
    )
    return SignalClassifier(keras.Model(series, classes(means), name="encoder"), name=name)


def signal_cnn(
    input_shape: Sequence[int | None],
    num_classes: int,
    *,
    mask_zero: bool | None = None,
    filters: int = 32,
    dropout: float = 0.0,
) -> SignalClassifier:
    """Builds `signal_capsnet` with dense layers of as many weights in place of its capsules."""
    width, capsule_dim = 64, 16
    last = Conv1D(width, 1, activation="relu", data_format="channels_last")
    series, x = _means_over_steps(input_shape, mask_zero, filters, dropout, last)
    units = round(width * num_classes * capsule_dim / (width + 1 + num_classes))
    x = keras.layers.Dense(units, activation="relu")(x)
    scores = keras.layers.Dense(num_classes, activation="softmax", dtype="float32")(x)
    # The classifier reads a score from a dict's activation, as it does for matrix capsules.
    outputs = {"pose": keras.layers.Reshape((num_classes, 1))(scores), "activation": scores}
    encoder = keras.Model(series, outputs, name="encoder")
    return SignalClassifier(encoder, default_loss="crossentropy", name="signal_cnn")


def _means_over_steps(
    input_shape: Any, mask_zero: bool | None, filters: int, dropout: float, last: keras.Layer
) -> tuple[Tensor, Tensor]:
    """Returns the input, and the mean of what `last` makes of the convolutions' features."""
    if not isinstance(input_shape, Sequence) or len(input_shape) != 2:
        fix = "Leave out the batch axis; a single sensor has 1 channel."
        raise invalid("input_shape", "(steps, channels)", input_shape, fix)
    steps = None if input_shape[0] is None else positive_int("input_shape", input_shape[0])
    series = keras.Input((steps, positive_int("input_shape", input_shape[1])), name="series")
    mask_zero = steps is None if mask_zero is None else boolean("mask_zero", mask_zero)
    x, *mask = keras.tree.flatten(Standardization(mask_zero, name="standardization")(series))

    halvings = max(0, math.ceil(math.log2((steps or _ASSUMED_STEPS) / _FINAL_STEPS)))
    sizes = [*_KERNEL_SIZES[:2], *[_KERNEL_SIZES[2]] * max(1, halvings - 2)]
    filters, total_stride = positive_int("filters", filters), 1
    for index, size in enumerate(sizes):
        stride = 2 if index >= len(sizes) - halvings else 1
        total_stride *= stride
        # With a stride, Keras's "same" would move the windows as the padded length changes.
        x = keras.layers.ZeroPadding1D(size // 2, "channels_last")(x)
        width = 2 * filters if index else filters
        x = Conv1D(width, size, strides=stride, use_bias=False, data_format="channels_last")(x)
        x = keras.layers.ReLU()(batch_normalization(None)(x))
        x = ZeroAtPadding(total_stride)([x, *mask]) if mask and index < len(sizes) - 1 else x
    x = keras.layers.Dropout(float(dropout))(x) if share_below_one("dropout", dropout) else x
    return series, MeanOverSteps(total_stride)([last(x), *mask])
