"""The checks and conversions that `pixel_input=True` needs."""

import numpy as np

from keras_capsules._common.arguments import spelled
from keras_capsules.export._description import Description
from keras_capsules.export._inputs import Samples

# Resizing and rounding can overshoot a little.
_SLACK = 2


def pixel_input_name(samples: Samples) -> str:
    names = [name for name, values in samples.items() if values.dtype.kind == "f"]
    if len(names) != 1:
        types = {name: str(values.dtype) for name, values in samples.items()}
        raise ValueError(
            f"{spelled('pixel_input', True)} needs a model with exactly one float input, the "
            f"image. Received: the inputs {types}. Leave it out."
        )
    return names[0]


def as_pixels(argument: str, samples: Samples, description: Description) -> Samples:
    """Turns samples on the model's scale into the raw pixels that the file takes."""
    name = pixel_input_name(samples)
    pixels = (samples[name] - description.input_offset) / (description.input_scale or 1)
    low, high = pixels.min(), pixels.max()
    # Pixels that all round to 0 or 1 would be a black image, so the scale must be wrong.
    if low < -_SLACK or high > 255 + _SLACK or 0 < high < 1.5:
        raise ValueError(
            f"With {spelled('pixel_input', True)}, {spelled(argument)} must be pixels from 0 to "
            f"255, times {spelled('input_scale')}, plus {spelled('input_offset')}. Received: "
            f"values that stand for pixels from {low:.4g} to {high:.4g}. Pass what the Keras "
            "model takes, and check the scale and the offset."
        )
    return {**samples, name: np.round(pixels).clip(0, 255)}


def as_random_pixels(samples: Samples, description: Description) -> Samples:
    """Takes random samples from 0 to 1, and puts them on the scale of the model's pixels."""
    name = pixel_input_name(samples)
    values = np.round(255 * samples[name]) * (description.input_scale or 1)
    return {**samples, name: (values + description.input_offset).astype("float32")}
