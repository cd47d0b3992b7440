"""Compiling, waiting for and weighing a layer's step, on either Keras backend."""

import inspect
import re
import resource
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
from keras import ops

Run = Callable[[], None]


class TensorFlow:
    """Runs graphs, with XLA or without."""

    def __init__(self, xla: bool, *, batch_is_known: bool = True) -> None:
        import tensorflow

        self._tf, self._xla, self._batch_is_known = tensorflow, xla, batch_is_known

    def forward(self, layer: keras.Layer, inputs: Any) -> Run:
        return self._compiled(layer, inputs)

    def step(self, layer: keras.Layer, inputs: Any) -> Run:
        def gradients(inputs: Any) -> Any:
            with self._tf.GradientTape() as tape:
                watched = [] if isinstance(layer, keras.Model) else inputs
                tape.watch(watched)
                loss = _loss(layer(inputs, **_training_option(layer)))
            found = tape.gradient(loss, [watched, layer.trainable_weights])
            return [each for each in keras.tree.flatten(found) if each is not None]

        return self._compiled(gradients, inputs)

    def peak_mb(self) -> float:
        return _process_peak_mb()

    def _compiled(self, function: Callable[[Any], Any], inputs: Any) -> Run:
        specs = keras.tree.map_structure(
            lambda x: self._tf.TensorSpec((None, *x.shape[1:])), inputs
        )
        signature = None if self._batch_is_known else [specs]
        compiled = self._tf.function(lambda x: function(x), signature, jit_compile=self._xla)

        def run() -> None:
            # An accelerator returns before it has finished.
            for tensor in keras.tree.flatten(compiled(inputs)):
                if "CPU" not in tensor.device:
                    tensor.numpy()

        return run


class Jax:
    """Always compiles with XLA."""

    def __init__(self) -> None:
        import jax

        self._jax = jax

    def forward(self, layer: keras.Layer, inputs: Any) -> Run:
        return self._compiled(_stateless(layer), layer, inputs)

    def step(self, layer: keras.Layer, inputs: Any) -> Run:
        return self._compiled(self.gradients(layer), layer, inputs)

    def gradients(self, layer: keras.Layer) -> Any:
        """Returns a function of the trainable weights and the inputs."""
        watched = 0 if isinstance(layer, keras.Model) else (0, 1)
        return self._jax.grad(lambda *both: _loss(_stateless(layer)(*both)), watched)

    def peak_mb(self) -> float:
        accelerator = self._jax.devices()[0].memory_stats()
        return accelerator["peak_bytes_in_use"] / 2**20 if accelerator else _process_peak_mb()

    def _compiled(self, function: Callable[..., Any], layer: keras.Layer, inputs: Any) -> Run:
        compiled = self._jax.jit(function)
        weights = [each.value for each in layer.trainable_variables]

        def run() -> None:
            self._jax.block_until_ready(compiled(weights, inputs))

        return run


def _stateless(layer: keras.Layer) -> Callable[[Any, Any], Any]:
    return lambda weights, inputs: layer.stateless_call(
        weights, layer.non_trainable_variables, inputs
    )[0]


def _training_option(layer: keras.Layer) -> dict[str, bool]:
    """A peer's `call` may not take `training`."""
    return {"training": True} if "training" in inspect.signature(layer.call).parameters else {}


def _loss(outputs: Any) -> Any:
    return sum(ops.sum(ops.square(each)) for each in keras.tree.flatten(outputs))


def _process_peak_mb() -> float:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    # On Linux, `ru_maxrss` starts at the peak of the parent process, which would hide a lower one.
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) / 1024
