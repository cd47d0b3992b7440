"""NumPy archives, SVHN and smallNORB."""

import gzip
import io
import struct
import zipfile

import numpy as np
import pytest
import scipy.io

from keras_capsules.datasets import load
from tests.datasets.images.samples import smooth_images, write_classes

# For brevity, these archives test on some of their training images.
pytestmark = pytest.mark.filterwarnings("ignore:.*occur in more than one split")

X, Y = smooth_images(12, channels=1), np.arange(12) % 3
NORB = "smallnorb-5x46789x9x18x6x2x96x96-{}ing-{}.mat"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "shapes.npz"


def load_split(path, x, y, **others):
    np.savez(path, x_train=x, y_train=y, x_test=x[:3], y_test=y[:3], **others)
    return load(path)


def assert_holds_the_images(data):
    np.testing.assert_allclose(data.x_train, X / np.float32(255), atol=1e-3, strict=True)
    np.testing.assert_array_equal(data.y_train, Y.astype("int32"), strict=True)
    assert data.y_test.tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "x",
    [
        X,
        X[..., 0],
        X / 255,
        (X / 255).astype("float16"),
        X.astype("float32"),
        X.astype("int64"),
        X.astype("uint16") * 257,
        np.moveaxis(X, 3, 1),
        np.asfortranarray(X),
    ],
)
def test_every_form_of_pixels(path, x):
    assert_holds_the_images(load_split(path, x, Y))


@pytest.mark.parametrize(
    ("y", "names"),
    [
        (Y[:, None], "012"),
        (Y.astype("float32"), "012"),
        (np.eye(3)[Y], "012"),
        (np.eye(3, dtype=bool)[Y], "012"),
        (Y + 1, "123"),
        (np.array(list("aé猫"))[Y], "aé猫"),
        (np.array([b"a", b"b", b"c"])[Y, None], "abc"),
        (np.array(["8", "9", "10"])[Y], ["8", "9", "10"]),
    ],
)
def test_every_form_of_labels(path, y, names):
    data = load_split(path, X, y)
    assert_holds_the_images(data)
    assert data.class_names == tuple(names)


@pytest.mark.parametrize("first", [0, 1])
def test_class_names(path, first):
    assert load_split(path, X, Y + first, class_names=list("cba")).class_names == tuple("cba")
    with pytest.raises(ValueError, match="one different name for each label"):
        load_split(path, X, Y + first + 1, class_names=list("cb"))


def test_class_names_beside_labels_that_lack_a_class(path):
    names = list("abcd")
    assert load_split(path, X, Y, class_names=names).class_names == tuple("abc")
    assert load_split(path, X, Y + 2, class_names=names).class_names == tuple("bcd")
    assert load_split(path, X, np.eye(4)[Y + 1], class_names=names).class_names == tuple("bcd")
    with pytest.raises(ValueError, match=r"ambiguous whether .* from 0 or from 1"):
        load_split(path, X, Y + 1, class_names=names)
    with pytest.warns(UserWarning, match="taken to count from 0"):
        load_split(path, X, Y + 2, class_names=list("abcdef"))


@pytest.mark.parametrize(
    ("keys", "sizes"),
    [
        ("x y", (9, None, 3)),
        ("images Labels", (9, None, 3)),
        ("arr_0 arr_1", (9, None, 3)),
        ("trainX trainY testX testY", (12, None, 12)),
        ("train_images train_labels val_images val_labels X_test y_test", (12, 12, 12)),
    ],
)
def test_usual_keys(path, keys, sizes):
    np.savez_compressed(path, **dict(zip(keys.split(), [X, Y] * 3, strict=False)))
    data = load(path)
    assert (
        tuple(y if y is None else len(y) for y in (data.y_train, data.y_val, data.y_test)) == sizes
    )


def test_arrays_are_resized_and_split_as_files_are(path, tmp_path):
    x = smooth_images(12)
    np.savez(path, x=x, y=Y)
    folder = write_classes(tmp_path / "files", x, "012")
    by_array, by_file = (load(each, image_size=(9, 30), channels=1) for each in (path, folder))
    every = [np.concatenate([each.x_train, each.x_test]) for each in (by_array, by_file)]
    nearest = np.abs(every[0][:, None] - every[1]).max((2, 3, 4)).min(1)
    assert nearest.max() < 1.01 / 255


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x": X.reshape(12, -1), "y": Y}, r"ambiguous: \(12, 192\)"),
        ({"x": np.ones((12, 3, 20, 3)), "y": Y}, "ambiguous"),
        ({"x": X / 127.5 - 1, "y": Y}, "scale .* is ambiguous"),
        ({"x": X / 100, "y": Y}, "scale .* is ambiguous"),
        ({"x": X + np.int64(200), "y": Y}, "scale .* is ambiguous"),
        ({"x": X, "y": Y, "x_test": X // 99 % 2, "y_test": Y}, "on one scale"),
        ({"x": X * np.nan, "y": Y}, "from nan"),
        ({"x": X, "y": Y / 2}, "0.5 for image 1"),
        ({"x": X, "y": np.ones((12, 3))}, "row 0 is not one-hot"),
        ({"x": X, "y": Y[:5]}, "holds 12 images, but .* 5 labels"),
        ({"x": X, "y": 0 * Y}, "at least two classes"),
        ({"x": X[:0], "y": Y[:0]}, "at least one"),
        ({"a": X, "b": X, "c": Y}, "by their names"),
        ({"x": X, "y": Y, "labels": Y + 1}, "by their names"),
        ({"x": X, "y": Y, "x_test": X / 255, "y_test": Y}, "on one scale"),
        ({"x": X, "y": Y + 1, "x_test": X, "y_test": np.eye(3)[Y]}, "one form"),
    ],
)
def test_an_ambiguous_archive_is_named_with_the_cause(path, arrays, cause):
    np.savez(path, **arrays)
    with pytest.raises(ValueError, match=cause) as error:
        load(path)
    assert "shapes.npz" in str(error.value)


def test_nothing_is_unpickled(path):
    class Touches:
        def __reduce__(self):
            return path.with_name("touched").touch, ()

    np.savez(path, x=X, y=np.array([Touches()] * 12))
    with pytest.raises(ValueError, match=r"'y' in .* never unpickled"):
        load(path)
    assert load_split(path, X, Y, notes=np.array([Touches()])).num_classes == 3
    assert not path.with_name("touched").exists()


@pytest.mark.parametrize(("count", "cause"), [(10**9, "limit is 2,000,000,000"), (12, "damaged")])
def test_a_header_that_promises_too_much(path, count, cause):
    np.savez(path, y=Y)
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "|u1", "fortran_order": False, "shape": (count, 28, 28)}
    )
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("x.npy", header.getvalue())
    with pytest.raises(ValueError, match=rf"shapes\.npz.*{cause}"):
        load(path)


def test_a_truncated_archive(path):
    np.savez(path, x=X, y=Y)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"shapes\.npz' is damaged"):
        load(path)


def test_svhn(tmp_path):
    x, y = smooth_images(20, (32, 32)), np.arange(20) % 10 + 1
    for split in ("train", "test", "extra"):
        content = {"X": np.moveaxis(x, 0, 3), "y": y[:, None].astype("uint8")}
        scipy.io.savemat(tmp_path / f"{split}_32x32.mat", content, do_compression=True)
    data = load(tmp_path)
    np.testing.assert_allclose(data.x_test, x / 255, atol=1e-6)
    assert (data.class_names, data.y_train.tolist()) == (tuple("0123456789"), (y % 10).tolist())
    path = tmp_path / "train_32x32.mat"
    assert len(load(path).x_test) == 10

    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(ValueError, match=r"train_32x32\.mat' (is damaged|must hold)"):
        load(tmp_path)
    scipy.io.savemat(path, {"digitStruct": np.ones(3)})
    with pytest.raises(ValueError, match="must hold SVHN's cropped digits"):
        load(path)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_small_norb(tmp_path, pack):
    x, y = smooth_images(10, channels=2), np.arange(10, dtype="<i4") % 5
    images = struct.pack("<6I", 0x1E3D4C55, 4, 10, 2, 12, 16) + np.moveaxis(x, 3, 1).tobytes()
    labels = struct.pack("<5I", 0x1E3D4C54, 1, 10, 1, 1) + y.tobytes()
    for split in ("train", "test"):
        for kind, content in {"dat": images, "cat": labels, "info": b""}.items():
            (tmp_path / NORB.format(split, kind)).write_bytes(pack(content))
    data = load(tmp_path)
    np.testing.assert_allclose(data.x_train, x / 255, atol=1e-6)
    assert (data.class_names[2], data.y_test.tolist()) == ("airplane", y.tolist())
    assert load(tmp_path, image_size=8).input_shape == (8, 8, 2)

    huge = struct.pack("<6I", 0x1E3D4C55, 4, 10**6, 2, 96, 96)
    for content, cause in [(images[:-1], "promises"), (labels, "type"), (huge, "too large")]:
        (tmp_path / NORB.format("test", "dat")).write_bytes(pack(content))
        with pytest.raises(ValueError, match=rf"testing-dat\.mat.*{cause}"):
            load(tmp_path)
    (tmp_path / NORB.format("test", "dat")).unlink()
    with pytest.raises(FileNotFoundError, match=r"needs its -dat\.mat"):
        load(tmp_path)
