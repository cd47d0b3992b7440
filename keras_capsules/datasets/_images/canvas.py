"""Places images at random on a larger blank one."""

from typing import Any

import numpy as np

from keras_capsules._common.arguments import invalid, positive_int
from keras_capsules._common.types import Array
from keras_capsules.datasets._images.pixels import checked_images


def on_canvas(images: Any, size: int, *, seed: int = 0) -> Array:
    """Puts each of `(count, height, width, channels)` images, whole, somewhere on a black square.

    Example:
        >>> kc.datasets.on_canvas(np.ones((5, 28, 28, 1)), 40).shape
        (5, 40, 40, 1)
    """
    images = checked_images(images)
    if positive_int("size", size) < (longer := max(images.shape[1:3])):
        raise invalid("size", f"at least the images' longer side, {longer}", size)
    return placed(images, (size, size), np.random.default_rng(seed))


def placed(images: Array, size: tuple[int, int], rng: np.random.Generator) -> Array:
    count, height, width, channels = images.shape
    corners = rng.integers([size[0] - height + 1, size[1] - width + 1], size=(count, 2))
    canvases = np.zeros((count, *size, channels), images.dtype)
    for canvas, image, (top, left) in zip(canvases, images, corners, strict=True):
        canvas[top : top + height, left : left + width] = image
    return canvases
