"""Checks on arrays of samples that are about to enter a file."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_capsules._common.arguments import spelled
from keras_capsules._common.types import Array, Shape, could_match


def checked_samples(argument: str, values: Any, sample_shape: Shape | None) -> Array:
    """Returns `values` as an array of finite samples, each of `sample_shape` if known."""
    try:
        samples = np.asarray(values)
    except ValueError as error:
        raise ValueError(
            f"{spelled(argument)} must be an array of samples of one shape, without labels. "
            f"Received: a {type(values).__name__} of parts with different shapes."
        ) from error
    if samples.dtype.kind in "OSUc" or samples.ndim == 0:
        raise ValueError(
            f"{spelled(argument)} must be an array of numbers, one sample to a row. "
            f"Received: a {type(values).__name__} of dtype {samples.dtype}."
        )
    if sample_shape is not None:
        samples = _with_shape(argument, samples, tuple(sample_shape))
    if not np.isfinite(samples).all():
        row = np.argwhere(~np.isfinite(samples))[0][0]
        raise ValueError(
            f"{spelled(argument)} must be finite. Received: NaN or infinity in sample {row}."
        )
    return samples


def check_equal_counts(argument: str, arrays: Mapping[str, Array]) -> None:
    counts = {name: len(samples) for name, samples in arrays.items()}
    if len(set(counts.values())) > 1:
        raise ValueError(
            f"{spelled(argument)} must have as many samples for each input. Received: {counts}."
        )


def _with_shape(argument: str, samples: Array, shape: tuple[int | None, ...]) -> Array:
    received = samples.shape
    # Keras accepts grey images without their channel axis, so this does too.
    if samples.ndim == len(shape) and shape[-1:] == (1,):
        samples = samples[..., None]
    if not could_match(samples.shape[1:], shape):
        fix = (
            " Add a batch axis: `x[None]`, or `.batch(32)` on a dataset."
            if received == shape
            else ""
        )
        raise ValueError(
            f"{spelled(argument)} must have shape ({', '.join(map(str, ['samples', *shape]))}). "
            f"Received: shape {received}.{fix}"
        )
    return samples
