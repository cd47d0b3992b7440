import os
import shutil
import tracemalloc
import unicodedata

import numpy as np
import pytest
from PIL import Image

from keras_capsules.datasets import load, load_images
from tests.datasets.images.samples import png_bytes, save_png, smooth_images, write_classes

COLOUR, GREY = smooth_images(10), smooth_images(10, channels=1)
# How a camera stores an image under each EXIF orientation.
STORED = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    8: Image.Transpose.ROTATE_270,
}


@pytest.fixture
def folder(tmp_path):
    return write_classes(tmp_path / "pets", COLOUR)


def rows_of(images):
    return [int(each.name[:5]) for each in images.paths]


def assert_holds(data, images, levels=0.01):
    assert (data.input_shape, data.num_classes) == (images.shape[1:], 2)
    assert (len(data.x_train), len(data.x_test)) == (8, 2)
    for x, y in [(data.x_train, data.y_train), (data.x_test, data.y_test)]:
        np.testing.assert_allclose(x * 255, images[rows_of(x)], atol=levels, rtol=0)
        assert y.tolist() == [row % 2 for row in rows_of(x)]


def saving(suffix, change=lambda image: image, **options):
    return lambda image, path: change(image).save(path.with_suffix(suffix), **options)


def turned(suffix, **options):
    def save(image, path):
        exif = Image.Exif()
        exif[0x0112] = orientation = list(STORED)[int(path.name) % len(STORED)]
        image.transpose(STORED[orientation]).save(path.with_suffix(suffix), exif=exif, **options)

    return save


def widened(dtype, factor):
    return lambda image: Image.fromarray((np.asarray(image, "float64") * factor).astype(dtype))


def some_larger(image, path):
    factor = (1, 1, 1, 2, 3)[int(path.name) % 5]
    save_png(image.resize((16 * factor, 12 * factor), Image.Resampling.BILINEAR), path)


FINE_JPEG = {"quality": 100, "subsampling": 0}
# Each has the images, how to save them, and the levels that this may cost.
FORMS = {
    "rgb": (COLOUR, save_png, 0.01),
    "grey": (GREY, save_png, 0.01),
    "grey_as_rgb": (GREY, saving(".png", lambda x: x.convert("RGB")), 0.01),
    "grey_as_webp": (GREY, saving(".webp", quality=100), 3),
    "grey_and_alpha": (GREY, saving(".png", lambda x: x.convert("LA")), 0.01),
    "rgba": (COLOUR, saving(".png", lambda x: x.convert("RGBA")), 0.01),
    "palette": (COLOUR, saving(".png", lambda x: x.quantize()), 0.01),
    "cmyk_tiff": (COLOUR, saving(".tif", lambda x: x.convert("CMYK")), 0.01),
    "cmyk_jpeg": (COLOUR, saving(".jpg", lambda x: x.convert("CMYK"), **FINE_JPEG), 3),
    "16_bit_png": (GREY, saving(".png", widened("uint16", 257)), 0.01),
    "16_bit_big_endian": (GREY, saving(".tiff", widened(">u2", 257)), 0.01),
    "float_tiff": (GREY, saving(".tiff", widened("float32", 1 / 255)), 0.01),
    "bmp": (COLOUR, saving(".bmp"), 0.01),
    "webp": (COLOUR, saving(".webp", lossless=True), 0.01),
    "upper_case": (COLOUR, saving(".JPG", **FINE_JPEG), 3),
    "wrong_suffix": (COLOUR, saving(".jpg", format="PNG"), 0.01),
    "no_suffix": (COLOUR, saving("", format="TIFF"), 0.01),
    "mixed_sizes": (COLOUR, some_larger, 3),
    "exif_jpeg": (COLOUR, turned(".jpeg", **FINE_JPEG), 3),
    "exif_png": (COLOUR, turned(".png"), 0.01),
    "exif_webp": (COLOUR, turned(".webp", lossless=True), 0.01),
    "exif_tiff": (COLOUR, turned(".tif"), 0.01),
    "exif_grey_tiff": (GREY, turned(".tif"), 0.01),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_file_gives_the_clean_pixels(tmp_path, form):
    images, save, levels = FORMS[form]
    assert_holds(load(write_classes(tmp_path, images, save=save)), images, levels)


def test_transparency_is_white_and_one_colour_image_makes_all_rgb(tmp_path):
    write_classes(tmp_path, GREY)
    pixels = np.zeros((12, 16, 4), "uint8")
    pixels[0] = 255, 0, 0, 255
    Image.fromarray(pixels).save(tmp_path / "cat/00000.png")
    data = load(tmp_path)
    images = GREY.repeat(3, -1)
    images[0], images[0, 0] = 255, (255, 0, 0)
    assert_holds(data, images)


def test_stray_files_change_nothing(folder):
    for parent in (folder, folder / "cat"):
        for name in (".DS_Store", "Thumbs.db", "._00000.png", "desktop.ini"):
            (parent / name).write_bytes(b"\x00\x05")
        for name in ("__MACOSX", ".ipynb_checkpoints"):
            write_classes(parent / name, GREY)
    (folder / "README.txt").write_text("about")
    (folder / "cat/loop").symlink_to(folder)
    assert_holds(load(folder), COLOUR)


def test_other_files_are_skipped_with_a_warning(folder):
    (folder / "cat/notes.txt").write_text("about")
    os.mkfifo(folder / "cat/pipe")
    with pytest.warns(UserWarning, match=r"Skipped 2 file.*notes\.txt"):
        assert_holds(load(folder), COLOUR)


def test_names_in_any_script(tmp_path):
    names = (unicodedata.normalize("NFD", "café crème"), "猫 [1]")
    save = lambda image, path: image.save(f"{path} é 图.png")  # noqa: E731
    data = load(write_classes(tmp_path / "my 数据", COLOUR, names, save))
    assert (data.name, data.class_names) == ("my 数据", ("café crème", "猫 [1]"))
    assert_holds(data, COLOUR)


def test_numbered_classes_are_in_numerical_order(tmp_path):
    assert load(write_classes(tmp_path, COLOUR, ("10", "9"))).class_names == ("9", "10")


def test_an_unpacked_archives_extra_folder(tmp_path):
    write_classes(tmp_path / "pets", COLOUR)
    assert_holds(load(tmp_path), COLOUR)


@pytest.mark.parametrize(
    ("folders", "sizes"),
    [
        ({"train": 10, "val": 4, "test": 6}, (10, 4, 6)),
        ({"Training": 10, "Testing": 6}, (10, None, 6)),
        ({"train": 10, "valid": 4}, (10, None, 4)),
        ({"training_set": 10, "test_set": 6}, (10, None, 6)),
        ({"seg_train/seg_train": 10, "seg_test/seg_test": 6, "ValData": 4}, (10, 4, 6)),
        ({"train": 10}, (8, None, 2)),
        ({"train": 10, "test": 1}, (10, None, 1)),
    ],
)
def test_split_folders(tmp_path, folders, sizes):
    for shade, (name, count) in enumerate(folders.items()):
        write_classes(tmp_path / name, COLOUR[:count] + shade)
    data = load(tmp_path)
    assert data.class_names == ("cat", "dog")
    assert tuple(x and len(x) for x in (data.x_train, data.x_val, data.x_test)) == sizes


def test_doubtful_data_gets_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="nearly blank"):
        load(write_classes(tmp_path / "dim", GREY.astype("uint16")))


def test_images_without_labels(folder):
    x = load_images([str(folder / "dog"), folder / "cat/00002.png"])
    np.testing.assert_allclose(x.astype("float64") * 255, COLOUR[[1, 3, 5, 7, 9, 2]], atol=0.01)
    with pytest.raises(FileNotFoundError, match="nowhere"):
        load_images("nowhere")


def test_a_class_may_be_called_train(tmp_path):
    assert_holds(load(write_classes(tmp_path, COLOUR, ("bus", "train"))), COLOUR)


def test_splits_are_stratified_seeded_and_disjoint(tmp_path):
    write_classes(tmp_path, smooth_images(100), ["a"] * 9 + ["b"])
    first, again, other = (load(tmp_path, validation_split=0.25, seed=seed) for seed in (1, 1, 2))
    counts = [np.bincount(y).tolist() for y in (first.y_train, first.y_val, first.y_test)]
    assert counts == [[54, 6], [18, 2], [18, 2]]
    rows = [rows_of(x) for x in (first.x_train, first.x_val, first.x_test)]
    assert sorted(np.concatenate(rows)) == list(range(100))
    assert rows[2] == rows_of(again.x_test)
    assert set(rows[2]) != set(rows_of(other.x_test))


def test_size_and_channels(tmp_path):
    write_classes(tmp_path, smooth_images(4, (150, 200)))
    assert load(tmp_path).input_shape == (48, 64, 3)
    assert load(tmp_path, image_size=(9, 20), channels=1).input_shape == (9, 20, 1)
    with pytest.raises(ValueError, match="at most 1024"):
        load(tmp_path, image_size=5000)


@pytest.mark.parametrize(
    "key",
    [
        0,
        -1,
        slice(1, 5, 2),
        [3, 1],
        np.arange(8) > 5,
        (1, 2),
        (slice(2), ..., 0),
        (..., 1),
        ([0, 1], [2, 3]),
    ],
)
def test_image_files_index_like_an_array(folder, key):
    x = load(folder).x_train
    np.testing.assert_array_equal(x[key], np.asarray(x)[key], strict=True)


@pytest.mark.release
def test_memory_stays_flat_at_ten_times_the_images(tmp_path):
    def peak_bytes(root):
        tracemalloc.start()
        data = load(root, image_size=64)
        assert sum(len(x) for x, _ in data.batches(batch_size=8)) == len(data.x_train)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak

    few, many = (write_classes(tmp_path / str(n), smooth_images(n)) for n in (100, 1000))
    peak_bytes(few)  # Imports count too.
    # As floats, each image takes 49 KB.
    assert (peak_bytes(many) - peak_bytes(few)) / 900 < 2000


def png_claiming(side):
    return png_bytes(side, side, 8, 0)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda content: content[: len(content) // 2], "cannot be decoded"),
        (lambda content: b"", "is empty"),
        (lambda content: b"<html>Not found</html>", "is not an image that Pillow can read"),
        (lambda content: png_claiming(9000), "limit of 80,000,000 pixels"),
        (lambda content: png_claiming(12_000), "limit of 80,000,000 pixels"),
        (lambda content: png_claiming(100_000), "limit of 80,000,000 pixels"),
    ],
)
def test_a_bad_image_is_named_with_the_cause(folder, damage, cause):
    path = folder / "dog/00007.png"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=rf"dog/00007\.png' .*{cause}"):
        load(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda root: (root / "fox").mkdir(), "fox' holds no images"),
        (lambda root: shutil.rmtree(root / "dog"), "pets' must have at least two classes.*'cat'"),
        (lambda root: write_classes(root, COLOUR[:1], ["fox"]), "'fox' of .* has one image"),
        (lambda root: (root / "cat/x.png").symlink_to("nowhere"), r"x\.png' is a broken link"),
        (lambda root: [shutil.rmtree(x) for x in list(root.iterdir())], "an empty folder"),
    ],
)
def test_a_bad_layout_is_named_with_the_cause(folder, change, message):
    change(folder)
    with pytest.raises(ValueError, match=message):
        load(folder)


def test_a_misspelt_test_class(tmp_path):
    write_classes(tmp_path / "train", COLOUR)
    write_classes(tmp_path / "test", COLOUR, ("cat", "Dog"))
    with pytest.raises(ValueError, match=r"include \['Dog'\], which no training image has"):
        load(tmp_path)


def test_too_little_disk_space(folder, monkeypatch):
    usage = shutil.disk_usage(folder)._replace(free=100)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(OSError, match="set TMPDIR"):
        load(folder)
