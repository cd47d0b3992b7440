"""The dtype policy of a ready model's first layers."""

import keras


def input_policy() -> str | None:
    """Keeps raw pixels, which may be 16-bit, from overflowing under mixed_float16."""
    return "float32" if keras.config.dtype_policy().name == "mixed_float16" else None
