"""The form in which every reader and generator returns its samples."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from keras_capsules._types import Array


@dataclass(frozen=True, eq=False)
class Dataset:
    """Labelled samples, split for training and testing.

    Attributes:
        name: The name, or the last part of the path, that the samples came from.
        class_names: What each label stands for.
        x_train: Images `(samples, height, width, channels)` or volumes with a depth too,
            float32 from 0 to 1; or texts, `(samples,)`.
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


def split_off_test(x: Array, y: Array) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """Returns training and test pairs, always split 80:20 in the same, stratified way."""
    from sklearn.model_selection import train_test_split

    x_train, x_test, y_train, y_test = train_test_split(
        x, y, test_size=0.2, stratify=y, random_state=0
    )
    return (x_train, y_train), (x_test, y_test)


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
