import gzip

import keras
import numpy as np
import pytest

from keras_capsules.datasets import load
from tests.support import idx_bytes, write_idx_folder

IMAGES = np.arange(6 * 3 * 4, dtype="uint8").reshape(6, 3, 4) * 3
LABELS = np.array([0, 1, 2, 2, 1, 0])
TRAIN, TEST = (IMAGES, LABELS), (IMAGES[:2], LABELS[:2])


@pytest.fixture
def folder(tmp_path):
    return write_idx_folder(tmp_path / "shapes", TRAIN, TEST)


def assert_holds_the_images(data):
    np.testing.assert_allclose(data.x_train, IMAGES[..., None] / 255, rtol=1e-6)
    np.testing.assert_allclose(data.x_test, IMAGES[:2, ..., None] / 255, rtol=1e-6)
    assert data.x_train.dtype == "float32"
    assert (data.y_train.tolist(), data.y_test.tolist()) == (LABELS.tolist(), [0, 1])
    assert (data.input_shape, data.num_classes) == ((3, 4, 1), 3)


def test_digits_are_split_the_same_way_every_time(digits):
    assert (len(digits.x_train), len(digits.x_test)) == (1437, 360)
    assert (digits.x_train.min(), digits.x_train.max()) == (0, 1)
    assert np.ptp(np.bincount(digits.y_test)) <= 2
    np.testing.assert_array_equal(load().x_test, digits.x_test)


@pytest.mark.parametrize("gzipped", [False, True])
def test_idx_folder(tmp_path, gzipped):
    data = load(str(write_idx_folder(tmp_path / "my shapes", TRAIN, TEST, gzipped=gzipped)))
    assert_holds_the_images(data)
    assert data.name == "my shapes"


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: name.replace("-idx", ".idx"),
        lambda name: name.upper(),
        lambda name: f"{name}.gz",
        lambda name: f"kmnist-{name.replace('t10k', 'test')}",
        lambda name: f"{name}/{name}",
    ],
    ids=["dotted", "upper_case", "unpacked_but_named_gz", "prefixed", "nested"],
)
def test_names_that_idx_files_really_have(folder, rename):
    for path in list(folder.iterdir()):
        content, target = path.read_bytes(), folder / rename(path.name)
        path.unlink()
        target.parent.mkdir(exist_ok=True)
        target.write_bytes(content)
    assert_holds_the_images(load(folder))


def test_emnist_comes_out_upright(tmp_path):
    stored = [(images.swapaxes(1, 2), labels) for images, labels in (TRAIN, TEST)]
    for path in list(write_idx_folder(tmp_path, *stored).iterdir()):
        path.rename(tmp_path / f"emnist-digits-{path.name.replace('t10k', 'test')}")
    assert_holds_the_images(load(tmp_path))


def test_stray_files_and_both_packed_and_unpacked_copies(folder):
    write_idx_folder(folder, TRAIN, TEST, gzipped=True)
    (folder / "._train-images-idx3-ubyte").write_bytes(b"macOS")
    (folder / "README").write_text("about")
    assert_holds_the_images(load(folder))


def test_labels_from_one_are_renumbered_and_keep_their_names(tmp_path):
    data = load(write_idx_folder(tmp_path, (IMAGES, LABELS + 1), (IMAGES[:2], LABELS[:2] + 1)))
    assert_holds_the_images(data)
    assert data.class_names == ("1", "2", "3")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (idx_bytes(IMAGES)[:-1], "promises 72 values, and it holds 71"),
        (idx_bytes(IMAGES)[:9], "ends within its header"),
        (gzip.compress(idx_bytes(IMAGES))[:-9], "gzip stream is broken"),
        (gzip.compress(b"\0\0\x08\x03" + b"\xff" * 12), "limit is 2,000,000,000"),
        (b"", "starts with nothing"),
        (b"<html>Not found</html>", "starts with 3c 68"),
        (idx_bytes(LABELS), "swapped"),
        (idx_bytes(IMAGES[:5]), "holds 5 images, but .* holds 6 labels"),
        (idx_bytes(IMAGES[:0]), "at least one sample"),
    ],
    ids=[
        "cut",
        "cut_header",
        "cut_gzip",
        "huge",
        "empty",
        "html",
        "swapped",
        "unequal",
        "no_samples",
    ],
)
def test_damaged_file_is_named(folder, content, message):
    (folder / "train-images-idx3-ubyte").write_bytes(content)
    with pytest.raises(ValueError, match=f"train-images-idx3-ubyte.*{message}"):
        load(folder)


@pytest.mark.parametrize(
    ("train", "test", "message"),
    [
        (TRAIN, (IMAGES[:2, :2], LABELS[:2]), "must have one size"),
        (TRAIN, (IMAGES[:2], np.array([0, 9])), r"include \['9'\]"),
        ((IMAGES, 0 * LABELS), (IMAGES, 0 * LABELS), "at least two classes"),
    ],
)
def test_splits_that_do_not_make_a_data_set(tmp_path, train, test, message):
    with pytest.raises(ValueError, match=message):
        load(write_idx_folder(tmp_path, train, test))


def test_missing_file(folder):
    (folder / "t10k-labels-idx1-ubyte").unlink()
    with pytest.raises(FileNotFoundError, match="no t10k-labels-idx1-ubyte"):
        load(folder)


def test_two_data_sets_in_one_folder(folder):
    (folder / "letters-train-images-idx3-ubyte").write_bytes(idx_bytes(IMAGES))
    with pytest.raises(ValueError, match="more than one data set"):
        load(folder)


@pytest.mark.parametrize("argument", ["minst", "", 3, __file__])
def test_unknown_name(argument):
    with pytest.raises(ValueError, match="must be 'digits', 'mnist', 'fashion-mnist'"):
        load(argument)


@pytest.mark.parametrize(
    ("name", "module", "first_class"),
    [
        ("mnist", "mnist", "0"),
        ("fashion-mnist", "fashion_mnist", "T-shirt/top"),
        ("Fashion_MNIST", "fashion_mnist", "T-shirt/top"),
        ("cifar10", "cifar10", "airplane"),
    ],
)
def test_names_use_the_keras_downloader(monkeypatch, name, module, first_class):
    splits = [(images, labels[:, None]) for images, labels in (TRAIN, TEST)]
    monkeypatch.setattr(getattr(keras.datasets, module), "load_data", lambda: splits)
    data = load(name)
    assert_holds_the_images(data)
    assert data.class_names[0] == first_class


def test_offline_message(monkeypatch):
    def fail():
        raise Exception("URL fetch failure")

    monkeypatch.setattr(keras.datasets.mnist, "load_data", fail)
    with pytest.raises(OSError, match=r"Could not download 'mnist'.*offline.*'digits'"):
        load("mnist")
