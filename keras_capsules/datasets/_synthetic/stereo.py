"""Generates stereo views of solids before and after a rotation."""

import numpy as np

from keras_capsules._common.arguments import invalid, number, positive_int
from keras_capsules._common.types import Array
from keras_capsules.datasets._synthetic.pairs import Pairs
from keras_capsules.datasets._synthetic.solids import LEAST_SIZE, SOLIDS

# A ball looks the same however it is turned.
_SHAPES = [name for name in SOLIDS if name != "ball"]
_EYE_DEGREES = 6
_DEPTH_STEPS = 32


def stereo_pairs(
    count: int = 2000, *, size: int = 24, max_degrees: float = 30.0, seed: int = 0
) -> Pairs:
    """Draws cones, cubes, cylinders and rings in two orientations, with nearer parts brighter.

    Args:
        count: The number of pairs.
        size: The side of each view, in pixels.
        max_degrees: The furthest that either orientation is from the solid's usual one.
        seed: The same seed gives the same pairs.

    Returns:
        Pairs whose two channels are the left and right eyes' views. Each matrix turns the
        first orientation into the second, with x rightwards, y downwards and z away.

    Example:
        >>> pairs = kc.datasets.stereo_pairs(4)
        >>> pairs.images.shape, pairs.transformations.shape
        ((4, 24, 24, 2), (4, 3, 3))
    """
    from scipy.spatial.transform import Rotation

    count, limit = positive_int("count", count), number("max_degrees", max_degrees, 0, 180)
    if positive_int("size", size) < LEAST_SIZE:
        raise invalid("size", f"at least {LEAST_SIZE}, or the solids look alike", size)
    rng = np.random.default_rng(seed)
    axes = rng.standard_normal((2 * count, 3))
    angles = rng.uniform(0, limit, (2 * count, 1))
    turns = Rotation.from_rotvec(axes / np.linalg.norm(axes, axis=1)[:, None] * angles, True)
    usual = Rotation.from_euler("zx", [30, 115], degrees=True)
    first, second = (turns * usual).as_matrix().reshape(2, count, 3, 3)
    shapes = [_SHAPES[each % len(_SHAPES)] for each in range(count)]
    images, targets = (views(shapes, each, size) for each in (first, second))
    return Pairs(images, (second @ first.swapaxes(1, 2)).astype("float32"), targets)


def views(shapes: list[str], orientations: Array, size: int) -> Array:
    """Returns `(count, size, size, 2)`, by parallel projection."""
    from scipy.spatial.transform import Rotation

    across, away = np.linspace(-1, 1, size), np.linspace(-1, 1, _DEPTH_STEPS)
    points = np.array(np.meshgrid(across, across, away), "float32").reshape(3, -1)
    eyes = Rotation.from_euler("y", [[_EYE_DEGREES], [-_EYE_DEGREES]], degrees=True).as_matrix()
    brightness = np.linspace(1, 0.1, _DEPTH_STEPS, dtype="float32")
    drawn = np.empty((len(shapes), size, size, 2), "float32")
    for index, eye in np.ndindex(len(shapes), 2):
        to_solid = (orientations[index].T @ eyes[eye]).astype("float32")
        inside = SOLIDS[shapes[index]](*(to_solid @ points)).reshape(size, size, -1)
        drawn[index, ..., eye] = (inside * brightness).max(2)
    return drawn
