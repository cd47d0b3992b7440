"""Series in a NumPy file."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np

from keras_capsules._common.series import check_series
from keras_capsules._common.types import Array
from keras_capsules.datasets._images.arrays import as_labels, names_by_label
from keras_capsules.datasets._images.npz import Archive, roles
from keras_capsules.datasets._signals.table import Series

_NAMES_KEY = "channel_names"


def read_labelled_arrays(path: Path) -> dict[str, list[tuple[Series, str]]]:
    """Returns each split's series, with the names of their classes."""
    archive = Archive(path)
    keys = roles({key: x for key, x in archive.shapes.items() if key != _NAMES_KEY}, path, "series")
    labels = {
        split: as_labels(archive.read(key), f"'{key}' in '{path}'", "series")
        for split, key in keys["labels"].items()
    }
    if len({(width, y.dtype.kind) for y, width in labels.values()}) > 1:
        raise ValueError(f"The labels in '{path}' must have one form in all splits. Convert them.")
    names = None
    if keys["names"]:
        every, widths = zip(*labels.values(), strict=True)
        given = archive.read(keys["names"].popitem()[1])
        names = names_by_label(given, np.concatenate(every), widths[0], path)
    shapes = {key: archive.shapes[key] for key in keys["images"].values()}
    if len({each[2:] or (1,) for each in shapes.values()}) > 1:
        raise ValueError(f"All splits in '{path}' must have the same channels. Received: {shapes}.")
    splits = {}
    for split, key in keys["images"].items():
        series, y = series_in(archive, key), labels[split][0].tolist()
        if len(series) != len(y):
            raise ValueError(
                f"'{path}' must have a label for each series. Received: {len(series)} series in "
                f"'{key}', and {len(y)} labels."
            )
        splits[split] = [(x, names[n] if names else str(n)) for x, n in zip(series, y, strict=True)]
    return splits


def read_unlabelled_arrays(path: Path) -> list[Series]:
    archive = Archive(path)
    if len(keys := [key for key, shape in archive.shapes.items() if len(shape) > 1]) != 1:
        raise ValueError(
            f"'{path}' must hold one array of series, (samples, steps, channels). Received: "
            f"{archive.shapes}. For labelled splits, use `keras-capsules evaluate`."
        )
    return series_in(archive, keys[0])


def series_in(archive: Archive, key: str) -> list[Series]:
    """Cuts off padding: the last steps of a series, if they are all NaN or all zero."""
    x, name = archive.read(key), f"'{key}' in '{archive.path}'"
    x = x[..., None] if x.ndim == 2 else x
    is_padding = np.zeros(x.shape[:2], bool)
    if x.ndim == 3 and x.dtype.kind == "f":
        is_padding = _at_the_end(np.isnan(x).all(2))
        # A series of nothing but NaN is missing, and must be named.
        is_padding &= ~is_padding[:, :1]
        x = np.where(is_padding[..., None], 0, x)
    check_series(x, name, (None, None))
    if not x.size:
        raise ValueError(f"{name} must hold at least one value. Received: shape {x.shape}.")
    if x.shape[2] > x.shape[1]:
        warnings.warn(
            f"{name} is read as (samples, steps, channels), though it then has {x.shape[2]} "
            f"channels and just {x.shape[1]} steps. If steps come last, save `x.swapaxes(1, 2)`.",
            stacklevel=2,
        )
    names = None
    if _NAMES_KEY in archive.shapes:
        names = tuple(archive.read(_NAMES_KEY).astype(str).ravel().tolist())
        if len(names) != x.shape[2]:
            raise ValueError(f"{name} has {x.shape[2]} channels, but {_NAMES_KEY} has {names}.")
    ends_in_zeros = not is_padding.any()
    if ends_in_zeros:
        is_padding = _zero_padding(x)
    return [
        Series(
            f"{archive.path}[{row}]",
            each[:length].astype("float32"),
            names,
            zeros_cut=(len(each) - length) * ends_in_zeros,
        )
        for row, (each, length) in enumerate(zip(x, (~is_padding).sum(1).clip(1), strict=True))
    ]


def _zero_padding(x: Array) -> Array:
    """Where zeros are common inside the series too, as in counts or events, they are values."""
    is_zero = ~x.any(2)
    is_last = _at_the_end(is_zero)
    # A single zero at the end of a few series is chance.
    is_padded = is_last.sum() > (is_zero & ~is_last).sum() and is_last.sum(1).max() > 1
    return np.asarray(is_last & is_padded)


def _at_the_end(flags: Any) -> Array:
    """Keeps the run of True with which each row ends."""
    return np.asarray(np.logical_and.accumulate(flags[:, ::-1], 1)[:, ::-1])
