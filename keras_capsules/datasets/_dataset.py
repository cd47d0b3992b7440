"""The form in which every reader returns its images."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from keras_capsules._types import Array


@dataclass(frozen=True, eq=False)
class Dataset:
    """Labelled images, split for training and testing.

    Attributes:
        name: The name, or the last part of the path, that the images came from.
        class_names: What each label stands for.
        x_train: `(samples, height, width, channels)`, float32 from 0 to 1.
        y_train: `(samples,)`, integers from 0.
        x_test: As `x_train`.
        y_test: As `y_train`.
    """

    name: str
    class_names: tuple[str, ...]
    x_train: Array = field(repr=False)
    y_train: Array = field(repr=False)
    x_test: Array = field(repr=False)
    y_test: Array = field(repr=False)

    @property
    def input_shape(self) -> tuple[int, ...]:
        return tuple(self.x_train.shape[1:])

    @property
    def num_classes(self) -> int:
        return len(self.class_names)


def from_arrays(
    name: str,
    train: tuple[Array, Array],
    test: tuple[Array, Array],
    *,
    white: int = 255,
    class_names: Sequence[str] | None = None,
) -> Dataset:
    """Scales (images, labels) pairs to 0..1, and numbers their classes from 0."""
    classes = np.unique(train[1])
    if unseen := np.setdiff1d(test[1], classes).tolist():
        raise ValueError(
            f"The test labels of '{name}' include {unseen[:10]}, which no training image "
            "has. Check that the training and test files belong together."
        )
    if len(classes) < 2:
        raise ValueError(
            f"'{name}' must have at least two classes. Received: only {classes.tolist()}."
        )

    def scaled(images: Array) -> Array:
        with_channels = images if images.ndim == 4 else images[..., None]
        pixels: Array = np.divide(with_channels, white, dtype="float32")
        return pixels

    def numbered(labels: Array) -> Array:
        return np.searchsorted(classes, labels.ravel()).astype("int32")

    return Dataset(
        name,
        tuple(class_names[each] if class_names else str(each) for each in classes),
        scaled(train[0]),
        numbered(train[1]),
        scaled(test[0]),
        numbered(test[1]),
    )
