"""Checking an array of multichannel series."""

import numpy as np

from keras_capsules._common.types import Array, Shape, could_match


def check_series(series: Array, name: str, shape: Shape) -> None:
    """Takes `(steps, channels)` as `shape`, with None for a size that is open."""
    if series.dtype.kind not in "biuf" or not could_match(series.shape[1:], shape):
        steps, channels = shape
        raise ValueError(
            f"{name} must be numbers of shape (samples, {steps or 'steps'}, "
            f"{channels or 'channels'}). Received: {series.dtype} of shape {series.shape}. Put the "
            "channels last, and pad series of several lengths with zeros at their ends."
        )
    if (is_missing := ~np.isfinite(series)).any():
        sample, step, channel = np.unravel_index(is_missing.argmax(), series.shape)
        raise ValueError(
            f"{name} has {is_missing.sum():,} missing value(s). The first is "
            f"{series[sample, step, channel]} in sample {sample}, step {step}, channel {channel}. "
            "Fill them in, for example by interpolation, or leave those samples out."
        )
