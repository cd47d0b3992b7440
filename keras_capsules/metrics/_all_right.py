"""Accuracy on images that hold several classes."""

from typing import Any

import keras
from keras import ops

from keras_capsules._common.labels import encode_labels
from keras_capsules._common.saving import saveable
from keras_capsules._common.types import Tensor


@saveable
class AllRightAccuracy(keras.metrics.Mean):
    """The share of samples in which every labelled class scores above every other.

    With two labels, the two longest capsules must be just those: one right earns nothing, and
    nor does a tie. Labels are multi-hot, one-hot or integers.

    Example:
        >>> scores = np.array([[0.9, 0.8, 0.1], [0.9, 0.1, 0.8]])
        >>> float(kc.metrics.AllRightAccuracy()(np.array([[1, 1, 0], [1, 1, 0]]), scores))
        0.5
    """

    def __init__(self, *, name: str = "all_right_accuracy", dtype: Any = None) -> None:
        super().__init__(name=name, dtype=dtype)
        self._direction = "up"  # Tells `EarlyStopping` which way is better.

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> None:
        scores = ops.cast(y_pred, self.dtype)
        is_true = encode_labels(ops.convert_to_tensor(y_true), tuple(scores.shape)).targets > 0.5
        weakest = ops.min(ops.where(is_true, scores, float("inf")), -1)
        strongest_other = ops.max(ops.where(is_true, float("-inf"), scores), -1)
        is_right = ops.logical_and(weakest > strongest_other, ops.any(is_true, -1))
        super().update_state(ops.cast(is_right, self.dtype), sample_weight)
