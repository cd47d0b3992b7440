"""A validation split that no copy of a training image is in."""

import numpy as np
import pytest
from PIL import Image

import keras_capsules as kc


def write(root, rng, image_of, name_of):
    """Writes 4 views of each of 10 things in each of 2 classes, and a test split."""
    for split, things in {"train": range(10), "test": [10]}.items():
        for label in "ab":
            (folder := root / split / label).mkdir(parents=True)
            for thing in things:
                base = Image.fromarray(rng.integers(40, 200, (6, 6, 3), "uint8"))
                for view in range(4):
                    image_of(base, view).save(folder / name_of(thing, view))
    return root


def near_copy(base, view):
    side = 32 + 8 * view
    return base.resize((side, side), Image.Resampling.BICUBIC).point(lambda x: x + 10 * view)


def things(images, thing_of):
    return {(each.parent.name, thing_of(each.stem)) for each in images.paths}


@pytest.mark.parametrize("kind", ["copies", "frames"])
def test_the_views_of_one_thing_stay_together(tmp_path, rng, kind):
    if kind == "copies":
        write(tmp_path, rng, near_copy, lambda thing, view: f"{'wxyz'[view]}{chr(97 + thing)}.jpg")
    else:
        noise = lambda *_: Image.fromarray(rng.integers(256, size=(32, 32, 3), dtype="uint8"))  # noqa: E731
        write(tmp_path, rng, noise, lambda thing, view: f"{thing:05}_{view:05}.png")

    def thing_of(stem):
        return stem[1] if kind == "copies" else stem[:5]

    plain, grouped = (
        kc.datasets.load(tmp_path, image_size=32, validation_split=0.2, group_duplicates=each)
        for each in (False, True)
    )
    assert things(plain.x_train, thing_of) & things(plain.x_val, thing_of)
    assert not things(grouped.x_train, thing_of) & things(grouped.x_val, thing_of)
    assert np.bincount(grouped.y_val).tolist() == [8, 8]
    assert grouped.x_test.paths == plain.x_test.paths


def test_a_fixed_camera_still_gives_a_split(tmp_path, rng):
    scene = rng.integers(200, size=(16, 16))
    x = scene + rng.integers(30, size=(40, 16, 16))
    np.savez(tmp_path / "line.npz", x=x.astype("uint8"), y=np.arange(40) % 2)
    data = kc.datasets.load(tmp_path / "line.npz", validation_split=0.25, group_duplicates=True)
    assert (len(data.x_train), len(data.x_val)) == (24, 8)


def test_photos_numbered_by_day_are_no_clip(tmp_path, rng):
    for label, day, number in np.ndindex(2, 3, 20):
        (tmp_path / str(label)).mkdir(exist_ok=True)
        image = Image.fromarray(rng.integers(256, size=(16, 16), dtype="uint8"))
        image.save(tmp_path / f"{label}/2024050{day}_{number:03}.png")
    data = kc.datasets.load(tmp_path, validation_split=0.1, group_duplicates=True)
    assert len(data.x_val) == 10
