"""The values in mask files. Each is written as text: "7" for an index or a grey, or "#ff0000"."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from keras_capsules._common.arguments import invalid
from keras_capsules._common.types import Array
from keras_capsules.datasets._images.decode import opened, upright

# Colours are numbered after all greys, which may have 16 bits.
_FIRST_COLOUR = 2**24
_MOST_VALUES = 256
# Index masks stay below this, while masks that are meant to be looked at spread their greys out.
SMALL_INDICES = 64
# JPEG moves black and white by less than this, except at edges.
_JPEG_NOISE = 32
# Edges spread over many greys, so one that has this share of the pixels is a class.
_CLASS_SHARE = 0.005


@dataclass(frozen=True)
class MaskValues:
    """What one file holds.

    Attributes:
        pixels: How many each value has.
        indices: Each value's place in the file's palette, if it has one.
    """

    path: Path
    pixels: dict[str, int]
    indices: dict[str, int]


def read_mask(path: Path) -> tuple[Array, MaskValues]:
    """Returns each pixel's place among the file's values, and those values.

    A palette's colours count, and not its indices, which programs reorder from file to file.
    """
    with opened(path) as image:
        if getattr(image, "n_frames", 1) > 1:
            raise ValueError(f"it has {image.n_frames} frames, and a mask must have one")
        read = _jpeg_codes if image.format == "JPEG" else _codes
        codes, indices = read(upright(image))
        # A GIF's encoder chooses the indices, so they mean nothing to its author.
        indices = {} if image.format == "GIF" else indices
    found, counts = np.unique(codes, return_counts=True)
    if len(found) > _MOST_VALUES:
        raise ValueError(
            f"The mask '{path}' has {len(found):,} colours, so it is a photo, or was blurred by "
            "JPEG or by resizing. Save masks as PNG, and resize them by nearest neighbours."
        )
    pixels = dict(zip(map(_as_text, found.tolist()), counts.tolist(), strict=True))
    return np.searchsorted(found, codes).astype("uint8"), MaskValues(path, pixels, indices)


def in_one_form(masks: Sequence[MaskValues]) -> Sequence[MaskValues]:
    """Beside masks of plain indices, a palette only makes them visible, as `predict`'s does."""
    plain = [value_order(value) for each in masks if not each.indices for value in each.pixels]
    if max(plain, default=0) >= _FIRST_COLOUR or not any(0 < x < SMALL_INDICES for x in plain):
        return masks
    return [
        MaskValues(x.path, {str(x.indices.get(key, key)): n for key, n in x.pixels.items()}, {})
        for x in masks
    ]


def common_indices(masks: Sequence[MaskValues]) -> dict[str, int]:
    """Returns each colour's index, if all masks have one palette and it is not just of greys."""
    pairs = {pair for each in masks for pair in each.indices.items()}
    is_one_to_one = len(pairs) == len(dict(pairs)) == len({index for _, index in pairs})
    is_coloured = any(value[0] == "#" for value, _ in pairs)
    return dict(pairs) if is_one_to_one and is_coloured and all(x.indices for x in masks) else {}


def checked_value(argument: str, value: Any, indices: Mapping[str, int]) -> str:
    """Takes a number, a colour as "#ff0000" or "255,0,0", or a tuple of red, green and blue.

    A number among `indices` stands for the colour at that place in the palette.
    """
    text = ",".join(map(str, value)) if isinstance(value, tuple | list) else str(value).strip()
    if text.isdecimal() and int(text) < 2**16:
        return next((x for x, index in indices.items() if index == int(text)), str(int(text)))
    if re.fullmatch("#[0-9a-fA-F]{6}", text):
        return _as_text(int(_colour_codes(np.array(rgb_of(text)))))
    if re.fullmatch(r"\d+(, *\d+){2}", text) and max(rgb := [*map(int, text.split(","))]) < 256:
        return _as_text(int(_colour_codes(np.array(rgb))))
    raise invalid(argument, "values of masks, such as 255, #ff0000 or 255,0,0", value)


def rgb_of(value: str) -> tuple[int, ...]:
    return tuple(bytes.fromhex(value[1:])) if value[0] == "#" else (int(value),) * 3


def value_order(value: str) -> int:
    return _FIRST_COLOUR + int(value[1:], 16) if value[0] == "#" else int(value)


def _as_text(code: int) -> str:
    return str(code) if code < _FIRST_COLOUR else f"#{code - _FIRST_COLOUR:06x}"


def _codes(image: Any) -> tuple[Array, dict[str, int]]:
    if image.mode in ("1", "L") or image.mode.startswith(("I", "F")):
        values = np.asarray(image.convert("L") if image.mode == "1" else image)
        if not (0 <= values.min() <= values.max() < 2**16 and (values % 1 == 0).all()):
            raise ValueError(
                f"its values run from {values.min():g} to {values.max():g}, and a mask's must be "
                "whole numbers from 0 to 65535"
            )
        return values.astype("int32"), {}
    if image.mode == "P":
        return _palette_codes(image)
    rgba = np.asarray(image.convert("RGBA"))
    codes, is_clear = _colour_codes(rgba[..., :3]), rgba[..., 3] < 128
    # A mask that was painted on a transparent layer may well be black.
    if is_clear.any() and not codes[~is_clear].any():
        codes = np.full_like(codes, 255)
    return np.where(is_clear, 0, codes), {}


def _palette_codes(image: Any) -> tuple[Array, dict[str, int]]:
    places, colours = np.asarray(image), np.zeros((256, 3), "uint8")
    colours.flat[: len(image.getpalette())] = image.getpalette()
    codes, used = _colour_codes(colours), np.unique(places).tolist()
    # Programs leave the unused part of a palette black, so an index there stands for itself.
    is_black = codes == 0
    codes = np.where(is_black & (is_black.cumsum() > 1), np.arange(256), codes)
    indices = {_as_text(int(codes[each])): each for each in used}
    if len(indices) < len(used) and image.format != "GIF":
        raise ValueError("its palette does not give each of its indices a colour of its own")
    return codes[places], indices


def _jpeg_codes(image: Any) -> tuple[Array, dict[str, int]]:
    """Undoes the noise that JPEG adds, which is possible for two distant values alone."""
    grey, tint = np.asarray(image.convert("L")), np.ptp(np.asarray(image.convert("RGB")), -1)
    between = np.bincount(grey.ravel(), minlength=256)[_JPEG_NOISE:-_JPEG_NOISE]
    if tint.max() > _JPEG_NOISE or 0 < grey.max() < 128 or between.max() > _CLASS_SHARE * grey.size:
        raise ValueError(
            "JPEG blurs labels, so a mask must be a PNG, GIF or TIFF unless it is black and white"
        )
    return np.where(grey < 128, 0, 255).astype("int32"), {}


def _colour_codes(rgb: Array) -> Array:
    red, green, blue = np.moveaxis(rgb.astype("int32"), -1, 0)
    is_grey = (red == green) & (red == blue)
    return np.asarray(np.where(is_grey, red, _FIRST_COLOUR + (red << 16 | green << 8 | blue)))
