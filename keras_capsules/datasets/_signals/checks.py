"""Warnings about series that can be read, but from which a network would learn the wrong thing."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from keras_capsules._common.arguments import spelled
from keras_capsules._common.types import Array

_MIN_STEPS = 5
_MOST_ZEROS = 0.01


def warn_of_odd_channels(series: Sequence[Array], names: Sequence[str] | None, path: Path) -> None:
    """A time or a label among the channels gives the class away, and the accuracy is then false."""
    if not (long := [each for each in series if len(each) >= _MIN_STEPS]):
        return
    never_falls = np.all([(each[1:] >= each[:-1]).all(0) for each in long], 0)
    is_steady = np.all([(each == each[0]).all(0) for each in long], 0)
    differs = np.ptp([each[0] for each in long], 0) > 0
    for at in np.flatnonzero(never_falls & (differs | ~is_steady)).tolist():
        sign = "never falls within a series, as if it were a time"
        if is_steady[at]:
            sign = "has one value for each series, as if it were a label"
        warnings.warn(
            f"The channel {repr(names[at]) if names else at + 1} of '{path}' {sign}. If it is, "
            f"remove it, or choose the others with {spelled('columns')}.",
            stacklevel=2,
        )


def warn_of_inner_zeros(series: Sequence[Array], path: Path) -> None:
    share = sum((~each.any(1)).sum() for each in series) / sum(map(len, series))
    if share > _MOST_ZEROS:
        warnings.warn(
            f"The series in '{path}' vary in length, so the {share:.0%} of their steps that are "
            "zero in every channel will count as padding. If they matter, add 1 to a channel, or "
            "cut all series to one length.",
            stacklevel=2,
        )


def warn_of_wide_tables(series: Sequence[Array], path: Path) -> None:
    steps, channels = max(each.shape for each in series)
    if channels > steps:
        warnings.warn(
            f"The files in '{path}' are read with a row for each step, though they then have "
            f"{channels} channels and just {steps} step(s). If a row is a channel, transpose them.",
            stacklevel=2,
        )
