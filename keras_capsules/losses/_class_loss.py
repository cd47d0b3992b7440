"""The base of the losses on class scores, and cross-entropy over it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import keras
from keras import ops

from keras_capsules._common.arguments import invalid
from keras_capsules._common.labels import checked_class_weight, checked_void, encode_labels
from keras_capsules._common.masks import are_scores, encode_masks
from keras_capsules._common.saving import saveable
from keras_capsules._common.types import Config, Tensor


class ClassLoss(keras.losses.Loss):
    """Reads integer, one-hot and multi-hot labels or masks, and gives NaN for a wrong one."""

    def __init__(
        self,
        *,
        class_weight: Sequence[float] | Mapping[int, float] | None = None,
        ignore_class: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.class_weight = checked_class_weight(class_weight)
        self.ignore_class = checked_void(ignore_class)

    def __call__(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> Tensor:
        # Keras would match a weight for each image with the last axis of the masks.
        if sample_weight is not None and len(getattr(y_pred, "shape", ())) > 2:
            sample_weight = ops.convert_to_tensor(sample_weight)
            for _ in y_pred.shape[len(sample_weight.shape) : -1]:
                sample_weight = ops.expand_dims(sample_weight, -1)
        return super().__call__(y_true, y_pred, sample_weight)

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        # Keras converts a Python list to a list of scalar tensors.
        y_true, y_pred = ops.convert_to_tensor(y_true), ops.convert_to_tensor(y_pred)
        shape = tuple(y_pred.shape)
        if len(shape) < 2 or shape[-1] is None:
            raise ValueError(
                f"{type(self).__name__} expects one score for each class, of shape (batch, "
                f"classes) or (batch, *grid, classes). Received: predictions of shape {shape}. End "
                "the model with `kc.layers.CapsuleActivation()`."
            )
        is_plain = len(shape) == 2 and self.ignore_class is None
        labels = (
            encode_labels(y_true, shape)
            if is_plain
            else encode_masks(y_true, shape, self.ignore_class)
        )
        targets = ops.cast(labels.targets, self.dtype)
        costs = self._costs(targets, y_pred)
        if self.class_weight is not None:
            costs = costs * self._weights_of(targets)
        if labels.is_void is not None:
            costs = ops.where(labels.is_void, 0.0, costs)
        valid = labels.valid if len(shape) == 2 else labels.valid & are_scores(y_pred)
        return ops.where(valid, costs, math.nan)

    def get_config(self) -> Config:
        # A user's subclass may not take these two, so they are saved only if they are set.
        options = {"class_weight": self.class_weight, "ignore_class": self.ignore_class}
        return {**super().get_config(), **{key: x for key, x in options.items() if x is not None}}

    def _costs(self, targets: Tensor, activations: Tensor) -> Tensor:
        """Takes two `(..., classes)` tensors, and returns the costs without that last axis."""
        raise NotImplementedError

    def _weights_of(self, targets: Tensor) -> Tensor:
        """Returns the mean weight of the true classes, or 1 where there is none."""
        targets = with_absence(targets)
        if len(self.class_weight or ()) != targets.shape[-1]:
            allowed = f"a weight for each of the {targets.shape[-1]} classes"
            raise invalid("class_weight", allowed, self.class_weight)
        count = ops.sum(targets, -1)
        total = ops.sum(targets * ops.convert_to_tensor(self.class_weight, self.dtype), -1)
        return ops.where(count > 0, total / ops.maximum(count, 1e-7), 1.0)


@saveable
class Crossentropy(ClassLoss):
    """Takes probabilities. Keras's own losses each take just one form of labels."""

    def __init__(self, *, name: str = "crossentropy", **kwargs: Any) -> None:
        super().__init__(name=name, **kwargs)

    def _costs(self, targets: Tensor, activations: Tensor) -> Tensor:
        if len(targets.shape) > 2:
            targets, activations = with_absence(targets), with_absence(activations)
        # Keras clips at 1e-7, which leaves a confident mistake without a gradient.
        return -ops.sum(targets * ops.log(activations + 1e-30), -1)


def with_absence(scores: Tensor) -> Tensor:
    """Turns a lone class's score into two: that of its absence, and its own."""
    return ops.concatenate([1.0 - scores, scores], -1) if scores.shape[-1] == 1 else scores
