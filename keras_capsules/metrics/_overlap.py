"""Keras metrics of how well predicted masks overlap true ones."""

from fractions import Fraction
from typing import Any

import keras
from keras import ops

from keras_capsules._common.arguments import boolean, number
from keras_capsules._common.saving import saveable
from keras_capsules._common.types import Config, Tensor, could_match


class _Overlap(keras.metrics.Metric):
    """Keeps the weighted sums of a numerator and a denominator, given by each sample."""

    def __init__(self, whole_clips: bool, name: str, dtype: Any) -> None:
        super().__init__(name=name, dtype=dtype)
        self._direction = "up"
        self.whole_clips = boolean("whole_clips", whole_clips)
        self.sums = self.add_variable((2,), "zeros", name="sums")

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Any = None) -> None:
        true, predicted = _checked_masks(y_true, y_pred)
        shared, either = (
            ops.sum(ops.cast(pixels, self.dtype), (2, 3))
            for pixels in (true & predicted, true | predicted)
        )
        weights = ops.ones_like(shared)
        if sample_weight is not None:
            sample_weight = ops.cast(sample_weight, self.dtype)
            if len(sample_weight.shape) > 2:
                sample_weight = ops.max(sample_weight, tuple(range(2, len(sample_weight.shape))))
            is_per_clip = len(sample_weight.shape) == 1
            weights = weights * (sample_weight[:, None] if is_per_clip else sample_weight)
        if self.whole_clips:
            is_labelled = ops.cast(weights > 0, self.dtype)
            shared, either = (ops.sum(each * is_labelled, 1) for each in (shared, either))
            weights = ops.max(weights, 1)
        terms = [ops.sum(weights * each) for each in self._terms(shared, either)]
        self.sums.assign_add(ops.stack(terms))

    def result(self) -> Tensor:
        return ops.divide_no_nan(self.sums[0], self.sums[1])

    def get_config(self) -> Config:
        return {**super().get_config(), "whole_clips": self.whole_clips}

    def _terms(self, shared: Tensor, either: Tensor) -> tuple[Tensor, Tensor | float]:
        raise NotImplementedError


@saveable
class MeanSampleIoU(_Overlap):
    """The mean, over samples, of intersection over union. Two empty masks score 1.

    Masks are `(batch, height, width)` or `(batch, frames, height, width)`, with or without a
    last axis of size 1. Values above 0.5 are inside. Each frame is a sample, and
    `sample_weight` is `(batch,)` or `(batch, frames)`. Keras's `MeanIoU` is another measure,
    a mean over classes.

    Args:
        whole_clips: Make each clip one sample, of all its frames whose weight is above 0.

    Example:
        >>> float(kc.metrics.MeanSampleIoU()([[[1, 1], [0, 0]]], [[[0.9, 0.2], [0.1, 0.5]]]))
        0.5
    """

    def __init__(
        self, *, whole_clips: bool = False, name: str = "mean_iou", dtype: Any = None
    ) -> None:
        super().__init__(whole_clips, name, dtype)

    def _terms(self, shared: Tensor, either: Tensor) -> tuple[Tensor, float]:
        return ops.where(either > 0, shared / ops.maximum(either, 1.0), 1.0), 1.0


@saveable
class OverallIoU(_Overlap):
    """The sum of all intersections over that of all unions, which favours large actors.

    It takes what `MeanSampleIoU` does, and gives 0 while all masks are empty.
    """

    def __init__(
        self, *, whole_clips: bool = False, name: str = "overall_iou", dtype: Any = None
    ) -> None:
        super().__init__(whole_clips, name, dtype)

    def _terms(self, shared: Tensor, either: Tensor) -> tuple[Tensor, Tensor]:
        return shared, either


@saveable
class PrecisionAtIoU(_Overlap):
    """The share of samples whose IoU is strictly above `threshold`.

    It takes what `MeanSampleIoU` does. Its default name is like `"precision_at_50"`.
    """

    def __init__(
        self,
        threshold: float = 0.5,
        *,
        whole_clips: bool = False,
        name: str | None = None,
        dtype: Any = None,
    ) -> None:
        threshold = number("threshold", threshold, 0, 1)
        super().__init__(whole_clips, name or f"precision_at_{100 * threshold:g}", dtype)
        self.threshold = threshold

    def get_config(self) -> Config:
        return {**super().get_config(), "threshold": self.threshold}

    def _terms(self, shared: Tensor, either: Tensor) -> tuple[Tensor, float]:
        return _exceeds(shared, either, Fraction(self.threshold).limit_denominator(10_000)), 1.0


@saveable
class MeanPrecisionAtIoU(_Overlap):
    """The mean of `PrecisionAtIoU` at 0.50, 0.55, ... 0.95.

    Papers on A2D Sentences of about 2020 call this mAP. Unlike COCO's, it ranks nothing.
    It takes what `MeanSampleIoU` does.
    """

    def __init__(
        self, *, whole_clips: bool = False, name: str = "mean_precision", dtype: Any = None
    ) -> None:
        super().__init__(whole_clips, name, dtype)

    def _terms(self, shared: Tensor, either: Tensor) -> tuple[Tensor, float]:
        passed = [_exceeds(shared, either, Fraction(each, 100)) for each in range(50, 100, 5)]
        return sum(passed), float(len(passed))


def _exceeds(shared: Tensor, either: Tensor, threshold: Fraction) -> Tensor:
    # Cross-multiply, since a rounded quotient could exceed a threshold that it equals.
    shared, either = (ops.where(either > 0, each, 1.0) for each in (shared, either))
    return ops.cast(shared * threshold.denominator > either * threshold.numerator, shared.dtype)


def _checked_masks(y_true: Tensor, y_pred: Tensor) -> list[Tensor]:
    """Returns both as `(batch, frames, height, width)` booleans."""
    masks = [ops.convert_to_tensor(each) for each in (y_true, y_pred)]
    given = [tuple(each.shape) for each in masks]
    masks = [each[..., 0] if each.shape[3:][-1:] == (1,) else each for each in masks]
    true, predicted = (tuple(each.shape) for each in masks)
    if not could_match(true, predicted) or len(true) not in (3, 4):
        raise ValueError(
            "True and predicted masks must have one shape: (batch, height, width) or (batch, "
            f"frames, height, width). Received: shapes {given[0]} and {given[1]}."
        )
    masks = [ops.cast(each, "float32") > 0.5 for each in masks]
    return [each if len(true) == 4 else each[:, None] for each in masks]
