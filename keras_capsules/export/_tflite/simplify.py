"""Removes work from a graph, without changing its results."""

import copy
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np

from keras_capsules.export._tflite.graph import Graph, Op, Value, constant

_BROADCASTING = {"ADD", "SUB", "MUL", "DIV", "MAXIMUM", "MINIMUM", "POW"}
_BROADCASTING |= {"EQUAL", "NOT_EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL"}


def with_scalar_operands(graph: Graph) -> Graph:
    """Hands an op a number itself, where the converter has spread it over a whole tensor.

    It does so for ops on large tensors of rank 5, and the quantizer would not see a constant.
    """
    numbers: dict[Value, float] = {}

    def rewritten(op: Op) -> list[Op]:
        if op.name in ("BROADCAST_TO", "RESHAPE"):
            if (number := numbers.get(op.inputs[0], op.inputs[0].number)) is not None:
                numbers[op.outputs[0]] = number
        elif op.name in _BROADCASTING:
            for place, (x, other) in enumerate([op.inputs, op.inputs[::-1]]):
                if x in numbers and other.shape == op.outputs[0].shape and -1 not in other.shape:
                    scalar = constant(numbers[x], x.dtype)
                    return [replace(op, inputs=[other, scalar] if place else [scalar, other])]
        return [op]

    return graph.rewritten(rewritten)


def without_repeats(graph: Graph) -> Graph:
    """Computes only once what several ops compute alike, such as the squares for two functions."""
    firsts: dict[Hashable, Value] = {}
    same: dict[Value, Value] = {}

    def rewritten(op: Op) -> list[Op]:
        op = replace(op, inputs=[same.get(each, each) for each in op.inputs])
        if len(op.outputs) == 1 and op.outputs[0].quantization is not None:
            inputs = [x if x is None or x.data is None else _content(x) for x in op.inputs]
            key = (op.name, repr(op.options and vars(op.options)), _content(*op.outputs), *inputs)
            same[op.outputs[0]] = firsts.setdefault(key, op.outputs[0])
        return [op]

    return graph.rewritten(rewritten)


def with_transposes_absorbed(graph: Graph) -> Graph:
    """Has a matrix product read its second operand transposed, as kernels prefer it anyway."""
    producers = {each: op for op in graph.ops for each in op.outputs}

    def rewritten(op: Op) -> list[Op]:
        if op.name != "BATCH_MATMUL" or op.options.adjY or op.inputs[1] not in producers:
            return [op]
        before, rank = producers[op.inputs[1]], len(op.inputs[1].shape)
        swap = [*range(rank - 2), rank - 1, rank - 2]
        if before.name != "TRANSPOSE" or not np.array_equal(before.inputs[1].data, swap):
            return [op]
        settings = copy.copy(op.options)
        settings.adjY = True
        return [replace(op, inputs=[op.inputs[0], before.inputs[0]], options=settings)]

    return graph.rewritten(rewritten)


def _content(value: Value) -> Hashable:
    quantization: Any = value.quantization
    arrays = [value.data, *((quantization.scale, quantization.zero_point) if quantization else ())]
    return (value.shape, value.dtype, *(np.asarray(x).tobytes() for x in arrays if x is not None))
