"""The values in mask files. Each is written as text: "7" for an index or a grey, or "#ff0000"."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from keras_capsules._common.arguments import invalid
from keras_capsules._common.types import Array

# Colours are numbered after all greys, which may have 16 bits.
_FIRST_COLOUR = 2**24
# Index masks stay below this, while masks that are meant to be looked at spread their greys out.
_SMALL_INDICES = 64


@dataclass(frozen=True)
class MaskValues:
    """What one file holds.

    Attributes:
        counts: How many pixels each of `values` has.
        indices: Each value's place in the file's palette, if it has one.
        solid_grey: How many pixels lie inside areas that are neither black nor white.
        is_black_on_clear: Whether its only paint is black, which then has the value 255.
    """

    path: Path
    values: tuple[str, ...]
    counts: tuple[int, ...]
    indices: dict[str, int]
    solid_grey: int
    is_black_on_clear: bool

    @property
    def pixels(self) -> Counter[str]:
        pixels: Counter[str] = Counter()
        for value, count in zip(self.values, self.counts, strict=True):
            pixels[value] += count
        return pixels


def in_one_form(masks: Sequence[MaskValues]) -> Sequence[MaskValues]:
    """Settles what a file leaves open by what the others hold."""
    # Beside masks that are painted in another colour, black is the background.
    if any(not x.is_black_on_clear and set(x.values) != {"0"} for x in masks):
        masks = [replace(x, values=("0", "0")) if x.is_black_on_clear else x for x in masks]
    # Beside masks of plain indices, a palette only makes them visible, as `predict`'s does.
    plain = [value_order(value) for each in masks if not each.indices for value in each.values]
    if max(plain, default=0) >= _FIRST_COLOUR or not any(0 < x < _SMALL_INDICES for x in plain):
        return masks
    return [
        replace(x, values=tuple(str(x.indices.get(each, each)) for each in x.values), indices={})
        for x in masks
    ]


def common_indices(masks: Sequence[MaskValues]) -> dict[str, int]:
    """Returns each colour's index, if one palette covers all masks and is not just of greys."""
    pairs = {pair for each in masks for pair in each.indices.items()}
    indices = dict(pairs)
    is_one_to_one = len(pairs) == len(indices) == len(set(indices.values()))
    is_coloured = any(value[0] == "#" for value in indices)
    covers_all = all(value in indices for each in masks for value in each.values)
    return indices if is_one_to_one and is_coloured and covers_all else {}


def checked_value(argument: str, value: Any, indices: Mapping[str, int]) -> str:
    """Takes a number, a colour as "#ff0000" or "255,0,0", or a tuple of red, green and blue.

    A number among `indices` stands for the colour at that place in the palette.
    """
    text = ",".join(map(str, value)) if isinstance(value, tuple | list) else str(value).strip()
    if text.isdecimal() and int(text) < 2**16:
        return next((x for x, index in indices.items() if index == int(text)), str(int(text)))
    if re.fullmatch("#[0-9a-fA-F]{6}", text):
        return as_text(int(colour_codes(np.array(rgb_of(text)))))
    if re.fullmatch(r"\d+(, *\d+){2}", text) and max(rgb := [*map(int, text.split(","))]) < 256:
        return as_text(int(colour_codes(np.array(rgb))))
    raise invalid(argument, "values of masks, such as 255, #ff0000 or 255,0,0", value)


def rgb_of(value: str) -> tuple[int, ...]:
    return tuple(bytes.fromhex(value[1:])) if value[0] == "#" else (int(value),) * 3


def value_order(value: str) -> int:
    return _FIRST_COLOUR + int(value[1:], 16) if value[0] == "#" else int(value)


def as_text(code: int) -> str:
    return str(code) if code < _FIRST_COLOUR else f"#{code - _FIRST_COLOUR:06x}"


def colour_codes(rgb: Array) -> Array:
    red, green, blue = np.moveaxis(rgb.astype("int32"), -1, 0)
    is_grey = (red == green) & (red == blue)
    return np.asarray(np.where(is_grey, red, _FIRST_COLOUR + (red << 16 | green << 8 | blue)))
