"""Unusual image files give the right pixels, in training and in the kit's script alike."""

import runpy
import struct

import numpy as np
import pytest
from PIL import Image, features

from keras_capsules.cli._data import checksum
from keras_capsules.datasets import load, load_images
from tests.datasets.images.samples import png_bytes, smooth_images, write_classes, write_tiff
from tests.datasets.images.test_folders import FORMS
from tests.support import ROOT

RNG = np.random.default_rng(0)
DEEP, GREY_12 = RNG.integers(65536, size=(6, 8, 4)), RNG.integers(4096, size=(6, 8, 1))
COLOUR, GREY, OPACITY = DEEP[..., :3], DEEP[..., :1], DEEP[..., 3:] / 65535
PHOTO = smooth_images(1, (16, 24))[0]
BAD_TAG = b"Exif\0\0II*\0" + struct.pack("<IHHHIHH", 8, 2, 0x112, 3, 1, 6, 0)
BAD_TAG += struct.pack("<HHI4s", 0x11A, 2, 3, b"72\0\0") + bytes(4)


def by_pillow(pixels, dtype, kind, **options):
    return lambda path: Image.fromarray(pixels.squeeze().astype(dtype)).save(path, kind, **options)


def tiff(pixels, dtype, tags=None):
    raw, bits = pixels.astype(dtype).tobytes(), 8 * np.dtype(dtype).itemsize
    return lambda path: write_tiff(path, raw, pixels.shape, bits, tags, dtype[0])


def packed_tiff(path):
    text = "".join(f"{each:03x}" for each in GREY_12.flat)
    write_tiff(path, bytes.fromhex(text), GREY_12.shape, 12)


def png(pixels, colour_type):
    rows = b"".join(b"\0" + each.astype(">u2").tobytes() for each in pixels)
    return lambda path: path.write_bytes(png_bytes(8, 6, 16, colour_type, rows))


def pgm(pixels, top):
    return lambda path: path.write_bytes(b"P5 8 6 %d\n" % top + pixels.astype(">u2").tobytes())


# Each has a function that writes it, the pixels from 0 to 1, and the error allowed in those.
VARIANTS = {
    "16_bit_png": (png(GREY, 0), GREY / 65535, 1e-6),
    "12_bits_in_16": (png(GREY_12, 0), GREY_12 / 65535, 1e-6),
    "16_bit_colour_png": (png(COLOUR, 2), COLOUR / 65535, 1e-6),
    "16_bit_rgba_png": (png(DEEP, 6), COLOUR / 65535 * OPACITY + 1 - OPACITY, 1e-5),
    "16_bit_transparent_grey": (
        by_pillow(GREY, "uint16", "PNG", transparency=int(GREY[0, 0, 0])),
        np.where(GREY[0, 0, 0] == GREY, 1, GREY / 65535),
        1e-6,
    ),
    "16_bit_pgm": (pgm(GREY, 65535), GREY / 65535, 1e-6),
    "12_bit_pgm": (pgm(GREY_12, 4095), GREY_12 / 4095, 1e-5),
    "16_bit_colour_tiff": (tiff(COLOUR, "<u2"), COLOUR / 65535, 1e-6),
    "big_endian_colour_tiff": (tiff(COLOUR, ">u2"), COLOUR / 65535, 1e-6),
    "turned_colour_tiff": (tiff(np.rot90(COLOUR), "<u2", {274: 6}), COLOUR / 65535, 1e-6),
    "turned_grey_tiff": (tiff(np.rot90(GREY), "<u2", {274: 6}), GREY / 65535, 1e-6),
    "12_bit_tiff": (packed_tiff, GREY_12 / 4095, 1e-5),
    "white_is_zero_8": (tiff(GREY >> 8, "<u1", {262: 0}), 1 - (GREY >> 8) / 255, 1e-6),
    "white_is_zero_16": (tiff(GREY, "<u2", {262: 0}), 1 - GREY / 65535, 1e-6),
    "white_is_zero_float": (tiff(GREY / 65535, "<f4", {262: 0, 339: 3}), 1 - GREY / 65535, 1e-5),
    "integer_tiff": (by_pillow(GREY, "int32", "TIFF"), GREY / 65535, 1e-6),
    "float_tiff": (by_pillow(GREY / 65535, "float32", "TIFF"), GREY / 65535, 1e-5),
    "lzw_tiff": (by_pillow(GREY, "uint16", "TIFF", compression="tiff_lzw"), GREY / 65535, 1e-6),
    "ill_typed_exif": (
        by_pillow(np.rot90(PHOTO), "uint8", "JPEG", quality=100, subsampling=0, exif=BAD_TAG),
        PHOTO / 255,
        0.02,
    ),
    "broken_exif": (by_pillow(PHOTO, "uint8", "PNG", exif=b"Exif\0\0nonsense"), PHOTO / 255, 1e-6),
    "avif": (by_pillow(PHOTO, "uint8", "AVIF", quality=100), PHOTO / 255, 0.03),
    **{
        kind.lower(): (by_pillow(PHOTO, "uint8", kind), PHOTO / 255, 1e-6)
        for kind in ("JPEG2000", "TGA", "PCX", "SGI")
    },
}
REFUSED = {
    "16-bit colour in a plane": tiff(COLOUR, "<u2", {284: 2}),
    "signed": tiff(GREY >> 8, "<u1", {339: 2}),
    "values run from": by_pillow(GREY, "float32", "TIFF"),
}


@pytest.fixture(scope="module")
def kit_pixels():
    pytest.importorskip("ai_edge_litert")
    return runpy.run_path(str(ROOT / "export/infer.py"))["read_pixels"]


@pytest.fixture(params=VARIANTS)
def variant(request, tmp_path):
    if request.param == "avif" and "avif" not in features.get_supported():
        pytest.skip("this Pillow has no AVIF")
    write, expected, error = VARIANTS[request.param]
    write(tmp_path / "image")
    return tmp_path / "image", expected, error


def assert_the_kit_agrees(kit_pixels, path):
    for size, channels in [((6, 8), 3), ((3, 2), 1), ((20, 9), 3)]:
        trained = load_images(path, image_size=size, channels=channels)[0]
        found = kit_pixels(path, size[::-1], channels) / 255
        np.testing.assert_allclose(found, trained, atol=1e-5, rtol=0)


def test_pixels(variant):
    path, expected, error = variant
    found = load_images(path, image_size=expected.shape[:2])[0]
    np.testing.assert_allclose(found, expected, atol=error, rtol=0)


def test_the_kit_decodes_unusual_files_as_training_does(variant, kit_pixels):
    assert_the_kit_agrees(kit_pixels, variant[0])


@pytest.mark.parametrize("form", FORMS)
def test_the_kit_decodes_usual_files_as_training_does(tmp_path, form, kit_pixels):
    images, save, _ = FORMS[form]
    for path in write_classes(tmp_path, images[:5], save=save).glob("*/*"):
        assert_the_kit_agrees(kit_pixels, path)


@pytest.mark.parametrize("cause", REFUSED)
def test_what_pillow_would_misread_is_refused(tmp_path, cause, kit_pixels):
    REFUSED[cause](path := tmp_path / "image.tif")
    with pytest.raises(ValueError, match=rf"image\.tif' cannot be decoded: .*{cause}"):
        load_images(path)
    with pytest.raises(ValueError, match=r"image\.tif'"):
        kit_pixels(path, (8, 6), 1)


def test_8_and_16_bits_in_one_folder(tmp_path):
    for name, dtype, top in [("a", "uint8", 255), ("b", "uint16", 65535), ("c", "uint8", 255)]:
        by_pillow(GREY % (top + 1), dtype, "PNG")(tmp_path / f"{name}.png")
    expected = np.stack([GREY % 256 / 255, GREY / 65535, GREY % 256 / 255])
    np.testing.assert_allclose(load_images(tmp_path, image_size=(6, 8))[:], expected, atol=1e-6)


def test_12_bits_in_16_get_a_warning(tmp_path):
    images = np.random.default_rng(0).integers(4096, size=(10, 9, 9, 1)).astype("uint16")
    with pytest.warns(UserWarning, match="only 12 of the bits"):
        data = load(write_classes(tmp_path, images))
    assert len(np.unique(data.x_train[:])) > 500


def test_a_released_run_on_16_bit_files_still_finds_its_data(tmp_path):
    """The checksum is the one that release d7b1d11 wrote into a run folder for these files."""
    images = (np.arange(10 * 12 * 16).reshape(10, 12, 16, 1) * 7919 % 65536).astype("uint16")
    assert checksum(load(write_classes(tmp_path, images), image_size=9, channels=3)) == "b6aabf05"
