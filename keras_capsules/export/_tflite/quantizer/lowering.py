"""Rewrites float ops that have no sound integer kernel, with others that have."""

from collections.abc import Callable
from typing import Any

import numpy as np

from keras_capsules.export._tflite.graph import Op, Value, constant, new_op, options, reshape
from keras_capsules.export._tflite.quantizer.calibration import ObservedRanges
from keras_capsules.export._tflite.quantizer.integer_types import IntegerType
from keras_capsules.export._tflite.quantizer.kernels import ACTIVATIONS

# The int16 LOG and RSQRT interpolate a table, which is too coarse if the largest input is more than
# this many times the smallest.
_MAX_TABLE_RATIO = 8
_MAX_TABLE_LENGTH = 2**16
# Smaller matrices stay in int16, since they tend to be constants of a formula.
_MIN_WEIGHTS_FOR_INT8 = 4096


def lowered(op: Op, observed: ObservedRanges, integer_type: IntegerType) -> list[Op]:
    if op.name not in _REWRITES or not op.touches_float:
        return [op]
    chain = _Chain(op, observed, integer_type)
    _REWRITES[op.name](chain, *op.inputs)
    if not chain.ops:
        return [op]
    if limits := ACTIVATIONS.get(getattr(op.options, "fusedActivationFunction", 0)):
        chain.clip(chain.ops[-1].outputs[0], *limits)
    chain.ops[-1].outputs = op.outputs
    return chain.ops


class _Chain:
    """The ops that replace one op. The last gives the result, and no ops keep the original."""

    def __init__(self, op: Op, observed: ObservedRanges, integer_type: IntegerType) -> None:
        self.op, self.observed, self.integer_type = op, observed, integer_type
        self.result = op.outputs[0]
        self.ops: list[Op] = []

    def add(self, name: str, *inputs: Any, settings: Any = None, **changes: Any) -> Value:
        """Takes Python numbers as constants. The output is like the result, but for `changes`."""
        output = self.result.like(**changes)
        values = [each if isinstance(each, Value) else constant(each) for each in inputs]
        self.ops.append(new_op(name, values, output, settings))
        return output

    def clip(self, x: Value, low: Any, high: Any, **changes: Any) -> Value:
        return self.add("MINIMUM", self.add("MAXIMUM", x, low, **changes), high, **changes)

    def spans_widely(self, x: Value) -> bool:
        return (
            self.integer_type.is_16_bit
            and self.observed[x].high > _MAX_TABLE_RATIO * self.observed[x].low
        )


def _squared_difference(chain: _Chain, first: Value, second: Value) -> None:
    difference = chain.add("SUB", first, second)
    chain.add("MUL", difference, difference)


def _log(chain: _Chain, x: Value) -> None:
    if chain.spans_widely(x):
        chain.add("MUL", chain.add("LOG", chain.add("SQRT", chain.add("SQRT", x))), 4.0)


def _rsqrt(chain: _Chain, x: Value) -> None:
    if chain.spans_widely(x):
        chain.add("DIV", 1.0, chain.add("SQRT", x))


def _prelu(chain: _Chain, x: Value, slopes: Value) -> None:
    negative = chain.add("MUL", chain.add("MINIMUM", x, 0.0), slopes)
    chain.add("ADD", chain.add("RELU", x), negative)


def _l2_normalization(chain: _Chain, x: Value) -> None:
    per_vector: dict[str, Any] = {"shape": (*x.shape[:-1], 1)}
    along = {"settings": options("Reducer", keepDims=True), **per_vector}
    axis = constant([len(x.shape) - 1], "int32")
    if not chain.integer_type.is_16_bit:
        squared = chain.add("SUM", chain.add("MUL", x, x), axis, **along)
        squared = chain.add("MAXIMUM", squared, 1e-12, **per_vector)
        chain.add("MUL", x, chain.add("RSQRT", squared, **per_vector))
        return
    # Divide by the largest component first, or a short vector's squares would round to zero.
    largest = chain.add("REDUCE_MAX", chain.add("ABS", x), axis, **along)
    x = chain.add("DIV", x, chain.add("MAXIMUM", largest, 1e-6, **per_vector))
    squared = chain.add("SUM", chain.add("MUL", x, x), axis, **along)
    length = chain.add("SQRT", chain.add("MAXIMUM", squared, 1.0, **per_vector), **per_vector)
    chain.add("MUL", x, chain.add("DIV", 1.0, length, **per_vector))


def _fully_connected(chain: _Chain, x: Value, weights: Value, bias: Value | None = None) -> None:
    is_small = chain.integer_type.is_16_bit and np.prod(weights.shape) < _MIN_WEIGHTS_FOR_INT8
    if weights.data is not None and not is_small:
        return
    if len(x.shape) != len(chain.result.shape) or x.shape[-1] != weights.shape[-1]:
        rows = x.like(shape=(*chain.result.shape[:-1], weights.shape[-1]))
        chain.ops.append(reshape(x, rows))
        x = rows
    product = chain.add("BATCH_MATMUL", x, weights, settings=options("BatchMatMul", adjY=True))
    if bias is not None:
        chain.add("ADD", product, bias)


def _batch_matmul(chain: _Chain, x: Value, weights: Value) -> None:
    """Stores constant weights transposed, or TFLite Micro would keep a copy in its arena."""
    if weights.data is not None and not chain.op.options.adjY:
        settings = options("BatchMatMul", adjX=chain.op.options.adjX, adjY=True)
        chain.add("BATCH_MATMUL", x, weights.data.swapaxes(-1, -2), settings=settings)


def _cast(chain: _Chain, x: Value) -> None:
    if x.dtype == "bool":
        chain.add("SELECT_V2", x, 1.0, 0.0)
    elif chain.result.dtype == "bool":
        chain.add("NOT_EQUAL", x, 0.0)
    elif not x.is_float:
        low, high = (int(end) for end in ((0, 255) if x.dtype == "uint8" else chain.observed[x]))
        if high - low < _MAX_TABLE_LENGTH:
            first, last = constant(low, "int32"), constant(high, "int32")
            whole = chain.clip(chain.add("CAST", x, dtype="int32"), first, last, dtype="int32")
            places = chain.add("SUB", whole, first, dtype="int32")
            chain.add("GATHER", np.arange(low, high + 1), places, settings=options("Gather"))


def _one_hot(chain: _Chain, places: Value, depth: Value, on: Value, off: Value) -> None:
    ends = (constant(each, "bool") for each in (True, False))
    is_on = chain.add("ONE_HOT", places, depth, *ends, settings=chain.op.options, dtype="bool")
    chain.add("SELECT_V2", is_on, on, off)


def _add_n(chain: _Chain, first: Value, *others: Value) -> None:
    for each in others:
        first = chain.add("ADD", first, each)


_REWRITES: dict[str, Callable[..., Any]] = {
    "ADD_N": _add_n,
    "BATCH_MATMUL": _batch_matmul,
    "CAST": _cast,
    "FULLY_CONNECTED": _fully_connected,
    "L2_NORMALIZATION": _l2_normalization,
    "LOG": _log,
    "NEG": lambda chain, x: chain.add("MUL", x, -1.0),
    "ONE_HOT": _one_hot,
    "PRELU": _prelu,
    "RELU_0_TO_1": lambda chain, x: chain.clip(x, 0.0, 1.0),
    "RELU_N1_TO_1": lambda chain, x: chain.clip(x, -1.0, 1.0),
    "RSQRT": _rsqrt,
    "SQUARE": lambda chain, x: chain.add("MUL", x, x),
    "SQUARED_DIFFERENCE": _squared_difference,
}
