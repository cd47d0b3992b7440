"""Texts and images find their splits by one rule, and say so where it is in doubt."""

import contextlib
import itertools
import shutil

import numpy as np
import pytest
from PIL import Image

from keras_capsules.datasets import load, load_text


@pytest.fixture(params=[load, load_text])
def read(request):
    return request.param


@pytest.fixture
def tree(read, tmp_path):
    """Puts five samples, no two alike, into each folder that it is given."""
    numbers = itertools.count()

    def write(folders):
        for folder in folders.split():
            (tmp_path / folder).mkdir(parents=True, exist_ok=True)
            for at, number in zip(range(5), numbers, strict=False):
                if read is load_text:
                    (tmp_path / folder / f"{at}.txt").write_text(f"text {number}")
                else:
                    pixels = np.random.default_rng(number).integers(256, size=(8, 8), dtype="uint8")
                    Image.fromarray(pixels).save(tmp_path / folder / f"{at}.png")
        return tmp_path

    return write


@pytest.mark.parametrize(
    ("folders", "classes", "sizes", "warning"),
    [
        ("training/a training/b testing/a testing/b", "a b", (10, None, 10), None),
        ("train/a train/b val/a val/b", "a b", (10, None, 10), None),
        ("Train/a Train/b valid/a valid/b TEST/a TEST/b", "a b", (10, 10, 10), None),
        (
            "top/train_set/a top/train_set/b top/test_set/a top/test_set/b",
            "a b",
            (10, None, 10),
            None,
        ),
        ("train taxi hotel", "hotel taxi train", (12, None, 3), None),
        ("valid invalid", "invalid valid", (8, None, 2), None),
        ("training/a training/b evaluation/a", "a b", (8, None, 2), r"Skipped \['evaluation'\]"),
        ("train/a train/b unlabelled", "a b", (8, None, 2), r"Skipped \['unlabelled'\]"),
        ("train/a train/b dev/a dev/b extra/a", "a b", (8, None, 2), r"\['dev', 'extra'\]"),
        ("train/steam train/diesel car/suv bus/city", "bus car train", (16, None, 4), "could be"),
        ("train/a train/b samples predictions", "a b", (8, None, 2), "Skipped"),
        ("train/a train/b unlabeled/0", "a b", (8, None, 2), "Skipped"),
        ("train/a train/b test/a test/b test_extra", "a b", (10, None, 10), "Skipped"),
        ("learn/a learn/b learn/c check/a check/b", "check learn", (20, None, 5), "several hold"),
        ("a/train a/test b/train b/test", "a b", (16, None, 4), "several hold"),
        ("training testing", "testing training", (8, None, 2), "the names of splits"),
    ],
)
def test_layouts(read, tree, folders, classes, sizes, warning):
    root = tree(folders)
    with pytest.warns(UserWarning, match=warning) if warning else contextlib.nullcontext():
        data = read(root)
    assert data.class_names == tuple(classes.split())
    found = (data.x_train, data.x_val, data.x_test)
    assert tuple(None if x is None else len(x) for x in found) == sizes


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        ("train test", "must (hold|have) a folder of"),
        ("val/a val/b test/a test/b", "must have training"),
        ("train/a train/b val/a val/b valid/a valid/b", "one folder for each split"),
    ],
)
def test_layouts_that_are_refused(read, tree, folders, message):
    with pytest.raises(ValueError, match=message):
        read(tree(folders))


def test_notes_beside_the_class_folders_of_a_split(read, tree):
    root = tree("training/a training/b testing/a testing/b")
    for split, name in itertools.product(("training", "testing"), ("README", "urls.txt")):
        (root / split / name).write_text("about")
    assert read(root).class_names == ("a", "b")


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (
            "train/b",
            r"2 sample\(s\) occur in more than one class, such as .*train/a/.*train/b/copy",
        ),
        ("test/a", r"2 sample\(s\) occur in more than one split, such as .*test/a/copy.*too high"),
        ("val/a", r"2 sample\(s\) occur in more than one split, such as .*val/a/copy"),
    ],
)
def test_copies_get_a_warning(read, tree, target, message):
    root = tree("train/a train/b val/a val/b test/a test/b")
    for path in sorted(root.glob("train/a/*"))[:2]:
        shutil.copy(path, root / target / f"copy{path.name}")
    with pytest.warns(UserWarning, match=message):
        read(root)


def test_copies_that_our_own_split_tears_apart(read, tree):
    first, *others = sorted(tree("a b").glob("a/*"))
    for path in others:
        shutil.copy(first, path)
    with pytest.warns(UserWarning, match=r"1 sample\(s\) occur in more than one split"):
        read(first.parent.parent)


def test_copies_in_an_archive(tmp_path, rng):
    x, y = rng.random((6, 8, 8)), np.arange(6) % 2
    np.savez(tmp_path / "data.npz", x_train=x, y_train=y, x_test=x[2:4], y_test=y[2:4])
    with pytest.warns(UserWarning, match=r"2 sample.*'image 0' \(test\) and 'image 2' \(train\)"):
        load(tmp_path / "data.npz")


def test_copies_in_an_unsplit_archive_have_the_files_row_numbers(tmp_path, rng):
    x = rng.random((30, 8, 8))
    x[7] = x[2]
    np.savez(tmp_path / "data.npz", x=x, y=np.arange(30) % 2)
    with pytest.warns(UserWarning, match=r"'image 2' .* and 'image 7'"):
        load(tmp_path / "data.npz")


def test_all_unreadable_files_are_named_in_one_run(read, tree):
    root = tree("a b")
    whole = next(root.glob("a/*")).read_bytes()
    # One has a sound header, and fails only when it is decoded.
    contents = {"a/cut.png": whole[:60] + b"\0", "a/new.heic": b"\0\0", "b/page.jpg": b"\0<html>"}
    for name, content in contents.items():
        (root / name).write_bytes(content)
    with pytest.raises(ValueError, match=r"(?s)3 files cannot be read.*cut.*new\.heic.*page"):
        read(root)
