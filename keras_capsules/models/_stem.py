"""Choices that the first layers of all ready models share."""

import keras


def input_policy() -> str | None:
    """Keeps raw pixels, which may be 16-bit, from overflowing under mixed_float16."""
    return "float32" if keras.config.dtype_policy().name == "mixed_float16" else None


def batch_normalization(dtype: str | None) -> keras.layers.Layer:
    # The usual momentum of 0.99 leaves stale statistics after a short run.
    return keras.layers.BatchNormalization(momentum=0.9, dtype=dtype)
