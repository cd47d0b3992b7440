"""What all plots share: figures, images of any shape, and labels in any script."""

from __future__ import annotations

import textwrap
import unicodedata
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_capsules._common.arguments import positive_int
from keras_capsules._common.labels import checked_names
from keras_capsules._common.text import printable
from keras_capsules._common.types import Array, could_match

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_LABEL_LENGTH = 20
_LABEL_COLUMNS = 14
# Matplotlib's own font has no Chinese, Japanese or Korean. These come with the usual systems.
_FALLBACK_FONTS = (
    "Noto Sans CJK SC", "Noto Sans CJK JP", "WenQuanYi Micro Hei", "Microsoft YaHei",
    "PingFang SC", "Hiragino Sans GB", "Arial Unicode MS",
)  # fmt: skip


def new_figure(width: float, height: float) -> Figure:
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


def image_grid(rows: int, columns: int, shape: Sequence[int]) -> tuple[Figure, Any]:
    """Returns bare axes, `(rows, columns)`, that suit images of `shape`."""
    width, height = tile_inches(shape, 1.2)
    figure = new_figure(columns * max(width, 1.2) + 1.2, rows * (height + 0.4) + 0.4)
    grid = figure.subplots(rows, columns, squeeze=False)
    for axes in grid.flat:
        axes.set(xticks=[], yticks=[])
    return figure, grid


def tile_inches(shape: Sequence[int], side: float) -> tuple[float, float]:
    """Returns a width and height with about the area of a square of `side`."""
    stretch = float(np.clip(np.sqrt(shape[1] / shape[0]), 0.5, 2))
    return side * stretch, side / stretch


def as_rgb(images: Array, limits: Sequence[float] = (0, 1)) -> Array:
    """Shows the mean of the channels, unless they are red, green and blue."""
    if images.shape[-1] != 3:
        images = images.mean(-1, keepdims=True).repeat(3, -1)
    return np.asarray((images - limits[0]) / (limits[1] - limits[0])).clip(0, 1)


def pixel_limits(model: Any, images: Array) -> Sequence[float]:
    limits = min(0.0, float(images.min())), max(1.0, float(images.max()))
    return getattr(model, "pixel_range", None) or limits


def first_images(x: Any, count: int, model: Any) -> Array:
    shape, wanted = np.shape(x), tuple(model.input_shape[1:])
    if len(shape) != 4 or not shape[0] or not could_match(shape[1:], wanted):
        raise ValueError(
            "`x` must be images, (count, height, width, channels), for a model that takes "
            f"{model.input_shape}. Received: shape {shape}. For one image, pass `x[i : i + 1]`."
        )
    return np.asarray(x[: positive_int("count", count)], "float32")


def class_labels(names: Any, count: int, model: Any = None) -> list[str]:
    names = getattr(model, "class_names", None) if names is None else names
    texts = map(printable, range(count) if names is None else checked_names(names, count))
    # Keep both ends of a long name, since that is where names tend to differ.
    half = _MAX_LABEL_LENGTH // 2
    return [x if len(x) <= _MAX_LABEL_LENGTH else f"{x[:half]}…{x[1 - half :]}" for x in texts]


def wrapped(label: str) -> str:
    """Keeps a label as narrow as a small image. A Chinese character takes the room of two."""
    is_wide = any(unicodedata.east_asian_width(each) == "W" for each in label)
    return textwrap.fill(label, _LABEL_COLUMNS // 2 if is_wide else _LABEL_COLUMNS)


def as_text(size: float = 9) -> dict[str, Any]:
    """Returns the options for a user's text, in which a dollar sign starts no formula."""
    from matplotlib import font_manager, rcParams

    installed = set(font_manager.get_font_names())
    family = [*rcParams["font.family"], *(each for each in _FALLBACK_FONTS if each in installed)]
    return {"parse_math": False, "usetex": False, "fontfamily": family, "fontsize": size}
