"""The base of the losses on class scores, and cross-entropy over it."""

import math
from typing import Any

import keras
from keras import ops

from keras_capsules._common.labels import encode_labels
from keras_capsules._common.saving import saveable
from keras_capsules._common.types import Tensor


class ClassLoss(keras.losses.Loss):
    """Reads integer, one-hot and multi-hot labels, and gives NaN for a wrong one."""

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        # Keras converts a Python list to a list of scalar tensors.
        y_true, y_pred = ops.convert_to_tensor(y_true), ops.convert_to_tensor(y_pred)
        if len(y_pred.shape) != 2 or y_pred.shape[-1] is None:
            raise ValueError(
                f"{type(self).__name__} expects one score for each class, of shape (batch, "
                f"classes). Received: predictions of shape {tuple(y_pred.shape)}. End the model "
                "with `kc.layers.CapsuleActivation()`."
            )
        labels = encode_labels(y_true, tuple(y_pred.shape))
        costs = self._costs(ops.cast(labels.targets, self.dtype), y_pred)
        return ops.where(labels.valid, costs, math.nan)

    def _costs(self, targets: Tensor, activations: Tensor) -> Tensor:
        """Takes two `(batch, classes)` tensors, and returns one cost for each sample."""
        raise NotImplementedError


@saveable
class Crossentropy(ClassLoss):
    """Takes probabilities. Keras's own losses each take just one form of labels."""

    def __init__(self, *, name: str = "crossentropy", **kwargs: Any) -> None:
        super().__init__(name=name, **kwargs)

    def _costs(self, targets: Tensor, activations: Tensor) -> Tensor:
        # Keras clips at 1e-7, which leaves a confident mistake without a gradient.
        return -ops.sum(targets * ops.log(activations + 1e-30), 1)
