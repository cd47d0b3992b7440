"""The convolutions of the compact models, planned from the size of the images."""

import math
from dataclasses import dataclass, replace

import keras

from keras_capsules._common.arguments import one_of, positive_int, share_below_one
from keras_capsules._common.types import Tensor
from keras_capsules.models._stock_layers import (
    Conv2D,
    MaxPooling2D,
    batch_normalization,
    input_policy,
)

# A stem halves each side until it is this long or less.
_FINAL_SIDE = 8
# The residual stem goes further, and has at least this many stages.
_RESIDUAL_FINAL_SIDE = 4
_RESIDUAL_STAGES = 3
_MIN_RESIDUAL_FILTERS = 16


@dataclass(frozen=True)
class _Layout:
    # The width of each convolution, in multiples of `filters`. The last one repeats as needed.
    widths: tuple[int, ...]
    # The index of the convolution that never halves its input, and only adds depth.
    plain_stage: int
    # The first convolution halves a side only if it is longer than this.
    full_resolution_side: int


_LAYOUTS = {
    "strided": _Layout((1, 2, 2, 4), plain_stage=2, full_resolution_side=64),
    "pooled": _Layout((1, 1, 2, 2), plain_stage=1, full_resolution_side=_FINAL_SIDE),
}


@dataclass(frozen=True)
class Stage:
    """One convolution, and the grid that it gives. A residual stage adds a second one to it."""

    filters: int
    strides: tuple[int, ...]
    grid: tuple[int, ...]
    pools: bool
    is_residual: bool = False


def plan_stem(stem: str, grid: tuple[int, ...], filters: int) -> list[Stage]:
    if one_of("stem", stem, (*_LAYOUTS, "residual")) == "residual":
        return _plan_residual(grid, positive_int("filters", filters))
    layout = _LAYOUTS[stem]
    widths = [positive_int("filters", filters) * each for each in layout.widths]
    stages: list[Stage] = []
    while (index := len(stages)) < len(widths) or max(grid) > _FINAL_SIDE:
        limit = _FINAL_SIDE if index else layout.full_resolution_side
        strides = tuple(2 if side > limit and index != layout.plain_stage else 1 for side in grid)
        grid = tuple(math.ceil(side / stride) for side, stride in zip(grid, strides, strict=True))
        pools = stem == "pooled" and max(strides) > 1
        stages.append(Stage(widths[min(index, len(widths) - 1)], strides, grid, pools))
    return stages


def _plan_residual(grid: tuple[int, ...], filters: int) -> list[Stage]:
    """Counts widths back from the last stage, so that a larger image adds only narrow ones."""
    steps: list[tuple[tuple[int, ...], tuple[int, ...]]] = []
    while max(grid) > _RESIDUAL_FINAL_SIDE:
        strides = tuple(2 if side > _RESIDUAL_FINAL_SIDE else 1 for side in grid)
        grid = tuple(math.ceil(side / stride) for side, stride in zip(grid, strides, strict=True))
        steps.append((strides, grid))
    steps += [((1, 1), grid)] * (_RESIDUAL_STAGES - len(steps))
    least = min(filters, _MIN_RESIDUAL_FILTERS)
    widths = [max(least, 4 * filters >> later) for later in reversed(range(len(steps)))]
    return [
        Stage(width, strides, grid, pools=max(strides) > 1, is_residual=True)
        for width, (strides, grid) in zip(widths, steps, strict=True)
    ]


def apply_stem(x: Tensor, stages: list[Stage], dropout: float) -> Tensor:
    for stage in stages:
        x = _convolve(x, stage, is_first=stage is stages[0])
        if stage.is_residual:
            plain = replace(stage, strides=(1, 1), pools=False)
            x = keras.layers.Add()([x, _convolve(x, plain, is_first=False)])
    return keras.layers.Dropout(float(dropout))(x) if share_below_one("dropout", dropout) else x


def _convolve(x: Tensor, stage: Stage, *, is_first: bool) -> Tensor:
    dtype = input_policy() if is_first else None
    x = Conv2D(
        stage.filters,
        3,
        strides=1 if stage.pools else stage.strides,
        padding="same",
        use_bias=False,
        data_format="channels_last",
        dtype=dtype,
    )(x)
    if stage.pools:
        # Pooling comes before batch normalisation, which then has a quarter of the work.
        x = MaxPooling2D(stage.strides, padding="same", data_format="channels_last", dtype=dtype)(x)
    x = batch_normalization(dtype)(x)
    # A cap on the first activation bounds all later ones. TFLite can fuse a cap of 6.
    return keras.layers.ReLU(max_value=6 if is_first else None)(x)
