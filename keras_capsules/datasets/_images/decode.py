"""One image file, in any form that Pillow reads, as upright RGB pixels."""

import contextlib
import re
import struct
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from keras_capsules._common.types import Array
from keras_capsules.datasets._images.pixels import resized

MOST_PIXELS = 80_000_000
# Pillow knows these too, but they hold video, drawings or measurements on any scale. For EPS it
# would start Ghostscript.
_NOT_STILL_IMAGES = {"BUFR", "EPS", "FITS", "FLI", "GRIB", "HDF5", "MPEG", "WMF"}
# Images that Pillow reads only with a plug-in, if at all.
_OTHER_SUFFIXES = {".heic", ".heif", ".avif", ".jxl", ".jp2", ".dcm"}
_BITS_TAG, _PHOTOMETRIC_TAG, _ORIENTATION_TAG, _PLANAR_TAG, _SIGNED_TAG = 258, 262, 274, 284, 339
# For each EXIF orientation, the member of `Image.Transpose` that undoes it.
_EXIF_TRANSPOSES = {2: 0, 3: 3, 4: 1, 5: 5, 6: 4, 7: 6, 8: 2}
_QUARTER_TURNS = (5, 6, 7, 8)
# A large JPEG is decoded at this multiple of the wanted size, in a fraction of the time.
_DRAFT_MARGIN = 4


class NotAnImageError(ValueError):
    """The content of a file is of no known kind."""


def is_meant_as_image(path: Path) -> bool:
    """Whether the file has an image's suffix. Such a file is never skipped without a message."""
    from PIL import Image

    kind = Image.registered_extensions().get(suffix := path.suffix.lower())
    return suffix in _OTHER_SUFFIXES or (kind in Image.OPEN and kind not in _NOT_STILL_IMAGES)


def image_size(path: Path) -> tuple[int, int]:
    """Returns the upright height and width."""
    with opened(path) as image:
        width, height = image.size
        return (width, height) if _orientation(image) in _QUARTER_TURNS else (height, width)


def read_image(
    path: Path, size: tuple[int, int], *, in_eight_bits: bool = False, antialias: bool = True
) -> Array:
    """Returns `(height, width, 3)`, stretched to `size`, with white behind any transparency.

    The type is uint8, or uint16 for a file of more than 8 bits. Without `antialias`, each pixel
    of an 8-bit image comes from the four nearest alone, as in OpenCV, TensorFlow and Android.
    """
    from PIL import Image

    with opened(path) as image:
        _check_tiff(image)
        if antialias:
            image.draft(None, (_DRAFT_MARGIN * max(size),) * 2)
        if image.mode.startswith(("I", "F")):
            values = _grey_values(image)
            if not in_eight_bits:
                return _in_sixteen_bits(values[..., None], size)
            image = Image.fromarray(np.round(values * 255).astype("uint8"))
        elif not in_eight_bits and _has_16_bit_colour(image):
            return _in_sixteen_bits(_colour_values(image, path), size)
        image = upright(image)
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        image, bilinear = image.convert("RGB"), Image.Resampling.BILINEAR
        if antialias:
            return np.asarray(image.resize(size[::-1], bilinear))
        whole = (0, 0, *image.size)
        return np.asarray(image.transform(size[::-1], Image.Transform.EXTENT, whole, bilinear))


def from_0_to_1(pixels: Array) -> Array:
    return np.asarray(np.divide(pixels, np.iinfo(pixels.dtype).max, dtype="float32"))


@contextlib.contextmanager
def quiet_pillow() -> Iterator[None]:
    """Silences Pillow's warnings, which name no file. It is not thread-safe."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\b")
        yield


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Any]:
    from PIL import Image, UnidentifiedImageError

    # Opening a pipe would wait for ever.
    if not path.is_file():
        raise NotAnImageError(f"'{path}' is a broken link, or no plain file. Remove it.")
    Image.init()
    formats = [each for each in Image.ID if each not in _NOT_STILL_IMAGES]
    image = None
    try:
        # Given a path and not a file, Pillow would ignore the orientation of some formats.
        with path.open("rb") as file, Image.open(file, formats=formats) as image:
            if image.width * image.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise ValueError(
            f"'{path}' is too large: its header gives more than the limit of {MOST_PIXELS:,} "
            "pixels. Shrink it, or remove it."
        ) from None
    except UnidentifiedImageError:
        cause = "is empty" if path.stat().st_size == 0 else "is not an image that Pillow can read"
        raise NotAnImageError(f"'{path}' {cause}. Convert it, replace it or remove it.") from None
    except (FileNotFoundError, PermissionError) as error:
        raise OSError(f"Cannot read '{path}': {error.strerror}.") from error
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many kinds.
        # Some formats have no signature, so their reader can fail on a file that is no image.
        kind = NotAnImageError if image is None else ValueError
        raise kind(
            f"'{path}' cannot be decoded: {str(error).rstrip('.')}. Replace it, or remove it."
        ) from error


def _orientation(image: Any) -> Any:
    # Pillow turns a TIFF itself. Viewers show an image with broken EXIF data as it is stored.
    with contextlib.suppress(SyntaxError, ValueError, struct.error):
        return None if image.format == "TIFF" else image.getexif().get(_ORIENTATION_TAG)
    return None


def upright(image: Any) -> Any:
    """Applies the EXIF orientation. Pillow's own function fails on a tag of the wrong type."""
    turn = _EXIF_TRANSPOSES.get(_orientation(image))
    return image if turn is None else image.transpose(turn)


def _check_tiff(image: Any) -> None:
    """Refuses the two kinds that Pillow misreads without an error."""
    tags = getattr(image, "tag_v2", {})
    bits = tags.get(_BITS_TAG, (1,))
    if tags.get(_PLANAR_TAG) == 2 and len(image.getbands()) > 1 and bits[0] > 8:
        raise ValueError("it keeps each 16-bit colour in a plane of its own")
    if tags.get(_SIGNED_TAG, (1,))[0] == 2 and bits[0] == 8:
        raise ValueError("its 8-bit values are signed")


def _grey_values(image: Any) -> Array:
    """Returns a grey image of more than 8 bits from 0 to 1. `convert` would clip it at 255."""
    tags = getattr(image, "tag_v2", {})
    white = 1 if image.mode == "F" else 4095 if tags.get(_BITS_TAG) == (12,) else 65535
    values = np.asarray(upright(image), "float32")
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(
            f"its values run from {values.min():g} to {values.max():g}, not 0..{white}, and must "
            "be scaled to that"
        )
    values = np.where(values == image.info.get("transparency", -1), 1, values / white)
    # Pillow inverts a WhiteIsZero TIFF only up to 8 bits.
    return 1 - values if tags.get(_PHOTOMETRIC_TAG) == 0 else values


def _has_16_bit_colour(image: Any) -> bool:
    if image.format not in ("PNG", "TIFF"):
        return False
    arguments = image.tile[0].args
    layout = arguments if isinstance(arguments, str) else arguments[0]
    return bool(re.fullmatch("RGB[AX]?;16[BLN]", layout))


def _colour_values(image: Any, path: Path) -> Array:
    """Reads 16-bit colour in two passes.

    Pillow keeps only each value's high byte, or the low byte if it is told the opposite byte order.
    """
    other_order = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}

    def swapped(arguments: Any) -> Any:
        if isinstance(arguments, str):
            return arguments[:-1] + other_order[arguments[-1]]
        return (swapped(arguments[0]), *arguments[1:])

    high = np.asarray(upright(image), "float32")
    with opened(path) as again:
        again.tile = [each._replace(args=swapped(each.args)) for each in again.tile]
        values = (256 * high + np.asarray(upright(again))) / 65535
    opacity = values[..., 3:] if image.mode == "RGBA" else 1
    return np.asarray(values[..., :3] * opacity + (1 - opacity))


def _in_sixteen_bits(values: Array, size: tuple[int, int]) -> Array:
    pixels = np.round(resized(values[None], size)[0] * 65535).astype("uint16")
    return np.broadcast_to(pixels, (*size, 3))
