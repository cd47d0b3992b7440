"""Arrays of pixels, brought to one scale, size and number of channels."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from keras_capsules._common.arguments import invalid, positive_int, positive_ints, spelled
from keras_capsules._common.types import Array

MOST_VALUES = 2_000_000_000
MAX_SIDE = 1024
# ITU-R 601, as in Pillow.
_LUMA = np.array([[0.299], [0.587], [0.114]], "float32")


@dataclass(frozen=True)
class Format:
    """The size and the channels that images are converted to. None keeps what they have."""

    size: tuple[int, int] | None = None
    channels: int | None = None

    @classmethod
    def checked(cls, image_size: Any, channels: Any) -> Self:
        channels = None if channels is None else positive_int("channels", channels)
        if image_size is None:
            return cls(None, channels)
        height, width = positive_ints("image_size", image_size, 2)
        if max(height, width) > MAX_SIDE:
            raise invalid("image_size", f"at most {MAX_SIDE} on a side", image_size)
        return cls((height, width), channels)

    def applied(self, images: Array, white: float, origin: object) -> Array:
        """Returns float32 from 0 to 1, with a channel axis."""
        images = images if images.ndim == 4 else images[..., None]
        size, channels = self.size or images.shape[1:3], self.channels or images.shape[3]
        if channels != images.shape[3] and {channels, images.shape[3]} != {1, 3}:
            raise ValueError(
                f"The images of '{origin}' have {images.shape[3]} channels, and cannot be given "
                f"{channels}. Only grey and RGB convert to each other."
            )
        if math.prod((len(images), *size, channels)) > MOST_VALUES:
            raise ValueError(
                f"The {len(images):,} images of '{origin}' would pass the limit of {MOST_VALUES:,} "
                f"values at a size of {size}. Lower {spelled('image_size')}."
            )
        if size != images.shape[1:3]:
            images = resized(images, size)
        return with_channels(np.divide(images, white, dtype="float32"), channels)


def check_declared_size(origin: object, shape: tuple[int, ...]) -> None:
    """Refuses a header before anything is unpacked or allocated for it."""
    if math.prod(shape) > MOST_VALUES:
        raise ValueError(
            f"'{origin}' is too large: its header gives the shape {shape}, and the limit is "
            f"{MOST_VALUES:,} values. If that is right, save the images as files in class "
            "folders, which are streamed."
        )


def with_channels(pixels: Array, channels: int) -> Array:
    """Turns grey into RGB or back."""
    if pixels.shape[-1] == channels:
        return pixels
    return np.repeat(pixels, 3, -1) if channels == 3 else np.minimum(pixels @ _LUMA, 1)


def resized(images: Array, size: tuple[int, ...]) -> Array:
    """Uses the filter that image files get."""
    from PIL import Image

    result = np.empty((len(images), *size, images.shape[3]), "float32")
    for row, channel in np.ndindex(len(images), images.shape[3]):
        plane = Image.fromarray(images[row, ..., channel].astype("float32"))
        result[row, ..., channel] = plane.resize((size[1], size[0]), Image.Resampling.BILINEAR)
    return result


def checked_images(images: Any) -> Array:
    images = np.asarray(images, "float32")
    if images.ndim != 4:
        raise ValueError(
            "`images` must have the shape (count, height, width, channels). Received: shape "
            f"{images.shape}. A grey image needs a last axis of size 1."
        )
    return np.asarray(images)
