"""The check on every image model's `input_shape`."""

from typing import Any

from keras_capsules._arguments import invalid, positive_ints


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
