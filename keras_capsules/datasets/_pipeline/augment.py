"""Random changes to a batch of images, which a seed repeats exactly."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np
from keras import ops

from keras_capsules._common.arguments import invalid
from keras_capsules._common.backend import tensorflow
from keras_capsules._common.types import Array, Tensor

CHANGES = ("shift", "rotate", "zoom", "flip", "brightness", "pixel_shift")
# Each image draws one random number for each entry here. A shift needs one for each axis.
_DRAWS = ("shift", *CHANGES, "pixel_shift")
# These changes never turn a digit, or a sample of any other class, into another class.
_SAFE_CHANGES = CHANGES[:3]
_MAX_SHIFT = 0.08  # Of a side.
_MAX_ANGLE = math.radians(12)
_MAX_ZOOM = 0.1
_MAX_BRIGHTNESS = 0.2
# After rounding, a third of the images move by a whole pixel along each axis, without blur.
_PIXEL_SHIFT_RANGE = 0.75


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


def augmented(images: Tensor, changes: Collection[str], key: Tensor) -> Tensor:
    """Augments inside `tf.data`. A resumed run would lose the state of Keras's random layers."""
    if not changes:
        return images
    shape = [len(_DRAWS), ops.shape(images)[0]]
    draws = tensorflow("`tf.data`").random.stateless_uniform(shape, key, -1, 1)
    transforms, gains = _transforms_and_gains(ops, draws, changes, images.shape)
    # Keras takes a projective transform, whose last two numbers are 0 for an affine one.
    moved = ops.image.affine_transform(
        images,
        ops.pad(transforms, [(0, 0), (0, 2)]),
        fill_mode="nearest",
        data_format="channels_last",
    )
    return _brightened(ops, moved, gains, images)


def augmented_on_host(images: Array, changes: Collection[str], rng: np.random.Generator) -> Array:
    """The same changes in NumPy, which leaves the accelerator to the training step."""
    from scipy import ndimage

    draws = rng.uniform(-1, 1, (len(_DRAWS), len(images)))
    transforms, gains = _transforms_and_gains(np, draws, changes, images.shape)
    # Keras's matrices have x first, and SciPy's the row.
    matrices = transforms.reshape(-1, 2, 3)[:, ::-1][:, :, [1, 0, 2]]
    moved = np.empty(images.shape, "float32")
    for at, channel in np.ndindex(len(images), images.shape[3]):
        moved[at, ..., channel] = ndimage.affine_transform(
            images[at, ..., channel], matrices[at], output="float32", order=1, mode="nearest"
        )
    return np.asarray(_brightened(np, moved, gains, images), "float32")


def _brightened(xp: Any, moved: Tensor, gains: Tensor, originals: Tensor) -> Tensor:
    """Scales the brightness. Pixels on the 0..1 scale are clipped to it, as a decoder needs."""
    is_from_0_to_1 = xp.all((originals >= 0) & (originals <= 1))
    return xp.where(is_from_0_to_1, xp.clip(moved * gains, 0, 1), moved * gains)


def _transforms_and_gains(
    xp: Any, draws: Tensor, changes: Collection[str], shape: tuple[int, ...]
) -> tuple[Tensor, Tensor]:
    """Turns numbers from -1 to 1 into each image's affine transform and brightness.

    `xp` is NumPy or `keras.ops`.
    """
    across, down, turn, zoom, side, light, step_across, step_down = (
        draws[index] * float(name in changes) for index, name in enumerate(_DRAWS)
    )
    _, height, width, _ = shape
    mirror, scale = xp.where(side < 0, -1.0, 1.0), 1 + _MAX_ZOOM * zoom
    cos, sin = scale * xp.cos(_MAX_ANGLE * turn), scale * xp.sin(_MAX_ANGLE * turn)
    across = _MAX_SHIFT * width * across + xp.round(_PIXEL_SHIFT_RANGE * step_across)
    down = _MAX_SHIFT * height * down + xp.round(_PIXEL_SHIFT_RANGE * step_down)
    # Each transform maps an output pixel to its source, and rotates about the image's centre.
    x, y = (width - 1) / 2, (height - 1) / 2
    transform = [
        *(mirror * cos, -sin, x - mirror * cos * x + sin * y + across),
        *(mirror * sin, cos, y - mirror * sin * x - cos * y + down),
    ]
    return xp.stack(transform, 1), 1 + _MAX_BRIGHTNESS * light[:, None, None, None]
