"""The form in which every reader and generator returns its samples."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from keras_capsules._common.arguments import boolean, invalid, one_of, positive_int
from keras_capsules._common.types import Array
from keras_capsules.datasets._pipeline.augment import checked_changes
from keras_capsules.datasets._pipeline.batches import Epochs, in_order

SPLITS = ("train", "val", "test")


@dataclass(frozen=True, eq=False)
class Dataset:
    """Labelled samples, split for training and testing.

    Attributes:
        name: The name, or the last part of the path, that the samples came from.
        class_names: What each label stands for.
        x_train: Images `(samples, height, width, channels)` or volumes with a depth too,
            float32 from 0 to 1; or texts, `(samples,)`. A folder's images are `ImageFiles`.
        y_train: `(samples,)`, integers from 0. For images with several labels, `(samples, classes)`
            of zeros and ones.
        x_test: As `x_train`.
        y_test: As `y_train`.
        x_val: As `x_train`, or None if there is no validation split.
        y_val: As `y_train`, or None likewise.
    """

    name: str
    class_names: tuple[str, ...]
    x_train: Any = field(repr=False)
    y_train: Array = field(repr=False)
    x_test: Any = field(repr=False)
    y_test: Array = field(repr=False)
    x_val: Any = field(default=None, repr=False)
    y_val: Any = field(default=None, repr=False)

    @property
    def input_shape(self) -> tuple[int, ...]:
        return tuple(self.x_train.shape[1:])

    @property
    def num_classes(self) -> int:
        return len(self.class_names)

    def batches(
        self,
        split: str = "train",
        *,
        batch_size: int = 64,
        augment: bool | str | Collection[str] = False,
        balance: bool = False,
        drop_remainder: bool = False,
        seed: int = 0,
    ) -> Any:
        """Returns a stream of `(x, y)` for `fit`, which reads one batch at a time.

        It is a `tf.data.Dataset` on TensorFlow, and a `keras.utils.PyDataset` on other backends.

        Args:
            split: `"train"` is shuffled anew for each epoch. `"val"` and `"test"` keep their order.
            batch_size: The number of samples in a batch.
            augment: Random changes to training images: any of `"shift"`, `"rotate"`, `"zoom"`,
                `"flip"`, `"brightness"`, `"pixel_shift"`, `"crop"`, `"contrast"` and
                `"resize_filter"`, or True for the first three.
            balance: Fill each training epoch with all classes alike, by repeating rare ones.
            drop_remainder: Leave out a short last batch, as training on several replicas should.
            seed: Of the order and the changes.

        Example:
            >>> data = kc.datasets.load("digits")
            >>> x, y = next(iter(data.batches(batch_size=32, augment="shift")))
            >>> tuple(x.shape)
            (32, 8, 8, 1)
        """
        one_of("split", split, SPLITS)
        x, y = getattr(self, f"x_{split}"), getattr(self, f"y_{split}")
        if x is None:
            fix = "Pass `validation_split` to `load`."
            raise invalid("split", f"one that '{self.name}' has", split, fix)
        batch_size = positive_int("batch_size", batch_size)
        dropping, balance = boolean("drop_remainder", drop_remainder), boolean("balance", balance)
        if split == "train":
            changes = checked_changes(augment, np.shape(x))
            return Epochs(x, y, batch_size, dropping, changes, balance, seed).batches()
        if augment or balance:
            raise invalid("split", "'train' with `augment` or `balance`", split)
        return in_order((x, y), batch_size, dropping)


def split_off_test(x: Array, y: Array) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """Returns training and test pairs, always split 80:20 in the same, stratified way."""
    from sklearn.model_selection import train_test_split

    x_train, x_test, y_train, y_test = train_test_split(
        x, y, test_size=0.2, stratify=y, random_state=0
    )
    return (x_train, y_train), (x_test, y_test)
