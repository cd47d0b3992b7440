"""Reduces tensors to the four axes that GPU and NPU delegates accept.

It merges neighbouring axes that an op treats alike, and drops axes of size 1.
"""

import copy
import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from keras_capsules.export._tflite.graph import (
    Graph,
    Op,
    Value,
    constant,
    highest_rank,
    options,
    reshape,
)

_MAX_AXES = 4
_ELEMENTWISE = {"ADD", "SUB", "MUL", "DIV", "MAXIMUM", "MINIMUM", "SELECT_V2", "GREATER", "CAST"}
_ELEMENTWISE |= {"ABS", "EXP", "LOG", "LOGISTIC", "NEG", "RELU", "RSQRT", "SQRT", "TANH"}
_REDUCING = {"SUM", "MEAN", "REDUCE_MAX"}
_ALONG_LAST = {"SOFTMAX", "L2_NORMALIZATION"}

# For each new axis, the old axes that are merged into it.
Groups = list[list[int]]


def with_few_axes(graph: Graph) -> Graph:
    """Merges axes until ops have rank 4 or less, where possible. Inputs and outputs stay."""
    graph = graph.rewritten(_on_merged_axes)
    sources: dict[Value, Value] = {}

    def merge_reshapes(op: Op) -> Iterable[Op]:
        if op.name != "RESHAPE" or -1 in (*op.inputs[0].shape, *op.outputs[0].shape):
            return [op]
        sources[op.outputs[0]] = sources.get(op.inputs[0], op.inputs[0])
        return [reshape(sources[op.outputs[0]], op.outputs[0])]

    graph = graph.rewritten(merge_reshapes)
    same = {new: old for new, old in sources.items() if new.shape == old.shape}
    return graph.rewritten(lambda op: [replace(op, inputs=[same.get(x, x) for x in op.inputs])])


def _on_merged_axes(op: Op) -> list[Op]:
    if highest_rank([op]) <= _MAX_AXES or any(-1 in each.shape for each in op.tensors):
        return [op]
    computed = [each for each in op.inputs[1:] if each is not None and each.data is None]
    if op.name in _ELEMENTWISE:
        return _elementwise(op)
    if op.name == "CONCATENATION" or op.name in _ALONG_LAST:
        return _along_axis(op)
    if op.name in _REDUCING and not computed:
        return _reduction(op)
    if op.name in ("SLICE", "STRIDED_SLICE", "PAD", "PADV2") and not computed:
        return _resizing(op)
    if op.name == "TRANSPOSE" and not computed:
        return _transposition(op)
    return [op]


def _elementwise(op: Op) -> list[Op]:
    shape = op.outputs[0].shape
    shapes = [(1,) * (len(shape) - len(each.shape)) + each.shape for each in op.inputs]
    groups = _groups(
        shape, [tuple(size == 1 for size in sizes) for sizes in zip(*shapes, strict=True)]
    )
    return _between_reshapes(op, [_merged(each, groups) for each in shapes], _merged(shape, groups))


def _along_axis(op: Op) -> list[Op]:
    shape, settings = op.outputs[0].shape, copy.copy(op.options)
    axis = getattr(settings, "axis", -1) % len(shape)
    groups = _groups(shape, [None if each == axis else "other" for each in range(len(shape))])
    if hasattr(settings, "axis"):
        settings.axis = groups.index([axis])
    shapes = [_merged(each.shape, groups) for each in op.inputs]
    return _between_reshapes(replace(op, options=settings), shapes, _merged(shape, groups))


def _reduction(op: Op) -> list[Op]:
    x, axes = op.inputs
    reduced = set(axes.data.ravel() % len(x.shape))
    groups = _groups(x.shape, [axis in reduced or "kept" for axis in range(len(x.shape))])
    axes = [place for place, group in enumerate(groups) if group[0] in reduced]
    shape = _merged(x.shape, groups)
    op = replace(op, inputs=[x, constant(axes, "int32")], options=options("Reducer", keepDims=True))
    return _between_reshapes(op, [shape], [1 if a in axes else n for a, n in enumerate(shape)])


def _resizing(op: Op) -> list[Op]:
    x, *arguments = op.inputs
    shape, settings = op.outputs[0].shape, op.options
    is_strided = op.name == "STRIDED_SLICE"
    if is_strided and (
        settings.ellipsisMask | settings.newAxisMask | settings.shrinkAxisMask
        or len(arguments[2].data) != len(shape)
        or arguments[2].data.min() < 1
    ):
        return [op]
    groups = _groups(
        shape, ["whole" if a == b else None for a, b in zip(x.shape, shape, strict=True)]
    )
    firsts, sizes = [group[0] for group in groups], np.array(_merged(shape, groups))
    numbers = [arguments[0].data[firsts]]
    if op.name == "SLICE":
        numbers.append(sizes)
    elif is_strided:
        is_open = np.array([settings.beginMask >> axis & 1 for axis in firsts], bool)
        starts = numbers[0] + (numbers[0] < 0) * np.array(x.shape)[firsts]
        starts = np.where(is_open, 0, starts.clip(0))
        strides = arguments[2].data[firsts]
        numbers = [starts, starts + (sizes - 1) * strides + 1, strides]
        settings = options("StridedSlice")
    inputs = [x, *(constant(each, "int32") for each in numbers), *arguments[len(numbers) :]]
    op = replace(op, inputs=inputs, options=settings)
    return _between_reshapes(op, [_merged(x.shape, groups)], sizes.tolist())


def _transposition(op: Op) -> list[Op]:
    x, order = op.inputs
    kept = [axis for axis, size in enumerate(x.shape) if size > 1] or [0]
    order = [axis for axis in order.data % len(x.shape) if axis in kept]
    # Axes stay together if they move by the same distance.
    moves = {axis: order.index(axis) - place for place, axis in enumerate(kept)}
    groups = _groups(x.shape, [moves.get(axis, "gone") for axis in range(len(x.shape))])
    order = np.argsort([order.index(group[0]) for group in groups])
    shape = _merged(x.shape, groups)
    op = replace(op, inputs=[x, constant(order, "int32")])
    return _between_reshapes(op, [shape], [shape[axis] for axis in order])


def _groups(shape: Sequence[int], kinds: Sequence[Hashable]) -> Groups:
    """Joins neighbours of one kind. An axis of kind None stays alone, even at size 1."""
    groups: Groups = []
    for axis, kind in enumerate(kinds):
        if kind is not None and shape[axis] == 1:
            continue
        if kind is not None and groups and kind == kinds[groups[-1][0]]:
            groups[-1].append(axis)
        else:
            groups.append([axis])
    return groups or [[0]]


def _merged(shape: Sequence[int], groups: Groups) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis] for axis in group) for group in groups)


def _between_reshapes(op: Op, shapes: Sequence[Any], output_shape: Any) -> list[Op]:
    """Reshapes the leading inputs of `op` to `shapes`, and its output back."""
    before, inputs = [], list(op.inputs)
    for place, shape in enumerate(shapes):
        old = inputs[place]
        data = None if old.data is None else old.data.reshape(shape)
        inputs[place] = old.like(shape=shape, data=data)
        if data is None:
            before.append(reshape(old, inputs[place]))
    output = op.outputs[0].like(shape=tuple(output_shape))
    if output.dtype == "float32":
        # Its version was raised only for its axes.
        op = replace(op, version=1)
    return [*before, replace(op, inputs=inputs, outputs=[output]), reshape(output, op.outputs[0])]
