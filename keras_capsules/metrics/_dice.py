"""The Dice coefficient, which Keras has as a loss but not as a metric."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_capsules._common.arguments import invalid, positive_int
from keras_capsules._common.labels import checked_void
from keras_capsules._common.masks import encode_masks
from keras_capsules._common.saving import constructor_config, saveable
from keras_capsules._common.types import Config, Tensor


@saveable
class Dice(keras.metrics.Metric):
    """The mean, over classes, of twice the overlap of two masks over the sum of their areas.

    Areas are added up over all samples. A class that is neither in the masks nor predicted is
    left out of the mean, and if all are, the result is 1. Each pixel counts for its best class, or,
    with a single score, as present above 0.5. Masks are as for `kc.losses.MarginLoss`.

    For IoU, use `keras.metrics.MeanIoU(num_classes, sparse_y_pred=False)`.

    Args:
        num_classes: The number of scores for each pixel.
        target_class_ids: The classes to take the mean over, such as `[1]` to leave out a
            background. None selects all.
        ignore_class: The label of pixels that do not count.

    Example:
        >>> scores = np.array([[[0.1, 0.9], [0.2, 0.8], [0.7, 0.3]]])
        >>> round(float(kc.metrics.Dice(2, [1])(np.array([[1, 0, 0]]), scores)), 3)
        0.667
    """

    def __init__(
        self,
        num_classes: int,
        target_class_ids: Sequence[int] | None = None,
        *,
        ignore_class: int | None = None,
        name: str = "dice",
        dtype: Any = None,
    ) -> None:
        super().__init__(name=name, dtype=dtype)
        self._direction = "up"
        self.num_classes = positive_int("num_classes", num_classes)
        chosen = range(num_classes) if target_class_ids is None else target_class_ids
        if not isinstance(chosen, Sequence) or not chosen or set(chosen) - set(range(num_classes)):
            allowed = f"a list of classes from 0 to {num_classes - 1}"
            raise invalid("target_class_ids", allowed, target_class_ids)
        self.target_class_ids = sorted(set(map(int, chosen)))
        self.ignore_class = checked_void(ignore_class)
        self.overlaps = self.add_variable((num_classes,), "zeros", name="overlaps")
        self.areas = self.add_variable((num_classes,), "zeros", name="areas")

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> None:
        y_true, y_pred = ops.convert_to_tensor(y_true), ops.convert_to_tensor(y_pred)
        if y_pred.shape[-1] != self.num_classes:
            allowed = f"the number of scores in predictions of shape {tuple(y_pred.shape)}"
            raise invalid("num_classes", allowed, self.num_classes)
        labels = encode_masks(y_true, tuple(y_pred.shape), self.ignore_class)
        found = y_pred > 0.5
        if self.num_classes > 1:
            best = ops.expand_dims(ops.argmax(y_pred, -1), -1)
            found = ops.equal(best, ops.arange(self.num_classes, dtype="int32"))
        counts = labels.valid if labels.is_void is None else labels.valid & ~labels.is_void
        weights = ops.cast(counts, self.dtype)
        if sample_weight is not None:
            sample_weight = ops.cast(sample_weight, self.dtype)
            for _ in weights.shape[len(sample_weight.shape) :]:
                sample_weight = ops.expand_dims(sample_weight, -1)
            weights = weights * sample_weight
        true, found = (
            ops.reshape(ops.cast(each, self.dtype), (-1, self.num_classes))
            for each in (labels.targets, found)
        )
        weights = ops.reshape(weights, (1, -1))
        self.overlaps.assign_add(ops.matmul(weights, true * found)[0])
        self.areas.assign_add(ops.matmul(weights, true + found)[0])

    def result(self) -> Tensor:
        overlaps, areas = (ops.take(x, self.target_class_ids) for x in (self.overlaps, self.areas))
        count = ops.sum(ops.cast(areas > 0, self.dtype))
        total = ops.sum(ops.divide_no_nan(2 * overlaps, areas))
        return ops.where(count > 0, total / ops.maximum(count, 1.0), 1.0)

    def get_config(self) -> Config:
        return constructor_config(self)
