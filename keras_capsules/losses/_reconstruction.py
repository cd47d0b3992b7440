"""The losses that models add themselves: on a reconstruction, and on costs of their own."""

import math
from typing import Any

import keras
from keras import ops

from keras_capsules._common.saving import saveable
from keras_capsules._common.types import Config, Tensor


def _squared_error(true: Tensor, drawn: Tensor) -> Tensor:
    return ops.square(drawn - true)


def _absolute_error(true: Tensor, drawn: Tensor) -> Tensor:
    return ops.abs(drawn - true)


def _binary_crossentropy(true: Tensor, drawn: Tensor) -> Tensor:
    # A pixel outside 0..1 would let the loss fall without limit.
    return ops.binary_crossentropy(ops.clip(true, 0, 1), drawn)


PIXEL_ERRORS = {
    "squared_error": _squared_error,
    "absolute_error": _absolute_error,
    "binary_crossentropy": _binary_crossentropy,
}


@saveable
class ReconstructionLoss(keras.losses.Loss):
    """One of `PIXEL_ERRORS` summed over one sample's values, however the two are shaped.

    As a `Loss`, it applies sample weights and divides by the number of replicas.
    """

    def __init__(self, kind: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.kind = kind

    def get_config(self) -> Config:
        return {**super().get_config(), "kind": self.kind}

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        shape = (-1, math.prod(y_pred.shape[1:]))
        if None not in y_true.shape[1:] and math.prod(y_true.shape[1:]) != shape[1]:
            raise ValueError(
                f"Each target must be an image like those drawn, {tuple(y_pred.shape[1:])}. "
                f"Received: targets of shape {tuple(y_true.shape)}."
            )
        errors = PIXEL_ERRORS[self.kind](ops.reshape(y_true, shape), ops.reshape(y_pred, shape))
        return ops.sum(errors, axis=-1)


class AsGiven(keras.losses.Loss):
    """Returns `y_pred` as the loss, to get Keras's sample weights and division among replicas."""

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return y_pred
