"""Generates pairs of images with the transformation between them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_capsules._common.arguments import number, positive_int
from keras_capsules._common.types import Array
from keras_capsules.datasets._images.pixels import checked_images


@dataclass(frozen=True, eq=False)
class Pairs:
    """Training data for a `TransformingAutoencoder`, as in `model.fit(pairs.x, pairs.y)`.

    Attributes:
        images: `(count, height, width, channels)`.
        transformations: `(count, 2)` or `(count, 3, 3)`. x runs rightwards and y downwards.
        targets: The images after the transformations.
    """

    images: Array
    transformations: Array
    targets: Array

    @property
    def x(self) -> list[Array]:
        return [self.images, self.transformations]

    @property
    def y(self) -> Array:
        return self.targets


def shifted_pairs(images: Any, *, max_shift: int = 2, seed: int = 0) -> Pairs:
    """Moves each image twice by whole pixels. What leaves the frame is lost, and zeros come in.

    The input is moved too, since poses would otherwise learn to be constant.

    Args:
        images: `(count, height, width, channels)`.
        max_shift: The furthest that either copy moves along an axis, in pixels.
        seed: Give each epoch its own.

    Returns:
        Pairs whose transformations are `(dx, dy)`, from the first copy to the second.

    Example:
        >>> kc.datasets.shifted_pairs(np.ones((5, 8, 8, 1))).transformations.shape
        (5, 2)
    """
    images, reach = checked_images(images), positive_int("max_shift", max_shift)
    count, height, width, _ = images.shape
    offsets = np.random.default_rng(seed).integers(-reach, reach + 1, (2, count, 2))
    padded = np.pad(images, [(0, 0), (reach, reach), (reach, reach), (0, 0)])
    views = np.lib.stride_tricks.sliding_window_view(padded, (height, width), (1, 2))
    first, second = (
        np.moveaxis(views[np.arange(count), reach - dy, reach - dx], 1, 3)
        for dx, dy in np.swapaxes(offsets, 1, 2)
    )
    return Pairs(first, (offsets[1] - offsets[0]).astype("float32"), second)


def warped_pairs(
    images: Any, *, distortion: float = 0.1, max_shift: float = 2.0, seed: int = 0
) -> Pairs:
    """Gives each image two random affine warps, sampled bilinearly with zeros outside.

    Args:
        images: `(count, height, width, channels)`.
        distortion: The deviation of a warp's 2x2 block from the identity, at most 0.25.
        max_shift: The furthest that a warp moves the centre along an axis, in pixels.
        seed: Give each epoch its own.

    Returns:
        Pairs whose matrices take the column `(x, y, 1)` of a point in the first copy to that
        in the second. The origin is the centre, and the unit is half the longer side.

    Example:
        >>> kc.datasets.warped_pairs(np.ones((5, 8, 8, 1))).transformations.shape
        (5, 3, 3)
    """
    images, rng = checked_images(images), np.random.default_rng(seed)
    shift = number("max_shift", max_shift) / (max(images.shape[1:3]) / 2)
    warps = np.tile(np.eye(3), (2, len(images), 1, 1))
    # The noise is clipped, since a rare large value would make the warp singular.
    noise = rng.normal(0, number("distortion", distortion, 0, 0.25), (2, len(images), 2, 2))
    warps[..., :2, :2] += noise.clip(-0.4, 0.4)
    warps[..., :2, 2] = rng.uniform(-shift, shift, (2, len(images), 2))
    between = (warps[1] @ np.linalg.inv(warps[0])).astype("float32")
    return Pairs(warp(images, warps[0]), between, warp(images, warps[1]))


def warp(images: Array, matrices: Array) -> Array:
    """Moves the point u of each image to T u, in the frame of `warped_pairs`."""
    from scipy.ndimage import affine_transform

    height, width = images.shape[1:3]
    unit = max(height, width) / 2
    to_indices = np.array([[0, unit, (height - 1) / 2], [unit, 0, (width - 1) / 2], [0, 0, 1]])
    lookups = np.linalg.inv(to_indices @ matrices @ np.linalg.inv(to_indices))
    warped = np.empty_like(images)
    for sample, channel in np.ndindex(len(images), images.shape[3]):
        lookup = lookups[sample]
        warped[sample, ..., channel] = affine_transform(
            images[sample, ..., channel],
            lookup[:2, :2],
            lookup[:2, 2],
            order=1,
            mode="grid-constant",
        )
    return warped
