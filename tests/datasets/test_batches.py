import mmap
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import _keras_capsules_flags as offered
import keras_capsules as kc
from keras_capsules.datasets._pipeline.augment import CHANGES, augmented, augmented_on_host
from tests.datasets.images.samples import smooth_images, write_classes
from tests.support import assert_close, only_on, tf

LABELS = np.repeat([0, 1, 2], [24, 5, 1])
ROWS = kc.datasets.Dataset("rows", tuple("abc"), np.arange(30), LABELS, np.arange(5), LABELS[:5])


def epoch(batches):
    return [np.concatenate(each) for each in zip(*batches, strict=True)]


def test_each_epoch_has_every_sample_in_a_new_order_that_a_seed_repeats():
    batches = ROWS.batches(batch_size=8, seed=1)
    (first, labels), (second, _) = epoch(batches), epoch(batches)
    assert sorted(first) == sorted(second) == list(range(30))
    assert labels.tolist() == LABELS[first].tolist()
    assert (
        first.tolist() == epoch(ROWS.batches(batch_size=8, seed=1))[0].tolist() != second.tolist()
    )
    assert (len(batches), len(ROWS.batches(batch_size=8, drop_remainder=True))) == (4, 3)
    assert epoch(ROWS.batches("test", batch_size=2))[0].tolist() == list(range(5))


def test_balancing_repeats_rare_samples_evenly():
    rows, labels = epoch(ROWS.batches(balance=True))
    assert labels.tolist() == LABELS[rows].tolist()
    counts = np.bincount(rows)
    assert (counts[:24].sum(), counts[:24].max(), counts[24:].tolist()) == (10, 1, [2] * 5 + [10])


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("value", [-2.0, 1.0, 200.0])
def test_only_pixels_from_0_to_1_are_clipped(change, value):
    x = np.full((30, 8, 8, 1), value, "float32")
    data = kc.datasets.Dataset("flat", tuple("abc"), x, LABELS, x, LABELS)
    gains = epoch(data.batches(augment=change))[0] / value
    spread = 0.2 * (change == "brightness")
    assert gains.min() == pytest.approx(1 - spread, abs=0.06)
    assert gains.max() == pytest.approx(1 + spread * (value != 1), abs=0.06)


def changed_dots(change):
    """Returns where a dot 12 pixels right of the centre ends up, and its total brightness."""
    x = np.zeros((200, 21, 41, 1), "float32")
    x[:, 9:12, 31:34] = 0.5
    data = kc.datasets.Dataset("dots", ("dot",), x, np.zeros(200, "int32"), x, np.zeros(200))
    images = epoch(data.batches(augment=change))[0][..., 0]
    total = images.sum((1, 2))
    down, across = images.sum(2) @ np.arange(-10, 11), images.sum(1) @ np.arange(-20, 21)
    return down / total, across / total, total / 4.5


@pytest.mark.parametrize(
    ("change", "ranges"),
    [
        ("shift", [(-1.68, 1.68), (8.72, 15.28), (1, 1)]),
        ("rotate", [(-2.5, 2.5), (11.74, 12), (1, 1)]),
        ("zoom", [(0, 0), (10.9, 13.3), (0.83, 1.23)]),
        ("flip", [(0, 0), (-12, 12), (1, 1)]),
        ("brightness", [(0, 0), (12, 12), (0.8, 1.2)]),
        ("pixel_shift", [(-1, 1), (11, 13), (1, 1)]),
    ],
)
def test_each_change_has_its_documented_reach(change, ranges):
    found = np.array([(each.min(), each.max()) for each in changed_dots(change)])
    np.testing.assert_allclose(found[:2], ranges[:2], atol=0.15)
    np.testing.assert_allclose(found[2], ranges[2], atol=0.05)
    assert offered.CHANGES == CHANGES


@only_on("tensorflow")
def test_numpy_changes_images_as_tensorflow_does(rng):
    images, key = rng.random((6, 9, 12, 3), "float32"), [3, 4]
    batch = (images, np.arange(6), rng.random(images.shape, "float32"))
    same_draws = SimpleNamespace(
        uniform=lambda *given: tf.random.stateless_uniform(given[2], key, *given[:2]).numpy()
    )
    expected, _ = augmented(batch, CHANGES, key)
    assert np.abs(expected - images).mean() > 0.1
    assert_close(augmented_on_host(batch, CHANGES, same_draws)[0], expected)


def test_pixel_shift_moves_by_whole_pixels():
    down, across, _ = changed_dots("pixel_shift")
    assert len(set(zip(down.round(3), across.round(3), strict=True))) == 9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"augment": "blur"}, "any of 'shift'"),
        ({"augment": True}, "are not images"),
        ({"split": "val"}, "validation_split"),
        ({"split": "test", "balance": True}, "'train' with"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        ROWS.batches(**options)


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="reads memory as Linux tells it")
def test_dropped_batches_free_their_arrays():
    def megabytes():
        x, y = np.ones((1000, 25_000), "float32"), np.zeros(1000, "int32")
        data = kc.datasets.Dataset("100 MB", ("one",), x, y, x, y)
        for batches in (data.batches(), kc.distribute.batches(strategy, x, y)):
            next(iter(batches))
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 1e6

    strategy = kc.distribute.get_strategy("default")
    first, *_, last = (megabytes() for _ in range(5))
    assert last - first < 250


def test_files_go_to_keras_whole_or_streamed(tmp_path):
    data = kc.datasets.load(write_classes(tmp_path, smooth_images(10)))
    model = kc.models.compact_capsnet(data.input_shape, 2, filters=2)
    strategy = kc.distribute.get_strategy("default")
    streams = [data.batches("test"), kc.distribute.batches(strategy, data.x_test, training=False)]
    for x in (data.x_test, *streams):
        assert_close(model.predict(x, verbose=0), model(data.x_test[:]), atol=1e-6)


def test_crop_enlarges_and_contrast_keeps_the_mean(rng):
    ramp = np.tile(np.linspace(0, 1, 40, dtype="float32")[:, None, None], (30, 1, 40, 1))
    data = kc.datasets.Dataset("ramps", tuple("abc"), ramp, LABELS, ramp, LABELS)
    heights = np.concatenate([np.ptp(x, (1, 2, 3)) for x, _ in data.batches(augment="crop")])
    assert 0.59 < heights.min() < 0.7 < 0.9 < heights.max() <= 1
    x = np.tile(0.4 + 0.2 * rng.random((1, 8, 8, 1), "float32"), (30, 1, 1, 1))
    data = kc.datasets.Dataset("noise", tuple("abc"), x, LABELS, x, LABELS)
    images = np.concatenate([np.asarray(each) for each, _ in data.batches(augment="contrast")])
    assert_close(images.mean((1, 2, 3)), x.mean((1, 2, 3)), atol=1e-5)
    gains = images.std((1, 2, 3)) / x.std()
    assert 0.7 <= gains.min() < 0.8 < 1.2 < gains.max() <= 1.3


def test_resize_filter_shows_files_with_and_without_antialiasing(tmp_path, rng):
    """Shrinking noise eightfold leaves an eighth of its deviation, or half with plain bilinear."""
    write_classes(tmp_path, rng.integers(256, size=(50, 128, 128, 1), dtype="uint8"))
    data = kc.datasets.load(tmp_path, image_size=16)
    images = np.concatenate([np.asarray(each) for each, _ in data.batches(augment="resize_filter")])
    shares = images.std((1, 2, 3)) / 12**-0.5
    assert shares.min() < 0.13
    assert shares.max() == pytest.approx(0.5, abs=0.06)


@only_on("tensorflow")
def test_a_seed_gives_the_changes_that_it_gave_in_the_first_release():
    """A run of that release goes on with the batches that it would have had."""
    x = np.linspace(0, 1, 3 * 64, dtype="float32").reshape(3, 8, 8, 1) ** 2
    changed, _ = augmented((x, LABELS[:3]), CHANGES[:6], [3, 4])
    assert_close(changed[:, 2, 1, 0], np.array([0.0151302, 0.2341439, 0.5210094]), atol=1e-6)
