"""Raising the spread loss's margin during training."""

import math
import warnings
from typing import Any

import keras

from keras_capsules._common.arguments import invalid, number, one_of, positive_int
from keras_capsules.losses import SpreadLoss
from keras_capsules.losses._spread import FIRST_MARGIN

_ARGUMENTS = ("start", "end", "steps", "ramp")


class MarginSchedule(keras.callbacks.Callback):
    """Raises the margin of the model's `SpreadLoss` before each training step.

    The schedule counts the batches that the optimizer has seen, so a run that was saved
    and loaded, or restored by `BackupAndRestore`, goes on where it stopped. Each epoch's
    last margin is logged as `"margin"`. The loss grows with it, so have `EarlyStopping`
    and checkpoints monitor accuracy.

    Args:
        start: The first margin.
        end: The last.
        steps: The number of batches that the rise takes. None makes it end with this
            call of `fit`; a later call then goes on from the margin that was reached.
        ramp: `"linear"`, or the `"sigmoid"` of the authors' code, which covers 2% to 98%
            of the way in `steps`. Theirs has `end=0.99` and `steps=400_000`.

    Example:
        >>> schedule = kc.callbacks.MarginSchedule(0.2, 0.9, steps=1000)
        >>> round(schedule.margin_at(0.5), 4)
        0.55
    """

    def __init__(
        self,
        start: float = FIRST_MARGIN,
        end: float = 0.9,
        *,
        steps: int | None = None,
        ramp: str = "linear",
    ) -> None:
        super().__init__()
        self.start = number("start", start, 0, 1)
        self.end = number("end", end, 0, 1)
        if end < start:
            raise invalid("end", f"at least `start`, which is {start}", end)
        self.steps = None if steps is None else positive_int("steps", steps)
        self.ramp = one_of("ramp", ramp, ("linear", "sigmoid"))

    def margin_at(self, progress: float) -> float:
        """Returns the margin after this share of the steps."""
        share = min(progress, 1) if self.ramp == "linear" else 1 / (1 + math.exp(4 - 8 * progress))
        return self.start + (self.end - self.start) * share

    def on_train_begin(self, logs: Any = None) -> None:
        self._losses = spread_losses(self.model)
        if not self._losses:
            raise ValueError(
                "MarginSchedule needs a model compiled with `kc.losses.SpreadLoss()`. "
                f"Received: one with loss={self.model.loss!r}."
            )
        if keras.backend.backend() == "jax" and not _is_state_of(self.model, self._losses[0]):
            raise RuntimeError(
                "On JAX, the compiled step of a plain `keras.Model` cannot see the margin move. "
                "Pass the layers up to the class capsules to `kc.models.CapsuleClassifier`, or "
                "compile with a fixed `SpreadLoss(margin)`."
            )
        if self.steps is None and self.params["steps"] is None and self.params["epochs"] == 1:
            warnings.warn(
                "The spread loss's margin cannot rise during one epoch of unknown length. Pass "
                "`steps_per_epoch` to `fit`, or `kc.callbacks.MarginSchedule(steps=...)`.",
                stacklevel=2,
            )
        self._epoch_steps: int | None = self.params["steps"]
        self._miscounted = self._finished = 0
        for loss in self._losses:
            if loss._schedule is not None:
                loss._schedule = {key: getattr(self, key) for key in _ARGUMENTS}

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch
        seen = self._seen_before_epoch = self._batches_seen()
        # With `initial_epoch` and a new optimizer, only the epoch tells how far training is.
        self._seen = max(seen, epoch * (self._epoch_steps or 0))
        self._floor = min(self._margin(), self.end) if seen and self.steps is None else 0.0

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        margin = max(self._floor, self.margin_at(self._progress(batch)))
        # On JAX, reading `model` makes the next step take its state from the variables again.
        if self.model is not None:
            for loss in self._losses:
                loss.margin.assign(margin)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._finished = batch + 1

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        # Keras 3.12's optimizer also counts the step at which data of unknown length runs out.
        counted = self._batches_seen() - self._seen_before_epoch
        self._miscounted += self.params["steps"] is None and counted == self._finished + 1
        if self._epoch_steps is None:
            self._epoch_steps = self._batches_seen() - self._seen_before_epoch
        if logs is not None:
            logs["margin"] = self._margin()

    def _progress(self, batch: int) -> float:
        epochs: int = self.params["epochs"]
        if self.steps is not None:
            return (self._seen + batch) / self.steps
        if self._epoch_steps is None:
            return self._epoch / epochs
        last_step = self._seen + (epochs - self._epoch) * self._epoch_steps - 1
        return (self._seen + batch) / max(1, last_step)

    def _batches_seen(self) -> int:
        optimizer = getattr(self.model.optimizer, "inner_optimizer", self.model.optimizer)
        updates = int(keras.ops.convert_to_numpy(optimizer.iterations))
        return updates * int(optimizer.gradient_accumulation_steps or 1) - self._miscounted

    def _margin(self) -> float:
        return float(self._losses[0].margin.numpy())


def spread_losses(model: keras.Model) -> list[SpreadLoss]:
    losses = keras.tree.flatten([getattr(model, name, None) for name in ("loss", "capsule_loss")])
    return [each for each in losses if isinstance(each, SpreadLoss)]


def _is_state_of(model: keras.Model, loss: SpreadLoss) -> bool:
    return any(each is loss.margin for each in model.non_trainable_variables)


def with_margin_schedule(model: keras.Model, callbacks: Any) -> Any:
    """Adds a `MarginSchedule` if `callbacks` has none: the loss's last one, or the default."""
    wanted = [loss._schedule for loss in spread_losses(model) if loss._schedule is not None]
    if not wanted or isinstance(callbacks, keras.callbacks.CallbackList):
        return callbacks
    given = keras.tree.flatten(callbacks or [])
    if any(isinstance(each, MarginSchedule) for each in given):
        return callbacks
    # The schedule comes first, so that the other callbacks find the margin in the logs.
    return [MarginSchedule(**wanted[0]), *given]
