"""How training went, and which classes are mistaken for which."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_capsules._common.arguments import invalid
from keras_capsules._common.labels import check_labels, checked_names
from keras_capsules._common.types import Array
from keras_capsules.plots._drawing import as_text, class_labels, new_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PANELS_IN_A_ROW = 3
_MAX_CLASSES_WITH_COUNTS = 20
_MAX_TICKS = 50


def training_curves(history: Any) -> Figure:
    """Plots each logged number against the epoch, with its validation curve if there is one.

    Args:
        history: What `fit` returns, or its dict of lists.

    Example:
        >>> kc.plots.training_curves({"loss": [3, 2], "val_loss": [4, 3]}).savefig("curves.png")
    """
    from matplotlib.ticker import MaxNLocator

    logs = getattr(history, "history", history)
    items = logs.items() if isinstance(logs, Mapping) else ()
    curves = {name: values for name, values in items if np.ndim(values) == 1 and len(values)}
    if not curves:
        raise invalid("history", "what `fit` returns, or a dict of a list for each curve", history)
    names = list(dict.fromkeys(name.removeprefix("val_") for name in curves))
    columns, rows = min(len(names), _PANELS_IN_A_ROW), math.ceil(len(names) / _PANELS_IN_A_ROW)
    figure = new_figure(4.2 * columns, 3 * rows)
    for index, name in enumerate(names):
        axes = figure.add_subplot(rows, columns, index + 1, xlabel="epoch")
        epochs = max(len(curves.get(key, ())) for key in (name, f"val_{name}"))
        for key, label in {name: "training", f"val_{name}": "validation"}.items():
            if key in curves:
                # With `validation_freq`, validation is logged every few epochs.
                at = np.arange(1, len(curves[key]) + 1) * (epochs // len(curves[key]))
                axes.plot(at, curves[key], marker=".", label=label)
        axes.set_title(name.replace("_", " "), **as_text(11))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.legend()
    return figure


def confusion_matrix(
    y_true: Any, y_pred: Any, *, class_names: Sequence[Any] | None = None
) -> Figure:
    """Counts the predictions for each true class. Colours are shares of the row.

    Args:
        y_true: Class numbers or one-hot rows.
        y_pred: Class numbers or scores.
        class_names: Without them, classes are numbered.

    Example:
        >>> kc.plots.confusion_matrix([0, 1, 1], [0, 1, 0], class_names=["cat", "dog"]).savefig("c")
    """
    names = None if class_names is None else checked_names(class_names)
    counts = confusion_counts(y_true, y_pred, None if names is None else len(names))
    labels = class_labels(names, len(counts))
    side = min(3 + 0.35 * len(counts), 11)
    figure = new_figure(side + 1, side)
    axes = figure.add_subplot(xlabel="predicted", ylabel="true")
    shares = counts / counts.sum(1, keepdims=True).clip(1)
    cells = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, interpolation="nearest")
    figure.colorbar(cells, label="share of the true class", shrink=0.7)
    ticks = range(0, len(counts), math.ceil(len(counts) / _MAX_TICKS))
    shown = [labels[each] for each in ticks]
    axes.set_xticks(ticks, shown, rotation=90 if max(map(len, shown)) > 2 else 0, **as_text())
    axes.set_yticks(ticks, shown, **as_text())
    if len(counts) <= _MAX_CLASSES_WITH_COUNTS:
        for row, column in np.argwhere(counts):
            colour = "white" if shares[row, column] > 0.5 else "black"
            text = str(counts[row, column])
            axes.text(column, row, text, ha="center", va="center", color=colour, fontsize=8)
    return figure


def confusion_counts(y_true: Any, y_pred: Any, classes: int | None) -> Array:
    """Returns `(true, predicted)`."""
    given = [np.asarray(each) for each in (y_true, y_pred)]
    if {each.ndim for each in given} - {1, 2} or not len(given[0]) == len(given[1]) > 0:
        raise ValueError(
            "`y_true` and `y_pred` must have a class number or a row of scores for each sample, "
            f"at least one. Received: shapes {given[0].shape} and {given[1].shape}."
        )
    if given[0][0].size > 1 and (np.count_nonzero(given[0], axis=1) != 1).any():
        raise ValueError(
            "`y_true` must give each sample one class, as a number or a one-hot row. Received: "
            f"rows such as {given[0][0][:10].tolist()}. For several, see `AllRightAccuracy`."
        )
    widths = [each.shape[1] for each in given if each[0].size > 1]
    true, predicted = (each.argmax(1) if each[0].size > 1 else each.ravel() for each in given)
    if classes is None and {true.dtype.kind, predicted.dtype.kind} <= set("biuf"):
        classes = max(widths or [int(max(true.max(), predicted.max())) + 1])
    size = classes or 1
    for each in (true, predicted):
        check_labels(each, (None, size))
    pairs = true.astype(int) * size + predicted.astype(int)
    return np.bincount(pairs, minlength=size**2).reshape(size, size)
