"""Groups, their elements, and images that turn."""

import keras
import numpy as np
from PIL import Image, ImageDraw

from keras_capsules.groups import SO2, SO3, GeneralLinear, Product, Translation
from tests.support import assert_close, to_numpy

GROUPS = [SO2(), SO3(), Translation(3), GeneralLinear(3), Product(SO3(), Translation(1), SO2())]


def within_reach(group, size):
    """Matrices grow exponentially with their parameters, and so would the rounding errors."""
    return size / (4 * group.n) if isinstance(group, GeneralLinear) else size


def elements(group, rng, *shape, spread=2.0):
    spread = within_reach(group, spread)
    return np.asarray(group.from_parameters(rng.normal(0, spread, (*shape, group.num_parameters))))


def assert_same_elements(group, first, second, atol=1e-6):
    """A quaternion and its negative are one rotation, so compare by distance."""
    distances = np.asarray(group.distance(first, second))
    assert_close(distances, np.zeros(np.shape(first)[:-1]), atol=atol)


def planar_capsules(rng, *shape):
    """A fifth of them have no pose."""
    is_posed = rng.uniform(size=shape) > 0.2
    return {
        "pose": (elements(SO2(), rng, *shape) * is_posed[..., None]).astype("float32"),
        "activation": (rng.uniform(size=shape) * is_posed).astype("float32"),
    }


def quarter_turn(x):
    """Turns images, or capsules with or without a grid, anticlockwise on the screen."""
    if not isinstance(x, dict):
        return np.rot90(np.asarray(x), axes=(1, 2)).copy()
    x = to_numpy(x)
    x["pose"] = x["pose"][..., ::-1] * [1, -1]
    return keras.tree.map_structure(quarter_turn, x) if x["pose"].ndim == 5 else x


def strokes(rng, count, side):
    """Smooth-edged 8-bit lines on a flat ground, where rounding can invent poses."""
    images = []
    for _ in range(count):
        image = Image.new("L", (4 * side, 4 * side))
        points = rng.uniform(0.15, 0.85, 8) * 4 * side
        ImageDraw.Draw(image).line(list(points), fill=255, width=7)
        images.append(np.asarray(image.reduce(4)) / 255)
    return np.array(images, "float32")[..., None]
