"""Labelled images as they are stored, and the splits that are made of them."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from keras_capsules._common.types import Array
from keras_capsules.datasets._dataset import Dataset
from keras_capsules.datasets._images.copies import Sample, warn_of_copies
from keras_capsules.datasets._images.image_files import ImageFiles, chosen_rows
from keras_capsules.datasets._images.pixels import Format

Labelled = tuple[Any, Array]

_TEST_SHARE = 0.2
_IMAGES_LOOKED_AT = 16
_MIN_CONTRAST = 0.02
# What 4095, the top of 12 bits, comes to in a 16-bit file.
_TOP_OF_12_BITS = 16 / 255


@dataclass(frozen=True)
class Source:
    """What a reader found.

    Attributes:
        origin: A name or a path.
        class_names: Of the classes in any split.
        splits: Images and class numbers under `"train"`, `"val"` and `"test"`, as far as the
            source has those. Unsplit images count as `"train"`.
    """

    origin: str | Path
    class_names: tuple[str, ...]
    splits: Mapping[str, Labelled]

    @classmethod
    def from_arrays(
        cls,
        origin: str | Path,
        splits: Mapping[str, Labelled],
        form: Format,
        *,
        white: float = 255,
        names: Mapping[Any, str] | Sequence[str] | None = None,
    ) -> Self:
        """Scales images to 0..1, and numbers their classes from 0. `names` is by label."""
        if len(shapes := {x.shape[1:] for x, _ in splits.values()}) > 1:
            raise ValueError(
                f"The images in the splits of '{origin}' must have one size. "
                f"Received: {' and '.join(map(str, sorted(shapes)))}."
            )
        classes = np.unique(np.concatenate([y.ravel() for _, y in splits.values()]))
        labels = sorted(classes.tolist(), key=class_order)
        numbers = np.argsort(np.searchsorted(classes, labels)).astype("int32")
        return cls(
            origin,
            tuple(names[each] if names else str(each) for each in labels),
            {
                split: (form.applied(x, white, origin), numbers[classes.searchsorted(y.ravel())])
                for split, (x, y) in splits.items()
            },
        )

    def as_dataset(self, seed: int, validation_split: float = 0.0) -> Dataset:
        """Makes the splits that are missing."""
        self._check_classes()
        self._warn_if_blank()
        splits = self._completed(self.splits, seed, validation_split)
        warn_of_copies(self._own_samples(splits, seed, validation_split))
        name = self.origin.resolve().name if isinstance(self.origin, Path) else self.origin
        val = splits.get("val", (None, None))
        return Dataset(name, self.class_names, *splits["train"], *splits["test"], *val)

    def _check_classes(self) -> None:
        if "train" not in self.splits:
            raise ValueError(
                f"'{self.origin}' must have training images. Received: only "
                f"{' and '.join(self.splits)} images."
            )
        if len(self.class_names) < 2:
            raise ValueError(
                f"'{self.origin}' must have at least two classes. Received: only "
                f"{self.class_names[0]!r}. Add images of another class."
            )
        counts = np.bincount(self.splits["train"][1], minlength=len(self.class_names))
        if unseen := [self.class_names[each] for each in np.flatnonzero(counts == 0)]:
            raise ValueError(
                f"The test or validation classes of '{self.origin}' include {unseen[:10]}, which "
                "no training image has. Check the spelling, and that the splits belong together."
            )

    def _warn_if_blank(self) -> None:
        x, _ = self.splits["train"]
        sample = x[np.linspace(0, len(x) - 1, _IMAGES_LOOKED_AT).astype(int)]
        if np.ptp(sample) < _MIN_CONTRAST or sample.max() <= _TOP_OF_12_BITS:
            warnings.warn(
                f"The images of '{self.origin}' are nearly blank, with pixels from "
                f"{sample.min():.3f} to {sample.max():.3f}. 16-bit values count up to 65535, even "
                "if the camera fills only 12 of the bits, and transparency becomes white. Rescale "
                "them, or give them a background.",
                stacklevel=2,
            )

    def _completed(
        self, given: Mapping[str, Labelled], seed: int, validation_split: float
    ) -> dict[str, Labelled]:
        splits = dict(given)
        if "test" not in splits and "val" in splits:
            splits["test"] = splits.pop("val")
        if "test" not in splits:
            splits["train"], splits["test"] = self._divided(splits["train"], _TEST_SHARE, seed)
        if validation_split and "val" not in splits:
            splits["train"], splits["val"] = self._divided(splits["train"], validation_split, seed)
        return splits

    def _own_samples(
        self, splits: Mapping[str, Labelled], seed: int, validation_split: float
    ) -> Iterator[Sample]:
        """Lists the samples to check for copies. Users cannot mend a published set's."""
        if isinstance(splits["train"][0], ImageFiles):
            for split, (x, y) in splits.items():
                for path, label in zip(x.paths, y.tolist(), strict=True):
                    yield Sample(str(path), path, split, label)
        elif Path(self.origin).suffix.lower() == ".npz":
            # Splitting the row numbers likewise tells where each image is in the file.
            numbers = {split: (np.arange(len(y)), y) for split, (_, y) in self.splits.items()}
            for split, (rows, y) in self._completed(numbers, seed, validation_split).items():
                for image, row, label in zip(splits[split][0], rows, y.tolist(), strict=True):
                    yield Sample(f"image {row}", image.tobytes(), split, label)

    def _divided(self, labelled: Labelled, share: float, seed: int) -> list[Labelled]:
        """Sets aside `share` of each class. Both parts get at least one image of each."""
        from sklearn.model_selection import train_test_split

        (x, y), parts = labelled, []
        # Each class has its own seed, so that adding a file changes no other class's split.
        for label, name in enumerate(self.class_names):
            if len(rows := np.flatnonzero(y == label)) < 2:
                raise ValueError(
                    f"The class {name!r} of '{self.origin}' has one image to train on, so none "
                    "can be set aside. Add images, or remove the class."
                )
            aside = min(max(1, round(share * len(rows))), len(rows) - 1)
            parts.append(train_test_split(rows, test_size=aside, random_state=seed + label))
        rng = np.random.default_rng(seed)
        orders = [rng.permutation(np.concatenate(each)) for each in zip(*parts, strict=True)]
        return [(chosen_rows(x, rows), y[rows]) for rows in orders]


def class_order(label: Any) -> tuple[bool, int, str]:
    """Puts 2 before 10, whether a label is a number or a folder's name."""
    text = str(label)
    is_number = text.removeprefix("-").isdecimal()
    return not is_number, int(text) if is_number else 0, text
