"""Random changes to a batch of images, which a seed repeats exactly.

In the helpers, `xp` is NumPy or `keras.ops`.
"""

import math
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from keras import ops

from keras_capsules._common.arguments import invalid
from keras_capsules._common.backend import tensorflow
from keras_capsules._common.types import Array, Tensor

# How many random numbers each image draws for each change. New entries go last, so that a seed
# keeps giving the others the same numbers.
_DRAWS = {
    "shift": 2,
    "rotate": 1,
    "zoom": 1,
    "flip": 1,
    "brightness": 1,
    "pixel_shift": 2,
    "crop": 4,
    "contrast": 1,
    "resize_filter": 2,
}
CHANGES = tuple(_DRAWS)
# These changes never turn a digit, or a sample of any other class, into another class.
_SAFE_CHANGES = CHANGES[:3]
_MAX_SHIFT = 0.08  # Of a side.
_MAX_ANGLE = math.radians(12)
_MAX_ZOOM = 0.1
_MAX_BRIGHTNESS = 0.2
# After rounding, a third of the images move by a whole pixel along each axis, without blur.
_PIXEL_SHIFT_RANGE = 0.75
_MAX_CROP = 0.4  # Of a side.
_MAX_STRETCH = 0.1
_MAX_CONTRAST = 0.3

Draws = dict[str, list[Tensor]]


def checked_changes(augment: Any, shape: tuple[int, ...]) -> tuple[str, ...]:
    if augment is None or isinstance(augment, bool):
        names: Any = _SAFE_CHANGES if augment else ()
    else:
        names = [augment] if isinstance(augment, str) else augment
    if not isinstance(names, Collection) or any(each not in CHANGES for each in names):
        raise invalid("augment", f"True, False or any of {', '.join(map(repr, CHANGES))}", augment)
    if names and len(shape) != 4:
        raise invalid("augment", f"False, since samples of {shape[1:]} are not images", augment)
    return tuple(each for each in CHANGES if each in names)


def augmented(batch: tuple[Tensor, ...], changes: Collection[str], key: Tensor) -> Any:
    """Augments inside `tf.data`. A resumed run would lose the state of Keras's random layers.

    Args:
        batch: Images and labels. For `"resize_filter"`, also the images without antialiasing.
    """
    images, labels, *aliased = batch
    if not changes:
        return images, labels
    shape = [sum(_DRAWS.values()), ops.shape(images)[0]]
    draws = _by_change(tensorflow("`tf.data`").random.stateless_uniform(shape, key, -1, 1), changes)
    sources = _mixed(ops, images, aliased, draws)
    # Keras takes a projective transform, whose last two numbers are 0 for an affine one.
    transforms = ops.pad(_transforms(ops, draws, changes, images.shape), [(0, 0), (0, 2)])

    def warped(interpolation: str) -> Tensor:
        return ops.image.affine_transform(
            sources, transforms, interpolation, fill_mode="nearest", data_format="channels_last"
        )

    moved = warped("bilinear")
    if aliased:
        moved = ops.where(_for_each_image(_stays_sharp(draws)), warped("nearest"), moved)
    return _relit(ops, moved, draws, changes, images), labels


def augmented_on_host(
    batch: tuple[Array, ...], changes: Collection[str], rng: np.random.Generator
) -> tuple[Array, Array]:
    """The same changes in NumPy, which leaves the accelerator to the training step."""
    from scipy import ndimage

    images, labels, *aliased = batch
    draws = _by_change(rng.uniform(-1, 1, (sum(_DRAWS.values()), len(images))), changes)
    sources, orders = _mixed(np, images, aliased, draws), 1 - _stays_sharp(draws)
    # Keras's matrices have x first, and SciPy's the row.
    matrices = _transforms(np, draws, changes, images.shape).reshape(-1, 2, 3)
    matrices = matrices[:, ::-1][:, :, [1, 0, 2]]
    moved = np.empty(images.shape, "float32")
    for at, channel in np.ndindex(len(images), images.shape[3]):
        moved[at, ..., channel] = ndimage.affine_transform(
            sources[at, ..., channel],
            matrices[at],
            output="float32",
            order=orders[at],
            mode="nearest",
        )
    return np.asarray(_relit(np, moved, draws, changes, images), "float32"), labels


def drawn_on_host(
    changes: Collection[str], shape: tuple[int, ...], rng: np.random.Generator
) -> tuple[Array, Callable[[Array], Array]]:
    """Returns a 2x3 map from (x, y) to its source for each image, and what changes their light."""
    draws = _by_change(rng.uniform(-1, 1, (sum(_DRAWS.values()), shape[0])), changes)
    matrices = _transforms(np, draws, changes, shape).reshape(-1, 2, 3)
    return matrices, lambda x: np.asarray(_relit(np, x, draws, changes, x), "float32")


def _by_change(numbers: Tensor, changes: Collection[str]) -> Draws:
    """Deals out rows of numbers from -1 to 1. A change that is not asked for gets zeros."""
    rows = iter(range(numbers.shape[0]))
    return {
        name: [numbers[next(rows)] * float(name in changes) for _ in range(count)]
        for name, count in _DRAWS.items()
    }


def _mixed(xp: Any, images: Tensor, aliased: list[Tensor], draws: Draws) -> Tensor:
    """A quarter of the images get each filter, and the others something between the two."""
    if not aliased:
        return images
    share = _for_each_image(xp.clip(0.5 + draws["resize_filter"][0], 0, 1))
    return images + share * (aliased[0] - images)


def _stays_sharp(draws: Draws) -> Tensor:
    """Whether an image is warped by nearest neighbours. Interpolation would blur its aliasing."""
    return draws["resize_filter"][1] > 0


def _transforms(xp: Any, draws: Draws, changes: Collection[str], shape: tuple[int, ...]) -> Tensor:
    """Returns the affine map of each image, from an output pixel to its source."""
    _, height, width, _ = shape
    (turn,), (zoom,), (side,) = draws["rotate"], draws["zoom"], draws["flip"]
    size, stretch, *place = draws["crop"]
    cut = _MAX_CROP * (size + float("crop" in changes)) / 2
    across, down = (
        _MAX_SHIFT * length * shift + xp.round(_PIXEL_SHIFT_RANGE * step) + length * cut / 2 * at
        for length, shift, step, at in zip(
            (width, height), draws["shift"], draws["pixel_shift"], place, strict=True
        )
    )
    scale = (1 + _MAX_ZOOM * zoom) * (1 - cut)
    cos, sin = scale * xp.cos(_MAX_ANGLE * turn), scale * xp.sin(_MAX_ANGLE * turn)
    mirror = xp.where(side < 0, -1.0, 1.0) * (1 + _MAX_STRETCH * stretch)
    # It turns about the image's centre.
    x, y = (width - 1) / 2, (height - 1) / 2
    transform = [
        *(mirror * cos, -sin, x - mirror * cos * x + sin * y + across),
        *(mirror * sin, cos, y - mirror * sin * x - cos * y + down),
    ]
    return xp.stack(transform, 1)


def _relit(
    xp: Any, moved: Tensor, draws: Draws, changes: Collection[str], originals: Tensor
) -> Tensor:
    """Pixels on the 0..1 scale are clipped to it, as a decoder needs."""
    if "contrast" in changes:
        mean = xp.mean(moved, axis=(1, 2, 3), keepdims=True)
        moved = mean + (moved - mean) * (1 + _MAX_CONTRAST * _for_each_image(*draws["contrast"]))
    moved = moved * (1 + _MAX_BRIGHTNESS * _for_each_image(*draws["brightness"]))
    is_from_0_to_1 = xp.all((originals >= 0) & (originals <= 1))
    return xp.where(is_from_0_to_1, xp.clip(moved, 0, 1), moved)


def _for_each_image(values: Tensor) -> Tensor:
    return values[:, None, None, None]
