"""Generates sets of points that are the corners of hidden shapes."""

from dataclasses import dataclass

import numpy as np

from keras_capsules._common.arguments import positive_int
from keras_capsules._common.types import Array

_SQUARE = [(1, 1), (3, 1), (1, 3), (3, 3)]
_TRIANGLE = [(1, 2), (3, 1), (3, 3)]
_CORNERS = np.array([*_SQUARE, *_TRIANGLE, *_SQUARE]) @ [1, 1j]
_GROUPS = np.repeat(np.arange(3), [4, 3, 4])

# Nearly all coordinates fall between these.
_LOW, _HIGH = -12.0, 28.25


@dataclass(frozen=True, eq=False)
class Constellations:
    """Data for a `ConstellationAutoencoder`, as in `model.fit(sets.x)`.

    Attributes:
        points: `(count, 11, 2)`, in about -1..1 and in random order.
        presences: `(count, 11)`, 0 or 1.
        groups: The shape of each point, `(count, 11)`. 1 is the triangle.
    """

    points: Array
    presences: Array
    groups: Array

    @property
    def x(self) -> list[Array]:
        return [self.points, self.presences]


def constellations(count: int, *, seed: int = 0) -> Constellations:
    """Turns, scales and moves two squares and a triangle, and keeps each half of the time.

    Example:
        >>> kc.datasets.constellations(5).points.shape
        (5, 11, 2)

    Reference:
        Kosiorek, Sabour, Teh and Hinton, "Stacked Capsule Autoencoders", 2019.
    """
    shapes = (positive_int("count", count), 3)
    rng = np.random.default_rng(seed)
    turns = np.exp(1j * rng.uniform(-np.pi / 2, np.pi / 2, shapes))
    scales = rng.uniform(1, 4, shapes)
    shifts = rng.uniform(0, 24, (*shapes, 2)) @ [1, 1j] / scales
    is_present = rng.random(shapes) < 0.5

    order = rng.random((count, len(_CORNERS))).argsort()
    groups = _GROUPS[order]
    own = (np.arange(count)[:, None], groups)
    points = (scales * turns)[own] * _CORNERS[order] + shifts[own]
    points = 2 * (np.stack([points.real, points.imag], -1) - _LOW) / (_HIGH - _LOW) - 1
    return Constellations(points.astype("float32"), is_present[own].astype("float32"), groups)
