"""Running a kernel under TensorFlow.

A graph never holds the kernel. It calls a function of stock ops, and the kernel is registered with
the runtime as that function's implementation for CPUs. Grappler swaps the two just before it runs
the graph. Whatever saves, converts, compiles, vectorises or differentiates the graph therefore
sees stock ops.
"""

import uuid
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_capsules._common.backend import tensorflow
from keras_capsules._common.types import Array, Tensor
from keras_capsules.routing._kernels.buffers import CACHE_LINE
from keras_capsules.routing._kernels.interface import Callbacks

_Function = Callable[..., Sequence[Tensor]]

tf = tensorflow("A fused kernel")
# The runtime forgets a function once Python does, so each graph keeps its kernels here.
_registered: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()


def run(
    callbacks: Callbacks, stock: _Function, tensors: Sequence[Tensor], *, training: bool
) -> Sequence[Tensor]:
    """Returns `stock(*tensors)`."""
    if not training and not tf.executing_eagerly():
        # Such a graph may well be exported, and is tidier without a custom gradient.
        return _either(callbacks.predict, stock, tensors)

    def stock_forward(*operands: Tensor) -> list[Tensor]:
        nothing_saved = tf.compat.v1.placeholder_with_default(tf.zeros(0), [None])
        return [*stock(*operands), nothing_saved]

    def stock_backward(*arguments: Tensor) -> Sequence[Tensor]:
        return _gradients(stock, arguments[: len(tensors)], arguments[len(tensors) + 1 :])

    was_differentiated = False

    def with_gradient(*operands: Tensor) -> tuple[Any, _Function]:
        # If a tape saw this call, it would trace a gradient of its own and prevent the swap.
        *outputs, saved = _either(
            callbacks.forward, stock_forward, [*map(tf.stop_gradient, operands)]
        )

        def gradient(*upstream: Tensor) -> Sequence[Tensor]:
            nonlocal was_differentiated
            was_differentiated = True
            arguments = [*operands, saved, *map(tf.convert_to_tensor, upstream)]
            return _either(callbacks.backward, stock_backward, arguments)

        return outputs, gradient

    outputs = tf.custom_gradient(with_gradient)(*tensors)
    # Only forward mode asks for the gradient this early, and it would make zeros of it.
    return stock(*tensors) if was_differentiated else list(outputs)


def _either(
    callback: Callable[..., list[Array]], stock: _Function, tensors: Sequence[Tensor]
) -> Sequence[Tensor]:
    """Runs `callback` where that is possible, and otherwise `stock`, which gives the gradient."""

    def on_tensors(*tensors: Tensor) -> list[Tensor]:
        # Unlike `numpy()`, a memory view makes no copy.
        return [*map(_as_tensor, callback(*(np.asarray(memoryview(each)) for each in tensors)))]

    if tf.executing_eagerly():

        def with_gradient(*tensors: Tensor) -> tuple[Any, _Function]:
            return on_tensors(*tensors), lambda *upstream: _gradients(stock, tensors, upstream)

        return list(tf.custom_gradient(with_gradient)(*tensors))

    specs = [tf.TensorSpec(each.shape, each.dtype) for each in tensors]
    name = {"api_implements": f"keras_capsules_{uuid.uuid4().hex}"}
    portable = _traced(stock, specs, name)
    fused = _traced(
        lambda *tensors: tf.py_function(on_tensors, tensors, portable.output_dtypes),
        specs,
        {**name, "api_preferred_device": "CPU"},
    )
    with tf.init_scope():
        fused.add_to_graph()
    _registered.setdefault(tf.compat.v1.get_default_graph(), []).append(fused)
    return list(portable(*tensors))


def _as_tensor(array: Array) -> Tensor:
    """Shares the array's memory if it is aligned as TensorFlow needs, and otherwise copies it."""
    if array.size and array.flags.c_contiguous and array.ctypes.data % CACHE_LINE == 0:
        return tf.experimental.dlpack.from_dlpack(array.__dlpack__())
    return tf.convert_to_tensor(array)


def _traced(function: _Function, specs: list[Any], attributes: dict[str, str]) -> Any:
    def routing(*tensors: Tensor) -> list[Tensor]:
        return list(function(*tensors))

    compiled = tf.function(routing, autograph=False, experimental_attributes=attributes)
    return compiled.get_concrete_function(*specs)


def _gradients(
    function: _Function, tensors: Sequence[Tensor], upstream: Sequence[Tensor]
) -> list[Tensor]:
    with tf.GradientTape() as tape:
        tape.watch(tensors)
        # One tensor may serve as two operands, whose gradients must stay apart.
        tensors = [tf.identity(each) for each in tensors]
        outputs = function(*tensors)
    found = tape.gradient(outputs, tensors, list(upstream), unconnected_gradients="zero")
    return [tf.convert_to_tensor(each) for each in found]
