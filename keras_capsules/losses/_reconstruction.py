"""The error between an input and its reconstruction."""

import math

import keras
from keras import ops

from keras_capsules._types import Tensor


class ReconstructionLoss(keras.losses.Loss):
    """Squared error summed over one sample's values, however the two are shaped.

    As a `Loss`, it applies sample weights and divides by the number of replicas.
    """

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        shape = (-1, math.prod(y_pred.shape[1:]))
        error = ops.reshape(y_pred, shape) - ops.reshape(y_true, shape)
        return ops.sum(ops.square(error), axis=-1)
