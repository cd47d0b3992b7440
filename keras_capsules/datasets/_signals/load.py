"""Labelled series as a data set."""

import math
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np

from keras_capsules._common.arguments import invalid, share_below_one, spelled, whole_number
from keras_capsules._common.types import Array
from keras_capsules.datasets._dataset import Dataset
from keras_capsules.datasets._images.pixels import MOST_VALUES
from keras_capsules.datasets._images.source import Source, by_field, class_order
from keras_capsules.datasets._images.splits import split_folders
from keras_capsules.datasets._signals.arrays import read_labelled_arrays
from keras_capsules.datasets._signals.checks import (
    warn_of_inner_zeros,
    warn_of_odd_channels,
    warn_of_wide_tables,
)
from keras_capsules.datasets._signals.table import SUFFIXES, Series, read_series
from keras_capsules.datasets._walk import files, plain_name, subfolders


@dataclass(frozen=True, eq=False)
class Signals(Dataset):
    """A `Dataset` of raw series, `(samples, steps, channels)`. `load_signals` gives it.

    Attributes:
        channel_names: The headings of the columns, or None if the data has none.
        mask_zero: True if lengths vary, and shorter series end in zeros. Pass it to the model.
    """

    channel_names: tuple[str, ...] | None = None
    mask_zero: bool = False


@dataclass(frozen=True)
class Layout:
    """The series that a model takes, as far as that is settled."""

    steps: int | None = None
    channels: int | None = None
    channel_names: Sequence[str] | None = None
    mask_zero: bool = False

    @classmethod
    def of(cls, series: Sequence[Series]) -> Self:
        """Goes by the majority, so that an error names the odd file."""
        lengths = {len(each.values) for each in series}
        ((channels, _),) = Counter(each.values.shape[1] for each in series).most_common(1)
        ((names, _),) = Counter(each.channel_names for each in series).most_common(1)
        return cls(max(lengths), channels, names, len(lengths) > 1)

    def stacked(self, series: Sequence[Series]) -> Array:
        """Returns `(samples, steps, channels)`, with more steps if a series is longer."""
        longest = max(series, key=lambda each: len(each.values))
        shape = (len(series), max(self.steps or 0, len(longest.values)), self.channels or 0)
        if math.prod(shape) > MOST_VALUES:
            raise ValueError(
                f"Padded to the {shape[1]:,} steps of '{longest.origin}', the series would pass "
                f"the limit of {MOST_VALUES:,} values. Cut long recordings into windows."
            )
        x = np.zeros(shape, "float32")
        for row, each in zip(x, series, strict=True):
            row[: len(each.values)] = self.fitted(each)
        return x

    def fitted(self, series: Series) -> Array:
        """Returns the values with their channels in order."""
        values, names = series.values, series.channel_names
        if len(values) + series.zeros_cut < (self.steps or 0) and not self.mask_zero:
            raise ValueError(
                f"'{series.origin}' has {len(values)} steps, and the model was trained on series "
                f"of {self.steps}. Record more, or train on series of several lengths."
            )
        if names and self.channel_names:
            have, wanted = (list(map(_comparable, each)) for each in (names, self.channel_names))
            if have != wanted and sorted(have) == sorted(set(wanted)):
                return values[:, [have.index(each) for each in wanted]]
            if have != wanted:
                raise ValueError(
                    f"'{series.origin}' has the channels {list(names)}, and must have "
                    f"{list(self.channel_names)}. Rename them, or choose with {spelled('columns')}."
                )
        if values.shape[1] != self.channels:
            raise ValueError(
                f"'{series.origin}' has {values.shape[1]} channel(s), and must have "
                f"{self.channels}. Give it a header, or choose with {spelled('columns')}."
            )
        return values


@dataclass(frozen=True)
class SignalSource(Source):
    layout: Layout = field(default_factory=Layout)
    sample_word = "series"

    def as_dataset(
        self, seed: int, validation_split: float = 0.0, *, group_duplicates: bool = False
    ) -> Signals:
        self._check_classes()
        splits = self._completed(self.splits, seed, validation_split)
        names = self.layout.channel_names
        return Signals(
            self.name,
            self.class_names,
            **by_field(splits),
            channel_names=tuple(names) if names else None,
            mask_zero=self.layout.mask_zero,
        )


def load_signals(
    path: str | os.PathLike[str],
    *,
    columns: str | int | Sequence[str | int] | None = None,
    validation_split: float = 0.0,
    seed: int = 0,
) -> Signals:
    """Loads labelled series as they are, without scaling, and pads shorter ones with zeros.

    Splits are found or made as in `load`.

    Args:
        path: A folder with a folder of CSV files for each class, with or without `train`, `val`
            and `test` above them. A file is one series, with a row for each step and a column for
            each channel. Or a `.npz` file with `x`, `(samples, steps, channels)`, and `y`, or with
            `x_train`, `y_train`, `x_test` and `y_test`. Its series may end in zeros or NaN.
        columns: The heading, or the number from 1, of each column that is a channel. None selects
            all but those with headings such as "time", "index" and "label".
        validation_split: The share of each class's training series to set aside.
        seed: Chooses the series that are set aside.

    Raises:
        ValueError: A value is missing, a row is ragged, or the files have different channels.

    Example:
        >>> np.savez("motions.npz", x=np.random.randn(20, 50, 3), y=["walk", "run"] * 10)
        >>> data = kc.datasets.load_signals("motions.npz")
        >>> data.x_train.shape, data.class_names
        ((16, 50, 3), ('run', 'walk'))
    """
    share, seed = share_below_one("validation_split", validation_split), whole_number("seed", seed)
    given = None if columns is None else [columns] if isinstance(columns, str | int) else columns
    return read_signals(path, list(map(str, given or ()))).as_dataset(seed, share)


def read_signals(
    name_or_path: str | os.PathLike[str],
    columns: Sequence[str] | None,
    layout: Layout | None = None,
) -> SignalSource:
    """`layout` is that of a trained model, if there is one."""
    path = Path(name_or_path).expanduser()
    if path.is_dir():
        folders = split_folders(path, is_table)
        found = {split: _read_classes(each, columns) for split, each in folders.items()}
    elif path.is_file() and path.suffix.lower() == ".npz" and not columns:
        found = read_labelled_arrays(path)
    else:
        allowed = "a folder with a folder of CSV files for each class"
        allowed += f", for {spelled('columns')}" if columns else ", or a .npz file"
        raise invalid("path", allowed, str(name_or_path))
    every = [series for each in found.values() for series, _ in each]
    is_new, layout = layout is None, layout or Layout.of(every)
    names = sorted({name for each in found.values() for _, name in each}, key=class_order)
    splits = {
        split: (
            layout.stacked([series for series, _ in each]),
            np.array([names.index(name) for _, name in each], "int32"),
        )
        for split, each in found.items()
    }
    if is_new:
        in_order = [layout.fitted(each) for each in every]
        warn_of_odd_channels(in_order, layout.channel_names, path)
        if path.is_dir():
            warn_of_wide_tables(in_order, path)
        if layout.mask_zero:
            warn_of_inner_zeros(in_order, path)
    return SignalSource(path, tuple(names), splits, layout=layout)


def is_table(path: Path) -> bool:
    is_a_note = path.stem.lower() in ("readme", "license", "licence", "notes")
    return path.suffix.lower() in SUFFIXES and not is_a_note


def _comparable(heading: str) -> str:
    return "".join(heading.casefold().replace("_", " ").split())


def _read_classes(folder: Path, columns: Sequence[str] | None) -> list[tuple[Series, str]]:
    if not (classes := subfolders(folder)):
        raise ValueError(
            f"'{folder}' must hold a folder of CSV files for each class. Received: no folders. "
            "Arrange them as walk/1.csv and run/2.csv, with one series in each file."
        )
    found = []
    for each in classes:
        if not (paths := list(filter(is_table, files(each)))):
            raise ValueError(
                f"The class folder '{each}' holds no CSV files. Add some, or remove it."
            )
        found += [(read_series(path, columns), plain_name(each)) for path in paths]
    return found
