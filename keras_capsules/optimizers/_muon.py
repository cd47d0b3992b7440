"""Momentum with orthogonal steps, for weights of any rank."""

import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_capsules._common.arguments import positive_int, share_below_one
from keras_capsules._common.saving import saveable
from keras_capsules._common.types import Config, Tensor

# Jordan's polynomial, which drives singular values to about 1 in few passes.
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.775, 2.0315
# The root mean square of a typical Adam step. Matching it lets Adam's learning rates carry over.
_STEP_SIZE = 0.2
_MIN_NORM = 1e-7


@saveable
class ConvMuon(keras.optimizers.Optimizer):
    """Steps equally far in every direction that a kernel's gradient spans.

    Each weight is read as a matrix, with its last axis as the columns. With gradient g,

        m = momentum * m + g
        w = w - learning_rate * 0.2 * sqrt(longer side) * orthogonal(g + momentum * m)

    `keras.optimizers.Muon` hands convolution and capsule kernels to AdamW. This one takes
    every weight; for a vector, `orthogonal` just normalises. Steps do not shrink with the
    gradient, so let the learning rate decay. The remaining arguments, such as `weight_decay`,
    are those of any Keras optimizer.

    Args:
        learning_rate: A number or a schedule. Adam's suit it.
        momentum: From 0 to below 1.
        ns_steps: The number of Newton-Schulz passes that approximate `orthogonal`.

    Example:
        >>> model = kc.models.compact_capsnet((8, 8, 1), 10)
        >>> model.compile(kc.optimizers.ConvMuon(0.005, weight_decay=0.1))

    Reference:
        Jordan and others, "Muon: An optimizer for hidden layers in neural networks", 2024.
    """

    def __init__(
        self, learning_rate: Any = 0.001, *, momentum: float = 0.9, ns_steps: int = 4, **kwargs: Any
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self.momentum = share_below_one("momentum", momentum)
        self.ns_steps = positive_int("ns_steps", ns_steps)

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if not self.built:
            super().build(variables)
            self._momentums = self.add_optimizer_variables(variables, "momentum")

    def update_step(self, gradient: Tensor, variable: Any, learning_rate: Tensor) -> None:
        # An embedding's gradient comes as slices.
        gradient = ops.convert_to_tensor(gradient, variable.dtype, sparse=False)
        # Keras has no public way to find a variable's state. Its own optimizers use this method.
        stored = self._momentums[self._get_variable_index(variable)]
        momentum = self.momentum * stored + gradient
        self.assign(stored, momentum)
        columns = variable.shape[-1] if len(variable.shape) else 1
        ahead = ops.reshape(gradient + self.momentum * momentum, (-1, columns))
        rate = ops.cast(learning_rate, variable.dtype) * _STEP_SIZE * math.sqrt(max(ahead.shape))
        self.assign_sub(variable, ops.reshape(self._orthogonal(ahead), variable.shape) * rate)

    def get_config(self) -> Config:
        return {**super().get_config(), "momentum": self.momentum, "ns_steps": self.ns_steps}

    def _orthogonal(self, x: Tensor) -> Tensor:
        if x.shape[0] < x.shape[1]:
            return ops.transpose(self._orthogonal(ops.transpose(x)))
        x = x / (ops.sqrt(ops.sum(x * x)) + _MIN_NORM)
        for _ in range(self.ns_steps if x.shape[1] > 1 else 0):
            gram = ops.matmul(ops.transpose(x), x)
            x = _LINEAR * x + ops.matmul(x, _CUBIC * gram + _QUINTIC * ops.matmul(gram, gram))
        return x
