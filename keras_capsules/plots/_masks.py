"""Masks, laid over their images."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_capsules._common.types import Array
from keras_capsules.plots._drawing import as_rgb, as_text, class_labels, new_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LONGEST_SIDE = 640
_OPACITY = 0.6
_VOID = 255
_PANEL_INCHES = 3.0
_MOST_IN_LEGEND, _LEGEND_COLUMNS = 24, 6


def overlays(
    images: Any,
    y_true: Any = None,
    y_pred: Any = None,
    *,
    class_names: Sequence[Any] | None = None,
    titles: Sequence[Any] | None = None,
) -> Figure:
    """Shows each image plain, under its true mask, and under its predicted one.

    Args:
        images: Each `(height, width, channels)`, from 0 to 1. Their sizes may differ.
        y_true: A mask of class numbers for each, or None. Pixels of 255 stay uncoloured.
        y_pred: Likewise, or scores, `(height, width, classes)`.
        class_names: For the legend. Of two classes, the first stays uncoloured as the background.
        titles: One for each image.

    Example:
        >>> masks = np.eye(16, dtype=int)[None]
        >>> kc.plots.overlays(np.random.rand(1, 16, 16, 3), masks, masks).savefig("overlays.png")
    """
    from matplotlib.patches import Patch

    columns = {"true": y_true, "predicted": y_pred}
    columns = {name: masks for name, masks in columns.items() if masks is not None}
    sizes = [[tuple(np.shape(x))[:2] for x in each] for each in (images, *columns.values())]
    if not len(images) or any(each != sizes[0] or len(each[0]) != 2 for each in sizes):
        raise ValueError(
            "`images` must be one or more images, each with masks of its height and width. "
            f"Received: the sizes {' and '.join(str(each[:3]) for each in sizes)}."
        )
    columns = {name: [_as_classes(_small(x)) for x in masks] for name, masks in columns.items()}
    highest = (int(x[x != _VOID].max(initial=1)) for masks in columns.values() for x in masks)
    count = 1 + max(highest, default=1) if class_names is None else len(class_names)
    colours, first = class_colours(count), int(count == 2)

    aspect = float(np.clip(sizes[0][0][0] / sizes[0][0][1], 0.3, 2))
    width = _PANEL_INCHES * (1 + len(columns))
    figure = new_figure(width, len(images) * (_PANEL_INCHES * aspect + 0.3) + 0.6)
    grid = figure.subplots(len(images), 1 + len(columns), squeeze=False)
    names = [""] * len(images) if titles is None else class_labels(titles, len(images))
    for row, (image, title) in enumerate(zip(images, names, strict=True)):
        plain = as_rgb(np.atleast_3d(_small(image)))
        panels = [(title, plain)]
        for name, masks in columns.items():
            is_class = ((masks[row] >= first) & (masks[row] < count))[..., None]
            tint = colours[masks[row].clip(0, count - 1)]
            panels.append((name, plain + _OPACITY * is_class * (tint - plain)))
        for axes, (name, picture) in zip(grid[row], panels, strict=True):
            axes.imshow(picture)
            axes.set_axis_off()
            axes.set_title(name, **as_text())
    shown = range(first, min(count, _MOST_IN_LEGEND))
    labels = class_labels(class_names, count)
    legend = figure.legend(
        [Patch(color=colours[each]) for each in shown],
        [labels[each] for each in shown],
        loc="outside lower center",
        ncols=_LEGEND_COLUMNS,
        frameon=False,
    )
    for text in legend.get_texts():
        text.set(**as_text())
    return figure


def class_colours(count: int) -> Array:
    """Returns `(count, 3)`, from 0 to 1."""
    from matplotlib import colormaps

    if count == 2:
        return np.array([(0.0, 0.0, 0.0), (0.0, 1.0, 1.0)])
    # The strong colours of this map come first, and then their pale partners.
    order = np.arange(count) * 2 % 20 + np.arange(count) // 10 % 2
    return np.asarray(colormaps["tab20"](order)[:, :3])


def _small(values: Any) -> Array:
    step = math.ceil(max(np.shape(values)[:2]) / _LONGEST_SIDE)
    values = np.asarray(values) if isinstance(values, list) else values
    return np.asarray(values[::step, ::step])


def _as_classes(mask: Array) -> Array:
    if mask.ndim == 3:
        mask = mask.argmax(-1) if mask.shape[-1] > 1 else mask[..., 0].round()
    return mask.astype(int)
