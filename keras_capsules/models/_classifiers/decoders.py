"""Building the ready models' decoders, and checking that a user's decoder fits."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_capsules._common.arguments import invalid, positive_ints
from keras_capsules._common.types import Shape, Tensor

# The CapsNet paper's weight of 0.0005, times the 784 pixels that it was chosen for.
_MEAN_ERROR_WEIGHT = 0.392


def weight_for(
    shape: tuple[int, ...], given: float | None, of_mean: float = _MEAN_ERROR_WEIGHT
) -> float:
    """Returns a `reconstruction_weight`. None selects one that suits images of any size."""
    return of_mean / math.prod(shape) if given is None else given


def dense_decoder(width: int, hidden_units: Sequence[int], shape: tuple[int, ...]) -> keras.Model:
    x = masked = keras.Input((width,), name="masked_capsules")
    for units in positive_ints("decoder_units", hidden_units):
        x = keras.layers.Dense(units, activation="relu")(x)
    x = keras.layers.Dense(math.prod(shape), activation="sigmoid")(x)
    return keras.Model(masked, keras.layers.Reshape(shape)(x), name="decoder")


def cropped(images: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Trims what upsampling added beyond the height and width in `shape`."""
    excess = [(0, images.shape[axis + 1] - shape[axis]) for axis in range(2)]
    return keras.layers.Cropping2D(excess, data_format="channels_last")(images)


def checked_range(limits: Any, reconstruction_loss: str) -> tuple[float, float] | None:
    if reconstruction_loss == "binary_crossentropy":
        if limits is not None and not np.array_equal(limits, (0, 1)):
            raise invalid("pixel_range", "(0, 1) or None with binary cross-entropy", limits)
        return 0.0, 1.0
    if limits is None:
        return None
    if np.shape(limits) != (2,) or not limits[0] < limits[1]:
        raise invalid("pixel_range", "None or (low, high), with low below high", limits)
    return float(limits[0]), float(limits[1])


def check_decoder(decoder: keras.Model, masked: Tensor, input_shape: Shape) -> None:
    """Builds the decoder, and checks that it fits the encoder at both ends."""
    declared = [each.shape[1:] for each in getattr(decoder, "inputs", None) or [masked]]
    if declared != [masked.shape[1:]]:
        raise ValueError(
            "`decoder` must take the masked class capsules, flattened to "
            f"(batch, {masked.shape[1]}). Received: one that takes {decoder.input_shape}. "
            "It gets one capsule if `class_independent=True`, and otherwise all of them; in a "
            "`GroupCapsuleClassifier`, it gets the encoder's code instead."
        )
    decoded_shape = decoder(masked).shape
    sizes = [[size or 0 for size in shape[1:]] for shape in (input_shape, decoded_shape)]
    wanted, drawn = map(math.prod, sizes)
    if wanted != drawn or not wanted:
        raise ValueError(
            "`decoder` must give as many values as one input has, and that number must "
            f"be known. Received: inputs of shape {tuple(input_shape)} and a decoder "
            f"output of shape {tuple(decoded_shape)}."
        )
