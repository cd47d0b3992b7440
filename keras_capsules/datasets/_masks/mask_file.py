"""One mask file, in any of the forms that labelling tools write."""

from pathlib import Path
from typing import Any

import numpy as np

from keras_capsules._common.types import Array
from keras_capsules.datasets._images.decode import opened, upright
from keras_capsules.datasets._masks.values import MaskValues, as_text, colour_codes

_MOST_VALUES = 256
# JPEG moves black and white by less than this, except at edges.
NOISE = 32
# A soft edge is narrower than this many pixels, and the area of a class wider.
_SOLID_SIDE = 5
# Edges spread over many greys, so one that has this share of the pixels is a class.
_CLASS_SHARE = 0.005
# Paint may be translucent, so as to show the image.
_LEAST_OPACITY = 16


def read_mask(path: Path) -> tuple[Array, MaskValues]:
    """Returns each pixel's place among the file's values, and those values.

    A palette's colours count, and not its indices, which programs reorder from file to file.
    """
    indices: dict[str, int] = {}
    is_black_on_clear = False
    with opened(path) as stored:
        if getattr(stored, "n_frames", 1) > 1:
            raise ValueError(f"it has {stored.n_frames} frames, and a mask must have one")
        image = upright(stored)
        if stored.format == "JPEG":
            codes = _black_and_white(image)
        elif image.mode in ("1", "L") or image.mode.startswith(("I", "F")):
            codes = _greys(image)
        elif image.mode == "P":
            codes, indices = _from_palette(image, is_gif=stored.format == "GIF")
        else:
            codes, is_black_on_clear = _colours(image)
    found, counts = np.unique(codes, return_counts=True)
    if len(found) > _MOST_VALUES:
        raise ValueError(
            f"The mask '{path}' has {len(found):,} colours, so it is a photo, or was blurred by "
            "JPEG or by resizing. Save masks as PNG, and resize them by nearest neighbours."
        )
    values, solid = tuple(map(as_text, found.tolist())), _solid_grey(codes)
    described = MaskValues(path, values, tuple(counts.tolist()), indices, solid, is_black_on_clear)
    return np.searchsorted(found, codes).astype("uint8"), described


def _greys(image: Any) -> Array:
    values = np.asarray(image.convert("L") if image.mode == "1" else image)
    if not (0 <= values.min() <= values.max() < 2**16 and (values % 1 == 0).all()):
        raise ValueError(
            f"its values run from {values.min():g} to {values.max():g}, and a mask's must be "
            "whole numbers from 0 to 65535, with one such as 255 for void"
        )
    return values.astype("int32")


def _colours(image: Any) -> tuple[Array, bool]:
    """Also tells whether the mask is black paint on a transparent layer."""
    rgba = np.asarray(image.convert("RGBA"))
    is_clear = rgba[..., 3] < _LEAST_OPACITY
    codes = np.where(is_clear, 0, colour_codes(rgba[..., :3]))
    if is_clear.any() and not is_clear.all() and not codes.any():
        return np.where(is_clear, 0, 255), True
    return codes, False


def _from_palette(image: Any, *, is_gif: bool) -> tuple[Array, dict[str, int]]:
    places, colours = np.asarray(image), np.zeros((256, 3), "uint8")
    colours.flat[: len(image.getpalette())] = image.getpalette()
    codes, used = colour_codes(colours), np.unique(places).tolist()
    # Programs leave the unused part of a palette black, so an index there stands for itself.
    is_black = codes == 0
    codes = np.where(is_black & (is_black.cumsum() > 1), np.arange(256), codes)
    # A GIF's encoder chooses the indices, so they mean nothing to its author.
    if is_gif:
        return codes[places], {}
    if len(indices := {as_text(int(codes[each])): each for each in used}) < len(used):
        raise ValueError("its palette does not give each of its indices a colour of its own")
    return codes[places], indices


def _black_and_white(image: Any) -> Array:
    """Undoes the noise that JPEG adds, which is possible for two distant values alone."""
    grey, tint = np.asarray(image.convert("L")), np.ptp(np.asarray(image.convert("RGB")), -1)
    commonest = np.bincount(grey.ravel(), minlength=256)[NOISE:-NOISE].max()
    has_grey_class = commonest > _CLASS_SHARE * grey.size or _solid_grey(grey)
    if tint.max() > NOISE or 0 < grey.max() < 128 or has_grey_class:
        raise ValueError(
            "JPEG blurs labels, so a mask must be a PNG, GIF or TIFF unless it is black and white"
        )
    return np.where(grey < 128, 0, 255)


def _solid_grey(codes: Array) -> int:
    from scipy import ndimage

    is_grey = (codes > NOISE) & (codes < 256 - NOISE)
    return int(ndimage.minimum_filter(is_grey, _SOLID_SIDE).sum()) if is_grey.any() else 0
