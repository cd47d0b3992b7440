"""Generates images of two overlapping objects."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_capsules._common.arguments import positive_int, whole_number
from keras_capsules._common.types import Array
from keras_capsules.datasets._images.canvas import placed
from keras_capsules.datasets._images.pixels import checked_images


@dataclass(frozen=True, eq=False)
class Overlaps:
    """Training data for a `CapsuleClassifier`, as in `model.fit(overlaps.x, overlaps.y)`.

    Attributes:
        images: `(count, height, width, channels)`.
        labels: `(count, 2)`, the two different classes in each.
        objects: `(count, 2, height, width, channels)`, each object alone and in its place.
    """

    images: Array
    labels: Array
    objects: Array

    @property
    def x(self) -> Array:
        return self.images

    @property
    def y(self) -> dict[str, Array]:
        return {"labels": self.labels, "objects": self.objects}

    def multi_hot(self, num_classes: int) -> Array:
        """Returns the labels as `(count, num_classes)`, for any other model."""
        return np.asarray(np.eye(num_classes, dtype="float32")[self.labels].sum(1))


def multi_mnist(
    images: Any, labels: Any, *, count: int | None = None, max_shift: int = 4, seed: int = 0
) -> Overlaps:
    """Lays each image over one of another class, as MultiMNIST does with digits.

    Both are shifted apart on a frame that is `2 * max_shift` larger, added, and clipped at 1.
    Make training and test sets from separate splits.

    Args:
        images: `(samples, height, width, channels)`, from 0 to 1, bright on black.
        labels: `(samples,)`, integers.
        count: The number of pairs. None gives one for each image.
        max_shift: The furthest that an object moves along an axis, in pixels.
        seed: Give each epoch its own.

    Example:
        >>> kc.datasets.multi_mnist(np.zeros((6, 28, 28, 1)), np.arange(6)).objects.shape
        (6, 2, 36, 36, 1)

    Reference:
        Sabour, Frosst and Hinton, "Dynamic Routing Between Capsules", 2017.
    """
    images, labels = checked_images(images), np.asarray(labels)
    _check(images, labels)
    count = len(images) if count is None else positive_int("count", count)
    margin, rng = 2 * whole_number("max_shift", max_shift), np.random.default_rng(seed)
    first = np.resize(rng.permutation(len(images)), count)
    # With the images sorted by class, a partner is any image outside the first image's block.
    order = labels.argsort()
    start, stop = (labels[order].searchsorted(labels[first], side) for side in ("left", "right"))
    second = order[(stop + rng.integers(len(images) - (stop - start))) % len(images)]
    rows = np.stack([first, second], 1)
    size = images.shape[1] + margin, images.shape[2] + margin
    objects = placed(images[rows.ravel()], size, rng).reshape(count, 2, *size, -1)
    return Overlaps(objects.sum(1).clip(max=1), labels[rows].astype("int32"), objects)


def _check(images: Array, labels: Array) -> None:
    if labels.shape != images.shape[:1] or labels.dtype.kind not in "iu":
        raise ValueError(
            f"`labels` must be one integer for each of the {len(images)} images. Received: "
            f"{labels.dtype} of shape {labels.shape}."
        )
    if len(classes := np.unique(labels)) < 2:
        raise ValueError(f"`labels` must have at least two classes. Received: {classes.tolist()}.")
    if images.max() > 1.01:
        raise ValueError(
            f"`images` must be from 0 to 1. Received: values up to {images.max():g}. Pass "
            "`images / 255`."
        )
