import numpy as np
import pytest

import keras_capsules as kc


def test_each_solid_has_its_own_volume_and_lies_inside_the_grid():
    data = kc.datasets.solids(250, size=24)
    assert np.unique(data.x_train).tolist() == [0, 1]
    assert np.bincount(data.y_test).tolist() == [10] * 5
    exact = {"ball": 1.767, "cone": 1.072, "cube": 1.482, "cylinder": 1.335, "ring": 1.374}
    # The mean cube of the radius, over the volume of one voxel.
    scale = (0.95**4 - 0.7**4) / (4 * 0.25) / (2 / 23) ** 3
    for label, name in enumerate(data.class_names):
        voxels = data.x_train[data.y_train == label].sum((1, 2, 3, 4))
        assert voxels.mean() == pytest.approx(exact[name] * scale, rel=0.12)
    assert data.x_train.sum() == data.x_train[:, 1:-1, 1:-1, 1:-1].sum()


def test_seed():
    first, again, other = (kc.datasets.solids(25, seed=seed).x_train for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize("options", [{"count": 24}, {"count": 30.5}, {"size": 8}], ids=str)
def test_bad_options(options):
    with pytest.raises(ValueError, match=f"`{next(iter(options))}` must be"):
        kc.datasets.solids(**options)
