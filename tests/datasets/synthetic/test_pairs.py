import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from keras_capsules.datasets import shifted_pairs, stereo_pairs, warped_pairs
from keras_capsules.datasets._synthetic.pairs import warp
from keras_capsules.datasets._synthetic.stereo import views
from tests.support import assert_close


def dots(count, row, column):
    images = np.zeros((count, 20, 16, 2), "float32")
    images[:, row, column] = 1
    return images


def centres(images):
    """Returns (x, y) of each image's centre of mass, in pixels."""
    weights = images.sum(3) / images.sum((1, 2, 3))[:, None, None]
    return np.einsum("nhw,ahw->na", weights, np.indices(images.shape[1:3])[::-1])


def test_the_shift_is_the_move_from_an_input_that_has_moved_too():
    pairs = shifted_pairs(dots(400, 10, 5))
    assert_close(centres(pairs.targets) - centres(pairs.images), pairs.transformations)
    assert len(np.unique(centres(pairs.images), axis=0)) == 25
    assert set(pairs.transformations.ravel()) == set(range(-4, 5))


def test_a_shift_does_not_wrap_round():
    images = shifted_pairs(dots(50, 10, 15), max_shift=1).images
    assert set(images.sum((1, 2, 3))) == {0, 2}
    assert not images[:, :, :14].any()


def test_a_warp_takes_points_forwards_with_x_along_the_columns():
    two_pixels_right = np.array([[[1, 0, 0.2], [0, 1, 0], [0, 0, 1]]])
    assert_close(warp(dots(1, 10, 5), two_pixels_right), dots(1, 10, 7))
    clockwise = np.array([[[0, -1, 0], [1, 0, 0], [0, 0, 1]]])
    assert_close(warp(dots(1, 10, 5), clockwise), dots(1, 7, 7))


def test_the_matrix_takes_the_first_warp_to_the_second():
    images = dots(50, slice(9, 13), slice(4, 8))
    pairs = warped_pairs(images, distortion=0.15)
    before, after = ((centres(each) - [7.5, 9.5]) / 10 for each in (pairs.images, pairs.targets))
    moved = np.einsum("nab,nb->na", pairs.transformations, np.c_[before, np.ones(50)])
    assert_close(moved, np.c_[after, np.ones(50)], atol=0.01)
    assert before.std(0).min() > 0.05


def test_stereo_matrices_take_the_first_orientation_to_the_second(monkeypatch):
    monkeypatch.setattr(
        "keras_capsules.datasets._synthetic.stereo.views", lambda _, turns, size: turns
    )
    pairs = stereo_pairs(20, max_degrees=20)
    assert_close(pairs.transformations @ pairs.images, pairs.targets)
    assert 15 < np.degrees(Rotation.from_matrix(pairs.transformations).magnitude()).max() <= 40


def test_a_cone_points_where_it_is_turned_and_the_eyes_differ():
    right, down, towards = Rotation.from_euler(
        "xy", [[0, 90], [-90, 0], [180, 0]], True
    ).as_matrix()
    drawn = views(["cone"] * 3, np.array([right, down, towards]), 25)
    assert (drawn[0, 12, 22] > 0).all()
    assert (drawn[1, 22, 12] > 0).all()
    assert not drawn[0, 12, 2].any()
    # The left eye sees the near tip further to the right.
    tips = [centres(drawn[2:, ..., [eye]] ** 16)[0, 0] for eye in (0, 1)]
    assert tips[0] > 12.3 > 11.7 > tips[1]


@pytest.mark.parametrize(
    "make",
    [
        lambda seed: shifted_pairs(dots(4, 10, 5), seed=seed),
        lambda seed: warped_pairs(dots(4, 10, 5), seed=seed),
        lambda seed: stereo_pairs(4, size=12, seed=seed),
    ],
)
def test_the_seed_decides(make):
    first, again, other = (make(seed).targets for seed in (1, 1, 2))
    assert first.dtype == np.float32
    assert (first == again).all()
    assert (first != other).any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: shifted_pairs(np.ones((4, 8, 8))), "last axis of size 1"),
        (lambda: shifted_pairs(dots(1, 0, 0), max_shift=0), "`max_shift` must be"),
        (lambda: warped_pairs(dots(1, 0, 0), distortion=1), "`distortion` must be .* 0 to 0.25"),
        (lambda: stereo_pairs(size=8), "`size` must be at least 12"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
