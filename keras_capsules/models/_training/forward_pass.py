"""Passing a model's intermediate results and added losses on to `compute_loss`."""

import contextlib
import threading
import weakref
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_capsules._common.types import Tensor


class LastForwardPass(threading.local):
    """Keeps the inputs and inner results of a model's last call, for as long as its output lives.

    `compute_loss` gets only the output, and a decoder needs the capsules behind it. Running the
    encoder again would cost twice the time, draw other dropout masks, and update batch
    normalisation twice. Each replica has a thread, and so a record, of its own.

    Attributes:
        was_used: Whether the model's own `compute_loss` has run since this was last cleared.
    """

    def __init__(self) -> None:
        self._noted: dict[str, Any] = {}
        self._record: tuple[weakref.ref[Tensor], dict[str, Any]] | None = None
        self.was_used = False

    def note(self, **results: Any) -> None:
        """Records intermediate results while the model is being called."""
        self._noted = results

    def keep(self, outputs: Any, **arguments: Any) -> None:
        """Ties the results to the call's final outputs, which a subclass may have changed."""
        kept, self._noted = self._noted | arguments, {}
        self._record = (weakref.ref(_first(outputs), lambda _: kept.clear()), kept)

    def results_for(self, outputs: Any) -> dict[str, Any]:
        """Returns the results behind `outputs`, or nothing if they are not the last call's."""
        if self._record is None or self._record[0]() is not _first(outputs):
            return {}
        return self._record[1]

    def scope_for(self, outputs: Any) -> contextlib.AbstractContextManager[Any]:
        """Gives the variables the values that `stateless_call` got, unless a scope does already.

        Keras's guide for JAX calls `compute_loss` outside any scope. The weights that only the
        loss uses would be constants there, and get no gradient.
        """
        state = self.results_for(outputs).get("state")
        if state and _is_traced(_first(outputs)) and not _is_traced(state[0][0].value):
            return keras.StatelessScope(state)  # type: ignore[no-any-return]
        return contextlib.nullcontext()


def _first(outputs: Any) -> Tensor:
    return keras.tree.flatten(outputs)[0]


def _is_traced(tensor: Tensor) -> bool:
    if keras.backend.backend() != "jax":
        return False
    import jax

    return isinstance(tensor, jax.core.Tracer)


def with_added_losses(
    model: keras.Model, layer: keras.Layer | None, loss: Callable[[], Tensor]
) -> Tensor:
    """Returns `loss()`, which calls `layer`, plus whatever `model.losses` would miss of that call.

    On JAX, Keras collects what `add_loss` is given during the model's `call` alone.
    """
    if layer is None or keras.backend.backend() != "jax":
        return loss()
    # A new `StatelessScope` hides the enclosing one, so it needs the values of all variables.
    variables = [*model.trainable_variables, *model.non_trainable_variables]
    state = [(each, each.value) for each in variables]
    with keras.StatelessScope(state, collect_losses=True) as scope:
        total = loss()
    for each in layer.non_trainable_variables:
        each.assign(scope.get_current_value(each))
    return total + sum(ops.sum(ops.cast(each, "float32")) for each in scope.losses)
