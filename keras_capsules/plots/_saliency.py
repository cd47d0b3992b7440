"""Where in an image the evidence for a class, or for an anomaly, lies."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
from keras import ops

from keras_capsules._common.arguments import invalid
from keras_capsules._common.backend import gradient
from keras_capsules._common.labels import check_labels
from keras_capsules._common.types import Array, Tensor
from keras_capsules.datasets._images.pixels import resized
from keras_capsules.layers._common.capsules import activation_of
from keras_capsules.plots._couplings import class_layer, grid_extent, routed_activation
from keras_capsules.plots._drawing import (
    as_rgb,
    as_text,
    class_labels,
    first_images,
    new_figure,
    pixel_limits,
    tile_inches,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PAIRS_IN_A_ROW = 3
# A single gradient is speckled, so it is averaged over noisy copies and blurred.
_NOISY_COPIES = 8
_NOISE = 0.1  # Of the image's range.
_BLUR = 0.03  # Of a side.
# The share of a gradient that stays where nothing was routed to the class.
_UNROUTED = 0.1


def saliency(
    model: keras.Model,
    x: Any,
    *,
    count: int = 6,
    labels: Any = None,
    class_names: Sequence[Any] | None = None,
) -> Figure:
    """Shows each of the first `count` images, and over it the evidence for its predicted class.

    The map is the size of the score's gradient with respect to the pixels, times how much more each
    region routed to that class than to the others. Gradients are fine but answer to any edge, and
    couplings are coarse but particular to the class. Each map has its own scale.

    Args:
        model: As in `couplings`.
        x: Images.
        count: How many of them to show.
        labels: Their class numbers. A wrong prediction then shows its label too.
        class_names: In place of the model's own.

    Example:
        >>> model = kc.models.compact_capsnet((16, 16, 3), 4)
        >>> kc.plots.saliency(model, np.random.rand(2, 16, 16, 3)).savefig("saliency.png")
    """
    encoder, layer = class_layer(model)
    images = first_images(x, count, encoder)
    routed, activations = routed_activation(encoder, layer, images)
    names = class_labels(class_names, activations.shape[1], model)
    if labels is not None:
        labels = np.asarray(labels)
        if labels.shape != (len(x),):
            raise invalid("labels", f"a class number for each of the {len(x)} images", labels.shape)
        check_labels(labels, (None, len(names)))

    maps, titles = [], []
    for row, image in enumerate(images):
        best, score, evidence = _gradient_map(model, image, len(names))
        if routed.ndim == 4:
            extent = grid_extent(encoder, image.shape[:2], routed.shape[1:3])
            evidence *= _over_the_image(routed[row, ..., best], extent, image.shape[:2])
        maps.append(evidence / max(np.percentile(evidence, 99.5), 1e-30))
        is_wrong = labels is not None and labels[row] != best
        truth = f"labelled {names[int(labels[row])]}" if is_wrong else ""
        titles.append((truth, f"{names[best]}  {score:.2f}"))
    return _overlays(as_rgb(images, pixel_limits(model, images)), maps, titles)


def heat_maps(
    scorer: Any, x: Any, *, count: int = 6, titles: Sequence[Any] | None = None
) -> Figure:
    """Shows each of the first `count` images, and over it how anomalous each place is.

    All maps share one scale. Colour starts at the scorer's threshold, or without one at the median
    score, and is yellow from three times that.

    Args:
        scorer: An `anomaly.Scorer` with `method="heat_map"`.
        x: Images.
        count: How many of them to show.
        titles: One for each image.

    Example:
        >>> network = kc.anomaly.feature_autoencoder(kc.models.compact_capsnet((32, 32, 3), 2))
        >>> scorer = kc.anomaly.Scorer(network, method="heat_map")
        >>> kc.plots.heat_maps(scorer, np.random.rand(2, 32, 32, 3)).savefig("heat.png")
    """
    if getattr(scorer, "method", None) != "heat_map":
        raise invalid("scorer", "an `anomaly.Scorer` with method='heat_map'", scorer)
    images = first_images(x, count, scorer)
    names = [""] * len(images) if titles is None else class_labels(titles, len(x))
    # A lone image runs twice, as in `_gradient_map`.
    errors = scorer.heat_map(images.repeat(1 + (len(images) == 1), 0))[: len(images)]
    scores = np.sqrt(np.mean(errors**2, (1, 2)))
    threshold = scorer.threshold or np.median(scores)
    maps = resized(errors[..., None], images.shape[1:3])[..., 0] / max(threshold, 1e-30) / 2 - 0.5
    verdicts = ["anomaly" if each > threshold else "normal" for each in scores]
    scored = [
        f"{verdict * (scorer.threshold is not None)}  {score:.3g}".strip()
        for verdict, score in zip(verdicts, scores, strict=True)
    ]
    pictures = as_rgb(images, pixel_limits(scorer, images))
    return _overlays(pictures, list(maps), list(zip(names, scored, strict=False)))


def _gradient_map(model: keras.Model, image: Array, classes: int) -> tuple[int, float, Array]:
    """Returns the predicted class, its score, and the size of its gradient at each pixel."""
    from scipy import ndimage

    def scores(batch: Tensor) -> Tensor:
        outputs = model(batch, training=False)
        is_scores = not isinstance(outputs, dict) and len(outputs.shape) == 2
        return ops.reshape(outputs if is_scores else activation_of(outputs), (-1, classes))

    # Two copies, since on AVX2 oneDNN convolves a batch of one 300 times more slowly.
    found = ops.convert_to_numpy(scores(np.stack([image, image])))[0]
    best = int(found.argmax())
    noise = np.random.default_rng(0).normal(
        0, _NOISE * np.ptp(image), (_NOISY_COPIES, *image.shape)
    )
    slopes = gradient(lambda batch: ops.sum(scores(batch)[:, best]), (image + noise).astype("f"))
    sizes = np.linalg.norm(slopes, axis=-1).mean(0)
    return best, float(found[best]), ndimage.gaussian_filter(sizes, _BLUR * np.array(sizes.shape))


def _over_the_image(routed: Array, extent: Sequence[float], size: Sequence[int]) -> Array:
    """Interpolates a grid of couplings at every pixel, as weights up to 1."""
    from scipy import ndimage

    left, right, bottom, top = extent
    rows = (np.arange(size[0]) - top) / (bottom - top) * routed.shape[0] - 0.5
    columns = (np.arange(size[1]) - left) / (right - left) * routed.shape[1] - 0.5
    places = np.meshgrid(rows, columns, indexing="ij")
    weights = ndimage.map_coordinates(routed.clip(0), places, order=1, mode="nearest")
    return np.asarray(_UNROUTED + (1 - _UNROUTED) * weights / max(weights.max(), 1e-30))


def _overlays(pictures: Array, maps: list[Array], titles: list[tuple[str, str]]) -> Figure:
    """Draws each picture, and beside it a grey copy under its map, which runs from 0 to 1."""
    columns, rows = min(len(maps), _PAIRS_IN_A_ROW), math.ceil(len(maps) / _PAIRS_IN_A_ROW)
    width, height = tile_inches(pictures.shape[1:], 1.55)
    figure = new_figure(2 * columns * (width + 0.1), rows * (height + 0.35))
    grid = figure.subplots(rows, 2 * columns, squeeze=False).reshape(-1, 2)
    for axes in grid.flat:
        axes.set_axis_off()
    for pair, picture, values, texts in zip(grid, pictures, maps, titles, strict=False):
        pair[0].imshow(picture)
        pair[1].imshow(picture.mean(-1), cmap="gray", vmin=0, vmax=1)
        pair[1].imshow(values, "inferno", vmin=0, vmax=1, alpha=0.8 * values.clip(0, 1) ** 0.5)
        for axes, text in zip(pair, texts, strict=True):
            axes.set_title(text, **as_text(9))
    return figure
