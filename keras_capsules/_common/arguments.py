"""Argument checks. Each returns the value in the plain type that a config can hold."""

import inspect
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Integral, Real
from typing import Any, TypeVar

import numpy as np

_Choice = TypeVar("_Choice")


# While the command runs, this maps the library's arguments to the flags that set them.
_flags: dict[str, str] = {}


@contextmanager
def naming_flags(flags: Mapping[str, str]) -> Iterator[None]:
    """Inside the block, errors and warnings name these flags in place of their arguments."""
    _flags.update(flags)
    try:
        yield
    finally:
        _flags.clear()


def spelled(name: str, value: object = None) -> str:
    """Writes an argument, with a value if one is given, the way that the user would type it."""
    if not (flag := _flag(name)):
        return f"`{name}`" if value is None else f"`{name}={value!r}`"
    return flag if value is None or value is True else f"{flag} {value}"


def _flag(name: str) -> str | None:
    return name if name.startswith("--") else _flags.get(name)


def invalid(name: str, allowed: str, value: object, fix: str = "") -> ValueError:
    """Makes an error that names the argument, what is allowed, what arrived and the fix."""
    received = repr(value) if _flag(name) else f"{name}={value!r}"
    return ValueError(f"{spelled(name)} must be {allowed}. Received: {received}. {fix}".rstrip())


def positive_int(name: str, value: Any) -> int:
    if not _is_positive_int(value):
        raise invalid(name, "a positive integer", value)
    return int(value)


def batch_size_or_default(value: Any) -> int:
    """Returns Keras's default batch size for None."""
    return 32 if value is None else positive_int("batch_size", value)


def whole_number(name: str, value: Any) -> int:
    if not (isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0):
        raise invalid(name, "a whole number of at least 0", value)
    return int(value)


def positive_ints(name: str, value: Any, count: int | None = None) -> tuple[int, ...]:
    """Accepts `count` positive integers (any number, if None), or one that stands for all."""
    values = value if isinstance(value, Sequence) else [value] * (count or 1)
    if count not in (None, len(values)) or not all(map(_is_positive_int, values)):
        several = "them" if count is None else f"{count} of them"
        raise invalid(name, f"a positive integer or a tuple of {several}", value)
    return tuple(map(int, values))


def number(name: str, value: Any, low: float = 0, high: float = math.inf) -> float:
    """Accepts a finite number from `low` to `high`, both included."""
    if not (_is_finite_number(value) and low <= value <= high):
        limits = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise invalid(name, f"a number {limits}", value)
    return float(value)


def positive_number(name: str, value: Any) -> float:
    if not (_is_finite_number(value) and value > 0):
        raise invalid(name, "a number above 0", value)
    return float(value)


def share_below_one(name: str, value: Any) -> float:
    if not (_is_finite_number(value) and 0 <= value < 1):
        raise invalid(name, "a number from 0 to below 1", value)
    return float(value)


def boolean(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise invalid(name, "True or False", value)
    return bool(value)


def one_of(name: str, value: _Choice, choices: Collection[_Choice]) -> _Choice:
    if value not in list(choices):
        raise invalid(name, f"one of {', '.join(map(repr, choices))}", value)
    return value


def by_name(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """Returns the arguments of a call to `method`, with names for those that came by position."""
    return dict(**inspect.signature(method).bind_partial(*args).arguments, **kwargs)


def _is_finite_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def _is_positive_int(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) > 0


def image_shape(input_shape: Any, *, least: int, fix: str) -> tuple[int, int, int]:
    """Returns height, width and channels, if both sides are at least `least`."""
    try:
        height, width, channels = positive_ints("input_shape", tuple(input_shape), 3)
    except (TypeError, ValueError):
        raise invalid(
            "input_shape",
            "(height, width, channels), all known",
            input_shape,
            "Leave out the batch axis; a grey image has 1 channel.",
        ) from None
    if min(height, width) < least:
        allowed = f"at least {least}x{least}, as (height, width, channels)"
        raise invalid("input_shape", allowed, input_shape, fix)
    return height, width, channels
