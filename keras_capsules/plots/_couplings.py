"""Which parts of an image were routed to which class."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from keras_capsules._common.arguments import invalid, positive_int
from keras_capsules._common.backend import to_numpy
from keras_capsules._common.types import Array
from keras_capsules.layers import SteerableCapsule2D
from keras_capsules.layers._common.capsules import activation_of
from keras_capsules.plots._drawing import (
    as_rgb,
    as_text,
    class_labels,
    first_images,
    image_grid,
    pixel_limits,
    wrapped,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_BARS = 64


def couplings(
    model: keras.Model,
    x: Any,
    *,
    count: int = 4,
    classes: int = 5,
    class_names: Sequence[Any] | None = None,
) -> Figure:
    """Shows, over each of the first `count` images, what the class layer routed to each class.

    A position sends a class the sum of its capsules' couplings, each times its activation. Red
    marks more than it sends the average class, and blue less; 100% is the mean over the image.
    Each cell lies over the centre of its field of view. If the class layer's input has no grid,
    each capsule gets a bar instead, and so does each type of steerable capsule.

    Args:
        model: A `CapsuleClassifier`, or a Sequential or functional model with class capsules.
        x: Images.
        count: How many of them to show.
        classes: How many classes to show for each, the most active first.
        class_names: In place of the model's own.

    Example:
        >>> model = kc.models.compact_capsnet((8, 8, 1), 4)
        >>> kc.plots.couplings(model, np.ones((2, 8, 8, 1))).savefig("couplings.png")
    """
    from matplotlib.ticker import PercentFormatter

    encoder, layer = class_layer(model)
    images = first_images(x, count, encoder)
    routed, activations = routed_activation(encoder, layer, images)
    names = class_labels(class_names, activations.shape[1], model)
    best = np.argsort(-activations, 1)[:, : positive_int("classes", classes)]
    pictures = as_rgb(images, pixel_limits(model, images))
    most = max(np.abs(each[..., top]).max() for each, top in zip(routed, best, strict=True)) or 1

    figure, grid = image_grid(len(images), 1 + best.shape[1], images.shape[1:])
    for row, (first, *others) in enumerate(grid):
        first.imshow(pictures[row])
        for axes, label in zip(others, best[row], strict=True):
            title = f"{wrapped(names[label])}\n{activations[row, label]:.2f}"
            axes.set_title(title, **as_text(8))
            if routed.ndim == 4:
                extent = grid_extent(encoder, images.shape[1:3], routed.shape[1:3])
                cells = _overlay(axes, pictures[row], routed[row, ..., label], extent, most)
            else:
                _bars(axes, routed[row, :, label], most)
    if routed.ndim == 4:
        figure.colorbar(
            cells, ax=grid, label="beyond an even share", format=PercentFormatter(1), shrink=0.8
        )
    else:
        figure.supxlabel("What each capsule sends beyond an even share", fontsize=9)
    return figure


def class_layer(model: Any) -> tuple[keras.Model, Any]:
    encoder = getattr(model, "encoder", model)
    has_graph = isinstance(encoder, keras.Model) and getattr(encoder, "inputs", None)
    for layer in reversed(encoder.layers if has_graph else []):
        if hasattr(layer, "route"):
            # A convolution whose window is the whole grid serves as well.
            poses = max(keras.tree.flatten(layer.output), key=lambda each: each.ndim)
            if all(side == 1 for side in poses.shape[1:-2]):
                return encoder, layer
    allowed = "built on a `keras.Input`, with a dense capsule layer such as `CapsuleLayer`"
    raise invalid("model", allowed, model)


def routed_activation(encoder: keras.Model, layer: Any, images: Array) -> tuple[Array, Array]:
    """Returns `(images, rows, columns, classes)`, or one axis of capsules in place of the grid."""
    given = layer.input
    if isinstance(given, list):  # Keras flattens a dict of capsules.
        given = dict(zip(("activation", "pose"), sorted(given, key=lambda x: x.ndim), strict=True))
    children = keras.Model(encoder.inputs[0], given)(images)
    result, weights = layer.route(children), to_numpy(activation_of(children))
    activations = np.reshape(to_numpy(result.activations), (len(images), -1))
    shares = np.reshape(to_numpy(result.couplings), (len(images), -1, activations.shape[1]))
    if isinstance(layer, SteerableCapsule2D):
        # Its children are whole types, and its couplings include their activations.
        weights = np.ones(shares.shape[:2])
    routed = shares * weights.reshape(len(images), -1, 1)
    if weights.ndim == 4:
        routed = routed.reshape(*weights.shape, -1).sum(3)
    # Couplings stay close to uniform, so plot their difference from the mean.
    excess = routed - routed.mean(-1, keepdims=True)
    usual = np.abs(routed).mean(tuple(range(1, routed.ndim)), keepdims=True)
    return excess / np.maximum(usual, 1e-12), activations


def _overlay(axes: Any, picture: Array, values: Array, extent: Sequence[float], most: float) -> Any:
    axes.imshow(picture.mean(-1), cmap="gray", vmin=0, vmax=1)
    limits = {"xlim": axes.get_xlim(), "ylim": axes.get_ylim()}
    cells = axes.imshow(values, "RdBu_r", vmin=-most, vmax=most, alpha=0.7, extent=extent)
    axes.set(**limits)
    return cells


def _bars(axes: Any, values: Array, most: float) -> None:
    axes.stairs(values, fill=True, linewidth=0 if len(values) <= _MAX_BARS else 0.5)
    axes.set(ylim=(-most, most))


def grid_extent(encoder: keras.Model, size: Sequence[int], grid: Sequence[int]) -> list[float]:
    """Traces the layers' windows back to find where the grid lies on the image.

    If they do not explain the grid's size, it is spread evenly over the image.
    """
    sides, first, step = np.array(size), np.zeros(2), np.ones(2)
    for layer in encoder.layers:
        window = getattr(layer, "kernel_size", None) or getattr(layer, "pool_size", None)
        if window is None or not hasattr(layer, "strides"):
            continue
        span = (np.array(window) - 1) * getattr(layer, "dilation_rate", 1) + 1
        strides, is_padded = np.array(layer.strides), getattr(layer, "padding", None) == "same"
        outputs = (sides - (1 if is_padded else span)) // strides + 1
        padding = np.maximum((outputs - 1) * strides + span - sides, 0) // 2
        sides, first, step = outputs, first + step * ((span - 1) / 2 - padding), step * strides
    if tuple(sides) != tuple(grid):
        step = np.divide(size, grid)
        first = (step - 1) / 2
    (top, left), (bottom, right) = first - step / 2, first + step * (np.array(grid) - 0.5)
    return [left, right, bottom, top]
