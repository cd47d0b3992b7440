"""Running a kernel under TensorFlow.

A graph never holds the kernel. It calls a function of stock ops, and the kernel is registered with
the runtime as that function's implementation for CPUs. Grappler swaps the two just before it runs
the graph. Whatever saves, converts, compiles, vectorises or differentiates the graph therefore
sees stock ops.
"""

import functools
import uuid
import weakref
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from keras_capsules._common.backend import tensorflow
from keras_capsules._common.types import Array, Tensor
from keras_capsules.routing._kernels.buffers import CACHE_LINE
from keras_capsules.routing._kernels.interface import Callbacks

_Function = Callable[..., Sequence[Tensor]]
_Callback = Callable[..., list[Array]]

tf = tensorflow("A fused kernel")


@tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
def run(
    callbacks: Callbacks, stock: _Function, tensors: Sequence[Tensor], *, training: bool
) -> Sequence[Tensor]:
    """Returns `stock(*tensors)`."""
    if tf.executing_eagerly():
        forward = stock if _is_in_forward_mode(tensors) else _differentiable(callbacks, stock)
        return list(forward(*tensors))
    if tf.__internal__.get_enclosing_xla_context() is not None:
        # The gradient of a function call needs shapes that the call returns, so XLA would take all
        # operands as constants. It would compile at each step, and in TensorFlow 2.20 wrongly.
        return stock(*tensors)
    if not training:
        # Such a graph may well be exported, and is tidier without a custom gradient.
        return _in_graph(callbacks.predict, stock, tensors)
    # TensorFlow never frees a custom gradient, or the graph around it. So that graph is a small
    # one of its own, which refers to the layer only weakly.
    _keep_with_graph(stock)
    return list(_traced(_differentiable(callbacks, weakref.proxy(stock)), tensors)(*tensors))


def _is_in_forward_mode(tensors: Sequence[Tensor]) -> bool:
    """Only forward mode asks for a gradient at once. It also blinds the tape in `_gradients`."""
    requests = []

    def gradient(upstream: Tensor) -> list[Tensor]:
        requests.append(upstream)
        return [tf.zeros_like(each) for each in tensors]

    tf.custom_gradient(lambda *_: (tf.zeros(()), gradient))(*tensors)
    return bool(requests)


def _differentiable(callbacks: Callbacks, stock: _Function) -> _Function:
    """Returns the forward pass, with the backward pass as its gradient."""
    count = len(callbacks.names)

    def stock_forward(*operands: Tensor) -> list[Tensor]:
        # Its size must be unknown to the graph, since the kernel does save something.
        nothing_saved = tf.compat.v1.placeholder_with_default(tf.zeros(0), [None])
        return [*stock(*operands), nothing_saved]

    def stock_backward(*arguments: Tensor) -> Sequence[Tensor]:
        return _gradients(stock, arguments[:count], arguments[count + 1 :])

    def forward(*operands: Tensor) -> tuple[Any, _Function]:
        if tf.executing_eagerly():
            *outputs, saved = _on_tensors(callbacks.forward, *operands)
        else:
            *outputs, saved = _in_graph(callbacks.forward, stock_forward, operands)

        def backward(*upstream: Tensor) -> Sequence[Tensor]:
            arguments = [*operands, tf.stop_gradient(saved), *map(tf.convert_to_tensor, upstream)]
            call = _eagerly if tf.executing_eagerly() else _in_graph
            return call(callbacks.backward, stock_backward, arguments)

        return outputs, backward

    return cast(_Function, tf.custom_gradient(forward))


def _eagerly(callback: _Callback, stock: _Function, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Runs `callback`. If a tape asks for its gradient, `stock` gives that."""

    def with_gradient(*tensors: Tensor) -> tuple[Any, _Function]:
        return _on_tensors(callback, *tensors), lambda *upstream: _gradients(
            stock, tensors, upstream
        )

    return list(tf.custom_gradient(with_gradient)(*tensors))


def _in_graph(callback: _Callback, stock: _Function, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Adds a call of `stock` to the graph, and offers `callback` to Grappler in its place."""
    name = {"api_implements": f"keras_capsules_{uuid.uuid4().hex}"}
    portable = _traced(stock, tensors, name)
    # TensorFlow never frees this function either, so it must hold no tensor.
    on_tensors, dtypes = functools.partial(_on_tensors, callback), portable.output_dtypes
    fused = _traced(
        lambda *tensors: tf.py_function(on_tensors, tensors, dtypes),
        tensors,
        {**name, "api_preferred_device": "CPU"},
    )
    with tf.init_scope():
        fused.add_to_graph()
    # The runtime forgets a function as soon as Python does.
    _keep_with_graph(fused)
    return list(portable(*tensors))


def _keep_with_graph(value: Any) -> None:
    graph = tf.compat.v1.get_default_graph()
    graph._keras_capsules_kept = [*getattr(graph, "_keras_capsules_kept", []), value]


def _on_tensors(callback: _Callback, *tensors: Tensor) -> list[Tensor]:
    # Unlike `numpy()`, a memory view makes no copy.
    return [*map(_as_tensor, callback(*(np.asarray(memoryview(each)) for each in tensors)))]


def _as_tensor(array: Array) -> Tensor:
    """Shares the array's memory if it is aligned as TensorFlow needs, and otherwise copies it."""
    if array.size and array.flags.c_contiguous and array.ctypes.data % CACHE_LINE == 0:
        return tf.experimental.dlpack.from_dlpack(array.__dlpack__())
    return tf.convert_to_tensor(array)


def _traced(function: _Function, tensors: Sequence[Tensor], attributes: Any = None) -> Any:
    def routing(*tensors: Tensor) -> list[Tensor]:
        return list(function(*tensors))

    compiled = tf.function(routing, autograph=False, experimental_attributes=attributes)
    return compiled.get_concrete_function(*(tf.TensorSpec(x.shape, x.dtype) for x in tensors))


def _gradients(
    function: _Function, tensors: Sequence[Tensor], upstream: Sequence[Tensor]
) -> list[Tensor]:
    with tf.GradientTape() as tape:
        tape.watch(tensors if tf.executing_eagerly() else [])
        # One tensor may serve as two operands, whose gradients must stay apart.
        tensors = [tf.identity(each) for each in tensors]
        outputs = function(*tensors)
    differentiate = tape.gradient if tf.executing_eagerly() else tf.gradients
    found = differentiate(outputs, tensors, list(upstream), unconnected_gradients="zero")
    return [tf.convert_to_tensor(each) for each in found]
