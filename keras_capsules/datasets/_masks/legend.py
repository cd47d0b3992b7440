"""Which class each value in the masks stands for."""

import warnings
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from keras_capsules._common.arguments import invalid, spelled
from keras_capsules._common.types import Array
from keras_capsules.datasets._masks.mask_file import NOISE
from keras_capsules.datasets._masks.values import (
    MaskValues,
    checked_value,
    common_indices,
    value_order,
)

VOID = 255

_BINARY_NAMES = ("background", "foreground")
_RARE_SHARE = 1e-5
# Greys that are meant to be told apart by eye are at least this light, unlike a few indices.
_FIRST_GREY = 24
# Narrow soft edges leave at least so many greys, and hardly any inside an area of grey.
_FEW_GREYS, _SOLID_SHARE = 2, 0.02
# Wide ones leave at least so many light greys, on at most this share of the pixels.
_MANY_GREYS, _EDGE_SHARE = 16, 0.1
# A mask that once was a JPEG has at least so many values that are almost white.
_MANY_WHITES = 4


@dataclass(frozen=True)
class Legend:
    """`numbers` gives each value its class, or `VOID`."""

    class_names: tuple[str, ...]
    numbers: dict[str, int]

    @classmethod
    def given(
        cls, classes: Mapping[Any, str], void: Collection[str], indices: Mapping[str, int]
    ) -> Self:
        """Takes a name for each value. Values of one name make one class."""
        if not isinstance(classes, Mapping):
            raise invalid("classes", "a dict with a name for each value of the masks", classes)
        named = {checked_value("classes", x, indices): str(name) for x, name in classes.items()}
        named = {value: name for value, name in named.items() if value not in void}
        names = tuple(dict.fromkeys(named.values()))
        if len(names) == 2:
            # The first of two classes is the background, however they were listed.
            lowest = named[min(named, key=lambda x: indices.get(x, value_order(x)))]
            first = next((x for x in names if x.casefold() == _BINARY_NAMES[0]), lowest)
            names = names if names[0] == first else names[::-1]
        numbers = {value: names.index(name) for value, name in named.items()}
        return cls(names, numbers | dict.fromkeys(void, VOID))

    @classmethod
    def found_in(cls, masks: Sequence[MaskValues], void: Collection[str] | None) -> Self:
        """Makes a class of each value. Without `void`, 255 is void among small indices."""
        pixels: Counter[str] = Counter()
        for each in masks:
            pixels.update(each.pixels)
        indices = common_indices(masks)
        index_of = {x: indices.get(x, value_order(x)) for x in pixels}
        voided = list(void or ())
        values = sorted(set(pixels) - set(voided), key=index_of.__getitem__)
        if binary := _as_binary(masks, {each: pixels[each] for each in values}):
            return cls(_BINARY_NAMES, binary | dict.fromkeys(voided, VOID))
        others = [index_of[each] for each in values[:-1]]
        if void is None and len(others) > 1 and index_of[values[-1]] in (VOID, 2**16 - 1):
            is_of_indices = indices or 1 in others or max(others) < _FIRST_GREY + len(others)
            voided += [values.pop()] if is_of_indices else []
        _warn_of_rare_values(masks, {each: pixels[each] for each in values})
        names = tuple(str(indices[each]) if each in indices else each for each in values)
        numbers = {value: number for number, value in enumerate(values)}
        return cls(names, numbers | dict.fromkeys(voided, VOID))

    @property
    def void_values(self) -> list[str]:
        return [value for value, number in self.numbers.items() if number == VOID]

    def lookup_table(self, mask: MaskValues) -> Array:
        """Returns the class of each of a file's values, and refuses one that has none."""
        numbers = []
        for value, count in zip(mask.values, mask.counts, strict=True):
            # Black at index 1 is still the value 0, so an index serves only an unknown colour.
            number = self.numbers.get(value, self.numbers.get(str(mask.indices.get(value))))
            if number is None:
                raise ValueError(
                    f"The mask '{mask.path}' has the unknown value {value} in {count:,} pixel(s). "
                    f"The known ones are {', '.join(list(self.numbers)[:30])}. Mend the mask, name "
                    f"the value with {spelled('classes')}, or leave it out with {spelled('void')}."
                )
            numbers.append(number)
        return np.array(numbers, "uint8")


def _as_binary(masks: Sequence[MaskValues], pixels: Mapping[str, int]) -> dict[str, int] | None:
    """Returns the numbers of a background and a foreground, if the values come to just those."""
    if len(pixels) == 2 and "0" in pixels:
        return {each: int(each != "0") for each in pixels}
    # Some tools write a foreground as 1 and others as 255, but none writes both in one file.
    if set(pixels) == {"0", "1", "255"} and not any({"1", "255"} <= set(x.values) for x in masks):
        path = next(each.path for each in masks if "255" in each.values)
        warnings.warn(
            f"Some masks hold 1 and others 255, as '{path}' does, so both are the foreground. If "
            f"255 marks pixels without a label, pass it as {spelled('void')}.",
            stacklevel=2,
        )
        return {"0": 0, "255": 1, "1": 1}
    if not _are_blurred(masks, {value_order(value): count for value, count in pixels.items()}):
        return None
    warnings.warn(
        "The masks are black and white with greys between, as soft edges or JPEG leave. Values "
        f"from 128 up are the foreground. If the greys are classes, pass {spelled('classes')}.",
        stacklevel=2,
    )
    return {"0": 0, "255": 1} | {str(each): int(each >= 128) for each in range(256)}


def _are_blurred(masks: Sequence[MaskValues], pixels: Mapping[int, int]) -> bool:
    """Tells black and white with soft edges, or with JPEG's noise, from classes in grey."""
    if not 128 <= max(pixels, default=0) < 256:
        return False
    greys = [count for value, count in pixels.items() if NOISE < value < 256 - NOISE]
    if len(greys) >= _FEW_GREYS and sum(x.solid_grey for x in masks) < _SOLID_SHARE * sum(greys):
        return True
    light, white = (sum(value >= least for value in pixels) for least in (128, 256 - NOISE))
    has_many = light >= _MANY_GREYS or white >= _MANY_WHITES
    return has_many and sum(greys) <= _EDGE_SHARE * sum(pixels.values())


def _warn_of_rare_values(masks: Sequence[MaskValues], pixels: Mapping[str, int]) -> None:
    least = _RARE_SHARE * sum(pixels.values())
    if rare := [value for value, count in pixels.items() if count < max(least, 10)]:
        path = next(each.path for each in masks if rare[0] in each.values)
        warnings.warn(
            f"The mask value(s) {', '.join(rare[:10])} cover hardly any pixels, and become classes "
            f"all the same. {rare[0]} is in '{path}'. If they are slips, mend them or pass them as "
            f"{spelled('void')}.",
            stacklevel=2,
        )
