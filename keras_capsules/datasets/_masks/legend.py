"""Which class each value in the masks stands for."""

import warnings
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from keras_capsules._common.arguments import invalid, spelled
from keras_capsules._common.types import Array
from keras_capsules.datasets._masks.values import MaskValues, checked_value, value_order

VOID = 255

_BINARY_NAMES = ("background", "foreground")
# Index masks stay below this, while masks that are meant to be looked at spread their greys out.
_SMALL_INDICES = 64
_RARE_SHARE = 1e-5
# Soft edges and JPEG leave at least so many light greys, on at most this share of the pixels.
_MANY_GREYS, _EDGE_SHARE = 16, 0.1


@dataclass(frozen=True)
class Legend:
    """`numbers` gives each value its class, or `VOID`."""

    class_names: tuple[str, ...]
    numbers: dict[str, int]

    @classmethod
    def given(cls, classes: Mapping[Any, str], void: Collection[str]) -> Self:
        """Takes a name for each value. Values of one name make one class."""
        if not isinstance(classes, Mapping):
            raise invalid("classes", "a dict with a name for each value of the masks", classes)
        named = {checked_value("classes", value): str(name) for value, name in classes.items()}
        named = {value: name for value, name in named.items() if value not in void}
        names = tuple(dict.fromkeys(named.values()))
        numbers = {value: names.index(name) for value, name in named.items()}
        return cls(names, numbers | dict.fromkeys(void, VOID))

    @classmethod
    def found_in(cls, masks: Sequence[MaskValues], void: Collection[str] | None) -> Self:
        """Makes a class of each value. Without `void`, 255 is void among small indices."""
        pixels: Counter[str] = Counter()
        for each in masks:
            pixels.update(each.pixels)
        indices = _common_indices(masks)
        # The names of a value are the value itself, and its index in a palette that all share.
        index_of = {x: indices.get(x, value_order(x)) for x in pixels}
        voided = [x for x in pixels if {x, str(index_of[x])} & set(void or ())]
        values = sorted(set(pixels) - set(voided), key=index_of.__getitem__)
        if binary := _as_binary(masks, {each: pixels[each] for each in values}):
            return cls(_BINARY_NAMES, binary | dict.fromkeys([*voided, *(void or ())], VOID))
        others = [index_of[each] for each in values[:-1]]
        if void is None and len(others) > 1 and index_of[values[-1]] == VOID:
            is_of_indices = max(others) < _SMALL_INDICES or 1 in others
            voided += [values.pop()] if is_of_indices else []
        _warn_of_rare_values(masks, {each: pixels[each] for each in values})
        names = tuple(str(indices[each]) if each in indices else each for each in values)
        numbers = {value: number for number, value in enumerate(values)}
        return cls(names, numbers | dict.fromkeys([*voided, *(void or ())], VOID))

    @property
    def void_values(self) -> list[str]:
        return [value for value, number in self.numbers.items() if number == VOID]

    def lookup_table(self, mask: MaskValues) -> Array:
        """Returns the class of each of a file's values, and refuses one that has none."""
        numbers = []
        for value, count in mask.pixels.items():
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


def _common_indices(masks: Sequence[MaskValues]) -> dict[str, int]:
    """Returns each colour's index, if all masks have one palette and it is not just of greys."""
    pairs = {pair for each in masks for pair in each.indices.items()}
    is_one_to_one = len(pairs) == len(dict(pairs)) == len({index for _, index in pairs})
    is_coloured = any(value[0] == "#" for value, _ in pairs)
    return dict(pairs) if is_one_to_one and is_coloured and all(x.indices for x in masks) else {}


def _as_binary(masks: Sequence[MaskValues], pixels: Mapping[str, int]) -> dict[str, int] | None:
    """Returns the numbers of a background and a foreground, if the values come to just those."""
    if len(pixels) == 2 and "0" in pixels:
        return {each: int(each != "0") for each in pixels}
    # Some tools write a foreground as 1 and others as 255, but none writes both in one file.
    if set(pixels) == {"0", "1", "255"} and not any({"1", "255"} <= set(x.pixels) for x in masks):
        return {"0": 0, "255": 1, "1": 1}
    if not pixels or max(map(value_order, pixels)) > 255:
        return None
    middle = sum(count for value, count in pixels.items() if 16 < int(value) < 240)
    light = sum(int(each) >= 128 for each in pixels)
    if light < _MANY_GREYS or middle > _EDGE_SHARE * sum(pixels.values()):
        return None
    warnings.warn(
        "The masks are black and white with greys between, as soft edges or JPEG leave. Values "
        f"from 128 up are the foreground. If the greys are classes, pass {spelled('classes')}.",
        stacklevel=2,
    )
    return {"0": 0, "255": 1} | {str(each): int(each >= 128) for each in range(256)}


def _warn_of_rare_values(masks: Sequence[MaskValues], pixels: Mapping[str, int]) -> None:
    least = _RARE_SHARE * sum(pixels.values())
    if rare := [value for value, count in pixels.items() if count < max(least, 10)]:
        path = next(each.path for each in masks if rare[0] in each.pixels)
        warnings.warn(
            f"The mask value(s) {', '.join(rare[:10])} cover hardly any pixels, and become classes "
            f"all the same. {rare[0]} is in '{path}'. If they are slips, mend them or pass them as "
            f"{spelled('void')}.",
            stacklevel=2,
        )
