"""Narrows each tensor's range to the part that can change an output.

For example, a logit far below the largest of its row may saturate without changing the softmax,
and so may the terms that were added to make it. Clipping those leaves more integer levels for the
values that matter. Without this, an attention mask of -1e30 would take up the whole range.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np

from keras_capsules.export._tflite.graph import Graph, Op, Value
from keras_capsules.export._tflite.quantizer.calibration import ObservedRanges
from keras_capsules.export._tflite.quantizer.functions import FUNCTION, SCALED, Function
from keras_capsules.export._tflite.quantizer.integer_types import IntegerType, Range
from keras_capsules.export._tflite.quantizer.kernels import SAME_SCALE

_ANYTHING = Range(-math.inf, math.inf)
# These ops combine or rank their inputs, so an input cannot be clipped to the output's range.
_AVERAGING = {"AVERAGE_POOL_2D", "RESIZE_BILINEAR", "TOPK_V2", "SHAPE", "ZEROS_LIKE"}


def effective_ranges(
    graph: Graph, observed: ObservedRanges, integer_type: IntegerType, stays_float: Collection[Op]
) -> dict[Value, Range]:
    own = {
        value: _own_range(value, observed, integer_type)
        for value in observed
        if isinstance(value, Value)
    }
    for op in graph.ops:
        # The calibration data may not have looked up every row of the table.
        if op.name == "GATHER" and op.inputs[0].data is not None:
            own[op.outputs[0]] = own[op.inputs[0]]
    needs: dict[Value, set[Range]] = defaultdict(set)
    for value in graph.outputs.values():
        needs[value].add(own[value])

    def chosen(value: Value) -> Range:
        # A tensor with a single reader takes that op's range, so that it is not rounded twice.
        if len(needs[value]) == 1 and value.data is None:
            return next(iter(needs[value]))
        return own[value].within(functools.reduce(Range.joined, needs[value] or [own[value]]))

    for op in reversed(graph.ops):
        outputs = [chosen(each) for each in op.outputs if each.is_float]
        wanted = functools.reduce(Range.joined, outputs or [_ANYTHING])
        for place, value in enumerate(op.inputs):
            if value is None or not value.is_float:
                continue
            if op in stays_float or (op.name, place) == ("SELECT_V2", 0):
                needs[value].add(own[value])
            elif op.name in SAME_SCALE and op.name not in _AVERAGING:
                needs[value].add(wanted)
            else:
                needs[value].add(
                    own[value].within(_limits(op, place, wanted, own, observed, integer_type))
                )
    ranges = {value: chosen(value) for value in own}
    for value in _second_factors([op for op in graph.ops if op not in stays_float]):
        if ranges[value].low < 0:
            ranges[value] = ranges[value].joined(ranges[value].times(-1))
    return ranges


def _second_factors(ops: Sequence[Op]) -> set[Value]:
    """XNNPACK is far faster, but needs a zero point of 0 in a matrix product's second operand."""
    found = {op.inputs[1] for op in ops if op.name == "BATCH_MATMUL"}
    for op in reversed(ops):
        if op.name in SAME_SCALE and found.intersection(op.outputs):
            found.update(each for each in op.inputs if each is not None and each.is_float)
    return found


def _own_range(value: Value, observed: ObservedRanges, integer_type: IntegerType) -> Range:
    found = observed[value]
    if value.data is not None:
        return found
    return (
        found.joined(found.times(integer_type.headroom)) if found.low <= found.high else Range(0, 0)
    )


def _limits(
    op: Op,
    place: int,
    wanted: Range,
    own: dict[Value, Range],
    observed: ObservedRanges,
    integer_type: IntegerType,
) -> Range:
    """Returns the bounds beyond which one input of `op` makes no difference."""
    # Relative to 1, exp(-depth) rounds to zero in this integer type.
    depth = math.log(4 * (integer_type.largest + 1)) + 1
    other = own[op.inputs[1 - place]] if op.name in ("ADD", "SUB") else _ANYTHING
    if op.name == FUNCTION and op.options.reduction is None:
        return _where_it_changes(op.options, own[op.inputs[0]], wanted)
    if op.name in (FUNCTION, SCALED):
        return Range(-op.options.limit, op.options.limit)
    match op.name:
        case "ADD" | "SUB":
            other = other.times(-1) if (op.name, place) == ("SUB", 0) else other
            term = Range(wanted.low - other.high, wanted.high - other.low)
            return term.times(-1) if (op.name, place) == ("SUB", 1) else term
        case "MUL" if factor := op.inputs[1 - place].number:
            return wanted.times(1 / factor)
        case "EXP" if wanted.high > 0:
            return Range(math.log(wanted.high) - depth, math.inf)
        case "SOFTMAX" if math.isfinite(least := observed[op].low):
            return Range(min(least, least * integer_type.headroom) - depth, math.inf)
        case "LOGISTIC":
            return Range(-depth, depth)
        case "TANH":
            return Range(-depth / 2, depth / 2)
        case "RELU" | "RELU6":
            return Range(0, wanted.high)
    return _ANYTHING


def _where_it_changes(function: Function, span: Range, wanted: Range) -> Range:
    """Returns the bounds beyond which a function stays within a quarter of an output level."""
    if any(function.thresholds):
        # Unlike zero, such a threshold could share its level with the values clipped beyond it.
        return _ANYTHING
    arguments = np.linspace(*span, 1024)
    values = function(arguments).clip(*wanted)
    is_flat = np.abs(values - values[[0, -1], None]) <= (wanted.high - wanted.low) / 1024
    if is_flat.all(1).any():
        return _ANYTHING
    first, last = int(is_flat[0].argmin()) - 1, len(arguments) - int(is_flat[1, ::-1].argmin())
    return Range(float(arguments[max(first, 0)]), float(arguments[min(last, len(arguments) - 1)]))
