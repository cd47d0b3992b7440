"""What a decoder draws from the class capsules."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from keras_capsules._common.arguments import invalid, positive_int, positive_number
from keras_capsules._common.backend import to_numpy
from keras_capsules.layers._common.capsules import pose_of
from keras_capsules.models import CapsuleClassifier, GroupCapsuleClassifier
from keras_capsules.plots._drawing import (
    as_rgb,
    as_text,
    class_labels,
    first_images,
    image_grid,
    new_figure,
    pixel_limits,
    tile_inches,
    wrapped,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# The first two add up to white, and people with colour blindness can tell them apart.
_COLOURS = np.array([[1, 0.5, 0], [0, 0.5, 1], [0.2, 0.9, 0.2], [0.9, 0.2, 0.9]])
_COMPONENTS_IN_A_ROW = 16


def reconstructions(
    model: CapsuleClassifier,
    x: Any,
    *,
    count: int = 8,
    class_names: Sequence[Any] | None = None,
) -> Figure:
    """Shows the first `count` images of `x` above what the longest capsule redraws.

    Here and in the other plots, `class_names` takes the place of the model's own.

    Example:
        >>> model = kc.models.compact_capsnet((8, 12, 3), 4, decoder=True)
        >>> kc.plots.reconstructions(model, np.ones((3, 8, 12, 3))).savefig("redrawn.png")
    """
    _check_decoder(model, by_class=False)
    images = first_images(x, count, model)
    scores = to_numpy(model(images))
    names = class_labels(class_names, scores.shape[1], model)
    figure, grid = image_grid(2, len(images), images.shape[1:])
    rows = {"input": images, "redrawn": model.reconstruct(images)}
    for row, (title, pictures) in zip(grid, rows.items(), strict=True):
        row[0].set_ylabel(title)
        for axes, picture in zip(row, as_rgb(pictures, pixel_limits(model, images)), strict=True):
            axes.imshow(picture)
    for axes, each in zip(grid[1], scores, strict=True):
        axes.set_xlabel(f"{wrapped(names[each.argmax()])}\n{each.max():.2f}", **as_text())
    return figure


def separated(
    model: CapsuleClassifier,
    x: Any,
    *,
    objects: int = 2,
    count: int = 8,
    class_names: Sequence[Any] | None = None,
) -> Figure:
    """Redraws each image from its `objects` longest capsules, each in a colour of its own.

    The rows are the input, all objects together, and each object alone under its class.

    Example:
        >>> model = kc.models.compact_capsnet((8, 8, 1), 4, decoder=True)
        >>> kc.plots.separated(model, np.ones((3, 8, 8, 1))).savefig("objects.png")
    """
    _check_decoder(model)
    images = first_images(x, count, model)
    scores = to_numpy(model(images))
    if positive_int("objects", objects) > (most := min(len(_COLOURS), scores.shape[1])):
        raise invalid("objects", f"at most {most}", objects)
    names, limits = class_labels(class_names, scores.shape[1], model), pixel_limits(model, images)
    classes = np.argsort(-scores, 1)[:, :objects].T
    alone = [
        as_rgb(model.reconstruct(images, labels), limits).mean(-1, keepdims=True) * colour
        for labels, colour in zip(classes, _COLOURS, strict=False)
    ]
    figure, grid = image_grid(2 + objects, len(images), images.shape[1:])
    rows = [as_rgb(images, limits), np.sum(alone, 0).clip(0, 1), *alone]
    titles = ["input", "together", *(f"capsule {rank + 1}" for rank in range(objects))]
    for row, title, pictures in zip(grid, titles, rows, strict=True):
        row[0].set_ylabel(title)
        for axes, picture in zip(row, pictures, strict=True):
            axes.imshow(picture)
    for axes, label in zip(grid[2:].flat, classes.flat, strict=True):
        axes.set_title(wrapped(names[label]), **as_text())
    return figure


def perturbations(
    model: CapsuleClassifier,
    x: Any,
    *,
    reach: float = 0.25,
    steps: int = 7,
    class_names: Sequence[Any] | None = None,
) -> Figure:
    """Nudges each component of the first image's longest capsule, and shows what is drawn.

    A column is a component. Its rows add `steps` values from `-reach` to `reach`.

    Example:
        >>> model = kc.models.compact_capsnet((8, 8, 1), 4, decoder=True)
        >>> kc.plots.perturbations(model, np.ones((1, 8, 8, 1))).savefig("components.png")
    """
    _check_decoder(model)
    image = first_images(x, 1, model)
    if positive_int("steps", steps) < 2:
        raise invalid("steps", "at least 2", steps)
    nudges = np.linspace(-1, 1, steps) * positive_number("reach", reach)
    scores, capsules = to_numpy(model(image))[0], model.encode(image)
    label, dim = int(scores.argmax()), pose_of(capsules).shape[-1]

    nudged = keras.tree.map_structure(
        lambda x: x.astype("float32").repeat(steps * dim, 0), capsules
    )
    pose_of(nudged)[:, label] += np.kron(nudges[:, None], np.eye(dim))
    code = model._decoder_input(nudged, np.full(steps * dim, label))
    drawn = np.asarray(to_numpy(model.decoder(code)), "float32").reshape(
        steps, dim, *image.shape[1:]
    )
    tiles = as_rgb(drawn, pixel_limits(model, image))

    starts = range(0, dim, _COMPONENTS_IN_A_ROW)
    width, height = tile_inches(image.shape[1:], 0.65)
    columns = min(dim, _COMPONENTS_IN_A_ROW)
    figure = new_figure(max(columns * width + 1, 4), len(starts) * (steps * height + 0.5) + 0.4)
    for axes, start in zip(figure.subplots(len(starts), squeeze=False).flat, starts, strict=True):
        components = range(start, min(dim, start + columns))
        _show_tiles(axes, tiles[:, start : components.stop], components, nudges)
    name = class_labels(class_names, len(scores), model)[label]
    figure.suptitle(f"The capsule of {name}, nudged", **as_text(11))
    return figure


def _show_tiles(axes: Any, tiles: Any, components: range, nudges: Any) -> None:
    """Draws one mosaic, since hundreds of axes would take seconds."""
    gap = max(1, max(tiles.shape[2:4]) // 28)
    padded = np.pad(tiles, [(0, 0), (0, 0), (0, gap), (0, gap), (0, 0)], constant_values=1)
    rows, columns, height, width, _ = padded.shape
    axes.imshow(padded.swapaxes(1, 2).reshape(rows * height, columns * width, 3)[:-gap, :-gap])
    axes.set_xticks(np.arange(columns) * width + (width - gap - 1) / 2, map(str, components))
    labels = [f"{each:+.2f}" for each in nudges]
    axes.set_yticks(np.arange(rows) * height + (height - gap - 1) / 2, labels)
    axes.set(xlabel="component", ylabel="added", anchor="W")


def _check_decoder(model: Any, *, by_class: bool = True) -> None:
    if not isinstance(model, CapsuleClassifier) or model.decoder is None or not model.built:
        fix = "Build it with `decoder=True`."
        raise invalid("model", "a built `CapsuleClassifier` with a decoder", model, fix)
    if by_class and isinstance(model, GroupCapsuleClassifier) and "code" in model.encoder.output:
        allowed = "one whose decoder reads the class capsules"
        raise invalid("model", allowed, model, "For this one, plot `reconstructions`.")
