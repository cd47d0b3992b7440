"""Running a kernel under JAX.

A traced program holds a primitive that stands for a function of stock ops. It becomes a call of
the kernel only when it is lowered to run here, on one CPU device. For export, other devices,
`vmap`, forward mode and second derivatives, it turns into those stock ops.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from keras_capsules._common.types import Array, Tensor
from keras_capsules.routing._kernels.interface import Callbacks

_Function = Callable[..., Sequence[Tensor]]


def run(
    callbacks: Callbacks, stock: _Function, tensors: Sequence[Tensor], *, training: bool
) -> Sequence[Tensor]:
    """Returns `stock(*tensors)`."""
    count, operand_shapes = len(tensors), [each.shape for each in tensors]
    *shapes, saved_shape = callbacks.shapes(operand_shapes)

    def stock_forward(*operands: Tensor) -> list[Tensor]:
        return [*stock(*operands), jax.numpy.zeros(saved_shape, "float32")]

    def stock_backward(*arguments: Tensor) -> Any:
        return jax.vjp(stock, *arguments[:count])[1](list(arguments[count + 1 :]))

    def stock_tangents(*arguments: Tensor) -> Any:
        return jax.jvp(stock, arguments[:count], arguments[count + 1 :])[1]

    forward = _Either(stock_forward, [*shapes, saved_shape], callbacks.forward)
    backward = _Either(stock_backward, operand_shapes, callbacks.backward)
    # Reverse mode transposes this linear function, and so never runs it.
    linear = _Either(stock_tangents, shapes, transposed=backward)

    def with_tangents(operands: Sequence[Tensor], tangents: Sequence[Tensor]) -> tuple[Any, Any]:
        *outputs, saved = forward(*operands)
        return outputs, linear(*operands, jax.lax.stop_gradient(saved), *tangents)

    routed = jax.custom_jvp(lambda *operands: _Either(stock, shapes, callbacks.predict)(*operands))
    routed.defjvp(with_tangents)
    return list(routed(*tensors))


@dataclass(frozen=True, eq=False)
class _Either:
    """A function with outputs of these shapes, as stock ops and perhaps as a callback."""

    stock: _Function
    shapes: Sequence[tuple[int, ...]]
    callback: Callable[..., list[Array]] | None = None
    transposed: "_Either | None" = None

    def __call__(self, *arguments: Tensor) -> list[Tensor]:
        return list(_primitive.bind(*arguments, either=self))


def _evaluate(*arguments: Tensor, either: _Either) -> Sequence[Tensor]:
    if either.callback is None:
        return either.stock(*arguments)
    return [jax.numpy.asarray(each) for each in either.callback(*map(np.asarray, arguments))]


def _result_types(*_: Any, either: _Either) -> list[Any]:
    return [jax.core.ShapedArray(each, np.float32) for each in either.shapes]


def _lower(context: Any, *arguments: Any, either: _Either) -> Any:
    module, callback = context.module_context, either.callback
    runs_here = tuple(module.platforms) == ("cpu",) and not module.lowering_parameters.for_export
    if callback is None or not runs_here or getattr(module.axis_context, "num_devices", 0) != 1:
        return mlir.lower_fun(either.stock)(context, *arguments)
    return mlir.emit_python_callback(
        context,
        lambda *arrays: tuple(callback(*arrays)),
        None,
        list(arguments),
        context.avals_in,
        context.avals_out,
        has_side_effect=False,
    )[0]


def _differentiate(arguments: Any, tangents: Any, *, either: _Either) -> Any:
    return jax.jvp(either.stock, arguments, tuple(map(ad.instantiate_zeros, tangents)))


def _transpose(upstream: Any, *arguments: Any, either: _Either) -> list[Any]:
    assert either.transposed is not None
    count = len(either.transposed.shapes) + 1
    found = either.transposed(*arguments[:count], *map(ad.instantiate_zeros, upstream))
    pairs = zip(found, arguments[count:], strict=True)
    return [None] * count + [x if ad.is_undefined_primal(tangent) else None for x, tangent in pairs]


def _vectorize(arguments: Any, axes: Any, *, either: _Either) -> Any:
    return jax.vmap(either.stock, tuple(axes))(*arguments), [0] * len(either.shapes)


_primitive = Primitive("keras_capsules_routing")
_primitive.multiple_results = True
_primitive.def_impl(_evaluate)
_primitive.def_abstract_eval(_result_types)
mlir.register_lowering(_primitive, _lower)
ad.primitive_jvps[_primitive] = _differentiate
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _vectorize
