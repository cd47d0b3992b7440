"""The spread loss."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import keras
from keras import ops

from keras_capsules._common.arguments import number
from keras_capsules._common.saving import saveable
from keras_capsules._common.types import Config, Tensor
from keras_capsules.losses._class_loss import ClassLoss

FIRST_MARGIN = 0.2


@saveable
class SpreadLoss(ClassLoss):
    """Pushes each true class's activation a margin above that of each wrong class.

    With activations a, one sample costs

        sum over true classes t and wrong classes w of max(0, margin - (a_t - a_w))^2

    A margin that starts small and grows keeps capsules from dying early in training.
    `kc.callbacks.MarginSchedule` moves it. Labels, masks, `class_weight` and `ignore_class` are
    as for `MarginLoss`.

    Args:
        margin: From 0 to 1. None starts at 0.2, and asks for a schedule, which the `fit`
            of a `CapsuleClassifier` adds by itself. For other models, pass the callback.

    Attributes:
        margin: A variable. A saved model keeps its value.

    Example:
        >>> round(float(kc.losses.SpreadLoss(0.9)([0], [[0.6, 0.5, 0.1]])), 4)
        0.8

    Reference:
        Hinton, Sabour and Frosst, "Matrix capsules with EM routing", 2018.
    """

    def __init__(
        self,
        margin: float | None = None,
        *,
        class_weight: Sequence[float] | Mapping[int, float] | None = None,
        ignore_class: int | None = None,
        reduction: str | None = "sum_over_batch_size",
        name: str = "spread_loss",
        dtype: Any = None,
    ) -> None:
        super().__init__(
            class_weight=class_weight,
            ignore_class=ignore_class,
            name=name,
            reduction=reduction,
            dtype=dtype,
        )
        # The arguments of the last `MarginSchedule`, or None if the margin is fixed.
        self._schedule: Config | None = {} if margin is None else None
        value = FIRST_MARGIN if margin is None else number("margin", margin, 0, 1)
        self.margin = new_margin(value)

    def get_config(self) -> Config:
        return {
            **super().get_config(),
            "margin": float(self.margin.numpy()),
            "schedule": self._schedule,
        }

    @classmethod
    def from_config(cls, config: Config) -> Self:
        loss = cls(**{name: value for name, value in config.items() if name != "schedule"})
        loss._schedule = config.get("schedule", loss._schedule)
        return loss

    def _costs(self, targets: Tensor, activations: Tensor) -> Tensor:
        leads = ops.expand_dims(activations, -1) - ops.expand_dims(activations, -2)
        pairs = ops.expand_dims(targets, -1) * (1 - ops.expand_dims(targets, -2))
        # With soft labels a class is both true and wrong, but is not compared with itself.
        pairs = pairs * (1 - ops.eye(activations.shape[-1], dtype=self.dtype))
        shortfalls = ops.relu(ops.cast(self.margin, self.dtype) - leads)
        return ops.sum(pairs * ops.square(shortfalls), axis=(-2, -1))


def new_margin(value: float) -> keras.Variable:
    return keras.Variable(value, dtype="float32", trainable=False, name="margin")
