"""Generates volumes that each hold one solid."""

from collections.abc import Callable

import numpy as np

from keras_capsules._common.arguments import invalid, positive_int
from keras_capsules._common.types import Array
from keras_capsules.datasets._dataset import Dataset, split_off_test

# Each function says which points lie inside its solid. Every solid fits in the unit ball.
SOLIDS: dict[str, Callable[[Array, Array, Array], Array]] = {
    "ball": lambda x, y, z: x**2 + y**2 + z**2 <= 0.75**2,
    "cone": lambda x, y, z: (z >= -0.6) & (np.hypot(x, y) <= (1 - z) / 2),
    "cube": lambda x, y, z: np.abs([x, y, z]).max(axis=0) <= 0.57,
    "cylinder": lambda x, y, z: (np.abs(z) <= 0.85) & (np.hypot(x, y) <= 0.5),
    "ring": lambda x, y, z: np.hypot(np.hypot(x, y) - 0.68, z) <= 0.32,
}
LEAST_SIZE = 12
# With this many samples, the 20% test split holds at least one of every solid.
_MIN_COUNT = 5 * len(SOLIDS)


def solids(count: int = 2000, *, size: int = 16, seed: int = 0) -> Dataset:
    """Makes balls, cones, cubes, cylinders and rings, turned, scaled and moved at random.

    Args:
        count: The number of volumes, of which a fifth is for testing.
        size: The number of voxels along each side.
        seed: The same seed gives the same volumes.

    Returns:
        A `Dataset` of `(size, size, size, 1)` volumes: 1 inside the solid, 0 outside.

    Example:
        >>> data = kc.datasets.solids(100)
        >>> data.x_train.shape, data.num_classes
        ((80, 16, 16, 16, 1), 5)
    """
    from scipy.spatial.transform import Rotation

    if positive_int("count", count) < _MIN_COUNT:
        raise invalid("count", f"at least {_MIN_COUNT}", count)
    if positive_int("size", size) < LEAST_SIZE:
        raise invalid("size", f"at least {LEAST_SIZE}, or the solids look alike", size)

    rng = np.random.default_rng(seed)
    points = np.moveaxis(np.indices((size,) * 3), 0, -1) * 2 / (size - 1) - 1
    labels = np.arange(count, dtype="int32") % len(SOLIDS)
    inside_tests = list(SOLIDS.values())
    volumes = np.empty((count, size, size, size, 1), "float32")
    for volume, label in zip(volumes, labels, strict=True):
        radius = rng.uniform(0.7, 0.95)
        centre = rng.uniform(radius - 1, 1 - radius, 3)
        turn = Rotation.from_quat(rng.standard_normal(4)).as_matrix()
        volume[..., 0] = inside_tests[label](*np.moveaxis((points - centre) @ turn / radius, -1, 0))
    train, test = split_off_test(volumes, labels)
    return Dataset("solids", tuple(SOLIDS), *train, *test)
