"""Reads the usual forms of images and labels in arrays, and refuses to guess at the others."""

import unicodedata
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from keras_capsules._common.types import Array

_MAX_CHANNELS = 4
# Interpolation overshoots by up to this share of the range.
_OVERSHOOT = 0.02
# Floats whose maximum lies between 1 and this value are on neither the 0..1 nor the 0..255 scale.
_MIN_WHITE_LEVEL = 8
_IF_SIGNALS = "For sensor signals, use `train --task signal` or `kc.datasets.load_signals`."


def as_images(array: Array, origin: str) -> Array:
    """Returns `(count, height, width, channels)`."""
    if array.dtype.kind not in "biuf" or not array.size:
        raise ValueError(
            f"The images {origin} must be numbers, at least one. Received: {array.dtype} of "
            f"shape {array.shape}."
        )
    short = [size <= _MAX_CHANNELS for size in array.shape[1:]]
    if short == [False, False]:
        return array[..., None]
    if short == [False, False, True]:
        return array
    if short == [True, False, False]:
        return np.moveaxis(array, 1, 3)
    raise ValueError(
        f"The shape of the images {origin} is ambiguous: {array.shape}. Reshape them to (count, "
        f"height, width, channels), with at most {_MAX_CHANNELS} channels and longer sides. "
        f"{_IF_SIGNALS}"
    )


def white_level(splits: Sequence[Array], path: Path) -> float:
    """Returns the value that stands for white, which must be the same in all splits."""
    levels = set()
    for images in splits:
        least, most = float(images.min()), float(images.max())
        is_float = images.dtype.kind == "f"
        slack = _OVERSHOOT if is_float else 0
        allowed = [65535] if images.dtype.name == "uint16" else [1, 255]
        level = next((x for x in allowed if -slack * x <= least <= most <= (1 + slack) * x), None)
        if level is None or (is_float and level > 1 and most < _MIN_WHITE_LEVEL):
            raise ValueError(
                f"The scale of the pixels in '{path}' is ambiguous. They must be from 0 to 1, from "
                f"0 to 255, or uint16. Received: {images.dtype} from {least:g} to "
                f"{most:g}. Rescale them. {_IF_SIGNALS}"
            )
        levels.add(level)
    if len(levels) > 1:
        raise ValueError(
            f"The splits in '{path}' must have pixels on one scale. Received: one up to "
            f"{min(levels)} and one up to {max(levels)}. Rescale one."
        )
    return max(levels)


def as_labels(array: Array, origin: str, sample: str = "image") -> tuple[Array, int | None]:
    """Returns integers or strings, `(count,)`, and the width of one-hot rows."""
    is_numeric = array.dtype.kind in "biuf"
    if array.ndim == 2 and 1 in array.shape:
        array = array.ravel()
    if array.ndim == 2 and is_numeric:
        if (is_one_hot := ((array == 1).sum(1) == 1) & ((array != 0).sum(1) == 1)).all():
            return array.argmax(1), array.shape[1]
        cause = f"shape {array.shape}, where row {is_one_hot.argmin()} is not one-hot"
    elif array.ndim == 1 and array.dtype.kind in "SU":
        return np.array(_texts(array), str), None
    elif array.ndim == 1 and is_numeric:
        if (is_whole := np.isfinite(array) & (array == np.floor(array.astype("float64")))).all():
            return array.astype("int64"), None
        cause = f"{array[is_whole.argmin()]:g} for {sample} {is_whole.argmin()}"
    else:
        cause = f"{array.dtype} of shape {array.shape}"
    raise ValueError(
        f"The labels {origin} are ambiguous. They must give each {sample} one class, as a whole "
        f"number, a string or a one-hot row. Received: {cause}."
    )


def names_by_label(
    names: Array, labels: Array, one_hot_width: int | None, path: Path
) -> dict[Any, str] | None:
    if labels.dtype.kind == "U":
        return None
    texts, least, most = _texts(names.ravel()), labels.min(), labels.max()
    received = f"Received: {texts[:10]} for labels from {least} to {most}."
    first = int(one_hot_width is None and most == len(texts))
    is_one_each = len(set(texts)) == len(texts) == (one_hot_width or len(texts))
    if not (is_one_each and first <= least and most < len(texts) + first):
        raise ValueError(
            f"The class names in '{path}' must be one different name for each label, counted from "
            f"0 or 1. {received}"
        )
    if one_hot_width is None and 0 < least <= most < len(texts):
        doubt = (
            f"It is ambiguous whether the labels in '{path}' count from 0 or from 1. {received} "
            "Save the labels as names, as in `y=np.array(class_names)[y]`, or `[y - 1]`."
        )
        if least == 1:
            raise ValueError(doubt)
        warnings.warn(f"{doubt} They are taken to count from 0.", stacklevel=2)
    return dict(enumerate(texts, first))


def _texts(array: Array) -> list[str]:
    texts = (
        each.decode(errors="backslashreplace") if isinstance(each, bytes) else str(each)
        for each in array.tolist()
    )
    return [unicodedata.normalize("NFC", each).strip() for each in texts]
