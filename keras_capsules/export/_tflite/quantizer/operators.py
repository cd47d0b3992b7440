"""Writes each op of a float graph on integers."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_capsules._common.arguments import spelled
from keras_capsules.export._report import ExportError
from keras_capsules.export._tflite.graph import Op, QuantizationParams, Value, constant, options
from keras_capsules.export._tflite.quantizer import kernels
from keras_capsules.export._tflite.quantizer.bias_correction import CONVOLUTIONS, mean_shift
from keras_capsules.export._tflite.quantizer.functions import FUNCTION, SCALED, Function
from keras_capsules.export._tflite.quantizer.integer_graph import IntegerGraph
from keras_capsules.export._tflite.quantizer.integer_types import Range
from keras_capsules.export._tflite.quantizer.piecewise import add_function, add_scaled

# A lookup table for int16 has this many entries on either side of zero.
_TABLE_REACH = 4096
# Up to this length, a uniform softmax output is at least eight int8 levels above zero.
_SHORT_SOFTMAX = 32
# On an Ethos-U55, each row of a softmax takes 200 bytes of SRAM or more, and a segmenter has one
# row for each pixel.
_FEW_SOFTMAX_ROWS = 2048
# A channel's own scale takes 24 bytes in the file, which a group with fewer weights is not worth.
_FEW_WEIGHTS = 64


def check_ops(graph: IntegerGraph, ops: Sequence[Op]) -> None:
    known = {FUNCTION, SCALED, *kernels.COMPARING, *kernels.LOOKUP_FUNCTIONS}
    known |= kernels.SAME_SCALE | kernels.RESCALING | kernels.WEIGHTED
    if graph.type.is_16_bit:
        known -= kernels.INT8_ONLY - kernels.LOOKUP_FUNCTIONS.keys()
    culprits = {op.name for op in ops} - known
    for op in ops:
        if op.name in kernels.WEIGHTED and op.inputs[1].data is None:
            culprits.add(f"{op.name} with a computed kernel")
        if op.name == "DIV" and graph.ranges[op.inputs[1]].low < 0:
            culprits.add("DIV by a number that may be negative")
    if culprits:
        hint = " A CAST comes from a float `Input` that should be int32."
        raise ExportError(
            f"An {graph.type.dtype} file must leave no float op, but these have no "
            f"integer form: {', '.join(sorted(culprits))}. Replace the layers that use them, "
            "or export with "
            f"{spelled('quantization', 'dynamic_range')}.{hint * ('CAST' in culprits)}"
        )


def add_op(graph: IntegerGraph, op: Op) -> None:
    is_int8 = not graph.type.is_16_bit
    if op.name in (FUNCTION, SCALED):
        add: Any = add_function if op.name == FUNCTION else add_scaled
        add(graph, op.options, *map(graph.integer, op.inputs), graph.output_for(op.outputs[0]))
    elif op.name in kernels.COMPARING:
        _compare(graph, op)
    elif op.name == "SELECT_V2" and op.inputs[0].is_float:
        _select(graph, op)
    elif op.name in kernels.LOOKUP_FUNCTIONS and not is_int8:
        _look_up(graph, op)
    elif op.name in kernels.SAME_SCALE or (is_int8 and op.name in ("RELU", "RELU6")):
        _move(graph, op)
    elif op.name in kernels.WEIGHTED:
        _weighted(graph, op)
    elif op.name == "DIV":
        _divide(graph, op)
    elif op.name == "EXP" and is_int8:
        _exp(graph, graph.integer(op.inputs[0]), graph.output_for(op.outputs[0]))
    elif op.name == "SOFTMAX" and is_int8 and not _suits_builtin_softmax(graph, op.outputs[0]):
        _softmax(graph, op)
    else:
        _rescale(graph, op)


def _move(graph: IntegerGraph, op: Op) -> None:
    first, *others = [each for each in op.inputs if each is not None and each.is_float]
    quantization = graph.integer(first).quantization if first.data is None else None
    if others or quantization is None or "RELU" in op.name:
        quantization = _shared_quantization(graph, [first, *others], op.outputs[0])
    inputs = [graph.integer(each, quantization) for each in op.inputs]
    outputs = [graph.output_for(each, quantization) for each in op.outputs]
    if _is_clipped_already(graph, op.name, inputs):
        graph.reshape(inputs[0], outputs[0])
    else:
        graph.ops.append(Op(op.name, inputs, outputs, op.options, op.version))


def _shared_quantization(
    graph: IntegerGraph, inputs: Sequence[Value], output: Value
) -> QuantizationParams:
    scales = [graph.integer(each).scale for each in inputs if each.data is None]
    # Requantizing by a factor above the largest integer would overflow.
    return graph.quantization(output, max(scales, default=0) / graph.type.largest)


def _is_clipped_already(graph: IntegerGraph, name: str, inputs: Sequence[Value]) -> bool:
    """True if the op's bound is the end of the integer type. XNNPACK has no kernel for a clip."""
    if name in ("RELU", "RELU6"):
        span = graph.type.span(inputs[0])
        return span.low == 0 and (name == "RELU" or span.high <= 6 + inputs[0].scale / 2)
    if name not in ("MAXIMUM", "MINIMUM") or inputs[1].data is None or inputs[1].data.size > 1:
        return False
    return bool(inputs[1].data.item() * (1 if name == "MINIMUM" else -1) >= graph.type.largest)


def _select(graph: IntegerGraph, op: Op) -> None:
    """Computes `mask * first + (1 - mask) * second`, for a mask of zeros and ones."""
    mask, (result,) = graph.integer(op.inputs[0]), op.outputs
    output = graph.output_for(result, _shared_quantization(graph, op.inputs[1:], result))
    terms: list[Value] = []
    for is_second, branch in enumerate(op.inputs[1:]):
        if branch.data is not None and not branch.data.any() and (terms or not is_second):
            continue
        weights = graph.add("SUB", [graph.number(1), mask], mask.like()) if is_second else mask
        values = graph.integer(branch, output.quantization)
        shape = _broadcast(values.shape, mask.shape)
        terms.append(graph.add("MUL", [values, weights], output.like(shape=shape)))
    if len(terms) == 1 and terms[0].shape == output.shape:
        graph.ops[-1].outputs = [output]
    else:
        zeros = graph.type.constant(np.zeros(np.abs(output.shape)), output.quantization)
        graph.add("ADD", [*terms, zeros][:2], output)


def _broadcast(first: Sequence[int], second: Sequence[int]) -> tuple[int, ...]:
    rank = max(len(first), len(second))
    shapes = [(1,) * (rank - len(each)) + tuple(each) for each in (first, second)]
    return tuple(a if b == 1 else b for a, b in zip(*shapes, strict=True))


def _rescale(graph: IntegerGraph, op: Op) -> None:
    inputs = [graph.integer(each) for each in op.inputs]
    quantization = graph.quantization(op.outputs[0], _min_scale(graph, op.name, inputs))
    if op.name in kernels.FIXED_QUANTIZATION:
        quantization = kernels.FIXED_QUANTIZATION[op.name][graph.type.is_16_bit]
    if op.name in ("LOG", "RSQRT"):
        inputs = [_at_least(graph, inputs[0], 0)]
    graph.add(op.name, inputs, graph.output_for(op.outputs[0], quantization), op.options)


def _min_scale(graph: IntegerGraph, name: str, inputs: Sequence[Value]) -> float:
    """Returns the smallest useful output scale. Some kernels abort on a smaller one."""
    if name in ("ADD", "SUB", "HARD_SWISH"):
        return max(each.scale for each in inputs) / (8192 if graph.type.is_16_bit else 64)
    if name in ("MUL", "BATCH_MATMUL"):
        return math.prod(each.scale for each in inputs)
    return 0.0


def _exp(graph: IntegerGraph, x: Value, output: Value) -> Value:
    """Up to zero, exp(x) is elu(x) + 1. TFLite Micro and XNNPACK have no integer EXP."""
    less_one = x.like(name=output.name, quantization=graph.type.quantization(Range(-1, 0)))
    return graph.add("ADD", [graph.add("ELU", [x], less_one), graph.number(1)], output)


def _suits_builtin_softmax(graph: IntegerGraph, result: Value) -> bool:
    """Its output has steps of 1/256, which is a whole coupling among 200 parents."""
    length = result.shape[-1]
    is_fine_enough = length <= _SHORT_SOFTMAX or graph.ranges[result].high >= 0.5
    has_few_rows = abs(math.prod(result.shape[:-1])) <= _FEW_SOFTMAX_ROWS
    return is_fine_enough and has_few_rows and length < kernels.MICRO_SOFTMAX_LIMIT


def _softmax(graph: IntegerGraph, op: Op) -> None:
    x, output = graph.integer(op.inputs[0]), graph.output_for(op.outputs[0])
    largest = x.like(name=output.name, shape=(*x.shape[:-1], 1))
    axis = constant([len(x.shape) - 1], "int32")
    graph.add("REDUCE_MAX", [x, axis], largest, options("Reducer", keepDims=True))
    # On the logits' own scale, the difference is exact.
    shifted = output.like(quantization=QuantizationParams(x.scale, graph.type.largest))
    weights = output.like(quantization=graph.type.quantization(Range(0, 1)))
    _exp(graph, graph.add("SUB", [x, largest], shifted), weights)
    sums = Range(1 / graph.type.span(output).high, x.shape[-1])
    inverse = Function(weights, "sum", sums, largest.shape, np.reciprocal)
    add_scaled(graph, inverse, weights, weights, output)


def _weighted(graph: IntegerGraph, op: Op) -> None:
    source = 2 if op.name == "TRANSPOSE_CONV" else 0
    inputs = list(op.inputs)
    x = inputs[source] = graph.integer(inputs[source])
    weights = inputs[1].data
    bias = inputs[-1] if len(inputs) > max(source, 1) + 1 else None
    axis = 3 if op.name == "DEPTHWISE_CONV_2D" else 0
    others = tuple(each for each in range(weights.ndim) if each != axis)
    scales = np.abs(weights).max(others).astype("float64") / 127
    if op.name == "CONV_2D" and x.shape[-1] > weights.shape[-1] and weights[0].size < _FEW_WEIGHTS:
        scales = np.full_like(scales, scales.max())
    # A channel of zeros still needs a positive scale, and the bias must fit in 32 bits.
    scales = np.maximum(scales, max(scales.max(), 1e-6) * 1e-4)
    if bias is not None:
        scales = np.maximum(scales, np.abs(bias.data) / (x.scale * 2**30))
    steps = np.expand_dims(scales, others)
    integers = np.round(weights / steps)
    inputs[1] = constant(integers, "int8", QuantizationParams(scales, 0, axis))
    if bias is not None:
        offsets = bias.data
        if op.name in CONVOLUTIONS and (mean := graph.means.get(op.inputs[0])) is not None:
            offsets = offsets - mean_shift(op, mean, integers * steps - weights)
        dtype, step = "int64" if graph.type.is_16_bit else "int32", scales * x.scale
        inputs[-1] = constant(np.round(offsets / step), dtype, QuantizationParams(step))
    quantization = graph.quantization(op.outputs[0], x.scale * scales.max() / 64)
    graph.add(op.name, inputs, graph.output_for(op.outputs[0], quantization), op.options)


def _divide(graph: IntegerGraph, op: Op) -> None:
    """Clips the operands first, since DIV fails on zero and wraps around on overflow."""
    top, bottom = (graph.integer(each) for each in op.inputs)
    result = op.outputs[0]
    span = graph.ranges[result]
    if op.inputs[0].data is not None:
        largest = float(np.abs(op.inputs[0].data).max())
        bottom = _at_least(graph, bottom, largest / max(span.size, 1e-30))
        span = span.times(1.01)
    else:
        bottom = _at_least(graph, bottom, 0)
        for name, end in (("MAXIMUM", min(span.low, 0)), ("MINIMUM", max(span.high, 0))):
            bound = bottom.like(quantization=top.quantization)
            graph.add("MUL", [bottom, graph.number(end)], bound)
            top = graph.add(name, [top, bound], top.like(shape=result.shape))
        # Rounding can double a bound that is only half a level, so leave twice the room.
        span = span.times(2.02)
    output = graph.output_for(result, graph.type.quantization(span))
    graph.add("DIV", [top, bottom], output, op.options)


def _at_least(graph: IntegerGraph, x: Value, least: float) -> Value:
    """Clips `x` from below, at `least` or at one level above zero, whichever is larger."""
    floor = graph.type.constant(max(1, math.ceil(least / x.scale)) * x.scale, x.quantization)
    return graph.add("MAXIMUM", [x, floor], x.like())


def _compare(graph: IntegerGraph, op: Op) -> None:
    computed = [graph.integer(each) for each in op.inputs if each.is_float and each.data is None]
    coarsest = max(computed, key=lambda each: each.scale)
    inputs: list[Any] = []
    for each in op.inputs:
        if not each.is_float:
            inputs.append(each)
        elif each.data is None:
            inputs.append(_as_int32(graph, graph.integer(each, coarsest.quantization)))
        else:
            integers = np.round(each.data.astype("float64") / coarsest.scale) + coarsest.zero_point
            inputs.append(constant(integers.clip(-(2**30), 2**30), "int32"))
    graph.ops.append(Op(op.name, inputs, op.outputs, op.options, op.version))


def _look_up(graph: IntegerGraph, op: Op) -> None:
    (x,), (result,) = op.inputs, op.outputs
    step = graph.integer(x).scale * (graph.type.largest + 1) / _TABLE_REACH
    integers = _as_int32(graph, graph.integer(x, QuantizationParams(step)))
    places = graph.add("ADD", [integers, constant(_TABLE_REACH, "int32")], integers.like())
    values = kernels.LOOKUP_FUNCTIONS[op.name](np.arange(-_TABLE_REACH, _TABLE_REACH + 1) * step)
    table = graph.type.constant(values, graph.type.quantization(Range.of(values)))
    output = graph.output_for(result, table.quantization)
    graph.add("GATHER", [table, places], output, options("Gather"))


def _as_int32(graph: IntegerGraph, x: Value) -> Value:
    return graph.add("CAST", [x], x.like(dtype="int32", quantization=None))
