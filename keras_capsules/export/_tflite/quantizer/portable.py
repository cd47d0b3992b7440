"""Rewrites the ops that move or average values, where Ethos-U or TFLite Micro lacks them.

The results stay exactly the same.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from keras_capsules.export._tflite.graph import (
    Graph,
    Op,
    QuantizationParams,
    constant,
    new_op,
    options,
    reshape,
)
from keras_capsules.export._tflite.ranks import with_few_axes

# XNNPACK joins at most this many tensors at once.
_MAX_JOINED = 5
_MAX_AVERAGED = 4096


def with_portable_moves(graph: Graph) -> Graph:
    def rewritten(op: Op) -> list[Op]:
        is_static = not any(-1 in each.shape for each in op.tensors)
        if op.name not in _REWRITES or op.touches_float or not is_static:
            return [op]
        return _REWRITES[op.name](op)

    return with_few_axes(with_few_axes(graph).rewritten(rewritten))


def _broadcast(op: Op) -> list[Op]:
    x, (result,) = op.inputs[0], op.outputs
    if x.dtype != "int8":
        return [op]
    sizes = (1,) * (len(result.shape) - len(x.shape)) + x.shape
    repeats = [whole // size for whole, size in zip(result.shape, sizes, strict=True)]
    # Each axis splits into its repeats and its own size, and a sum with zeros fills the former.
    spread = x.like(shape=tuple(each for size in sizes for each in (1, size)))
    shape = tuple(each for count in repeats for each in (count, 1))
    zeros = constant(np.full(shape, x.zero_point), x.dtype, x.quantization)
    filled = result.like(shape=tuple(np.multiply(spread.shape, shape).tolist()))
    return [reshape(x, spread), new_op("ADD", [spread, zeros], filled), reshape(filled, result)]


def _concatenation(op: Op) -> list[Op]:
    if len(op.inputs) <= _MAX_JOINED:
        return [op]
    ops, parts, axis = [], [], op.options.axis
    for start in range(0, len(op.inputs), _MAX_JOINED):
        first, *others = group = op.inputs[start : start + _MAX_JOINED]
        shape = list(first.shape)
        shape[axis] = sum(each.shape[axis] for each in group)
        parts.append(op.outputs[0].like(shape=tuple(shape)) if others else first)
        if others:
            ops.append(replace(op, inputs=group, outputs=parts[-1:]))
    return ops + _concatenation(replace(op, inputs=parts))


def _mean(op: Op) -> list[Op]:
    """Ethos-U averages only a few thousand values, along the height and width of one image."""
    (x, axes), (result,) = op.inputs, op.outputs
    if axes.data is None or x.dtype != "int8":
        return [op]
    reduced = sorted(set((axes.data.ravel() % len(x.shape)).tolist()))
    is_of_image = (len(x.shape), x.shape[0], reduced) == (4, 1, [1, 2])
    if is_of_image and max(x.shape[1:3]) < _MAX_AVERAGED:
        return [op]
    kept = [axis for axis in range(len(x.shape)) if axis not in reduced]
    ops, shape, start = [], x.shape, reduced[0]
    if reduced[-1] - start >= len(reduced):
        shape, start = tuple(x.shape[axis] for axis in kept + reduced), len(kept)
        order = constant(kept + reduced, "int32")
        ops.append(new_op("TRANSPOSE", [x, order], x := x.like(name=result.name, shape=shape)))
    before, terms, after = _around(shape, start, start + len(reduced))
    rows = x.like(name=result.name, shape=(1, before, terms, after))
    means = result.like(shape=(1, before, 1, after))
    inputs, settings = [rows, constant([2], "int32")], options("Reducer", keepDims=True)
    if terms < _MAX_AVERAGED:
        return [
            *ops,
            reshape(x, rows),
            new_op("MEAN", inputs, means, settings),
            reshape(means, result),
        ]
    sums = means.like(quantization=QuantizationParams(result.scale * terms, result.zero_point))
    share = constant(127, "int8", QuantizationParams(1 / 127 / terms))
    ops += [reshape(x, rows), new_op("SUM", inputs, sums, settings)]
    return [*ops, new_op("MUL", [sums, share], means), reshape(means, result)]


def _select(op: Op) -> list[Op]:
    """TFLite Micro cannot select integers, as an embedding does to wrap negative indices."""
    (mask, first, second), (result,) = op.inputs, op.outputs
    if result.dtype != "int32" or {each.shape for each in op.inputs} != {result.shape}:
        return [op]
    ones, gap, shift = (result.like() for _ in range(3))
    return [
        new_op("CAST", [mask], ones),
        new_op("SUB", [first, second], gap),
        new_op("MUL", [gap, ones], shift),
        new_op("ADD", [second, shift], result),
    ]


def _strided_slice(op: Op) -> list[Op]:
    """Ethos-U strides only along an image's height and width, so this cuts one axis at a time."""
    x, *bounds = op.inputs
    settings, rank = op.options, len(x.shape)
    if any(each.data is None for each in bounds) or settings.ellipsisMask or settings.newAxisMask:
        return [op]
    begins, ends, strides = (each.data.tolist() for each in bounds)
    strided = {axis - rank for axis, stride in enumerate(strides) if stride != 1}
    if min(strides) < 1 or (rank <= 4 and strided <= {-3, -2}):
        return [op]
    ops, shape = [], list(x.shape)
    for axis, stride in enumerate(strides):
        begin = None if settings.beginMask >> axis & 1 else begins[axis]
        end = None if settings.endMask >> axis & 1 else ends[axis]
        places = range(shape[axis])[begin:end:stride]
        if settings.shrinkAxisMask >> axis & 1:
            places = range(shape[axis])[begin:][:1]
        if len(places) == shape[axis]:
            continue
        before, size, after = _around(shape, axis, axis + 1)
        shape[axis] = len(places)
        rows = op.outputs[0].like(shape=(1, before, size, after))
        cut = [0, 0, places[0], 0], [1, before, places[-1] + 1, after], [1, 1, stride, 1]
        inputs = [rows, *(constant(each, "int32") for each in cut)]
        ops.append(reshape(x, rows))
        x = rows.like(shape=(1, before, len(places), after))
        ops.append(Op(op.name, inputs, [x], options("StridedSlice"), op.version))
    return [*ops, reshape(x, op.outputs[0])]


def _around(shape: Sequence[int], start: int, stop: int) -> tuple[int, int, int]:
    """Merges the axes before `start`, those up to `stop`, and the rest."""
    return math.prod(shape[:start]), math.prod(shape[start:stop]), math.prod(shape[stop:])


_REWRITES: dict[str, Callable[[Op], list[Op]]] = {
    "BROADCAST_TO": _broadcast,
    "CONCATENATION": _concatenation,
    "MEAN": _mean,
    "SELECT": _select,
    "SELECT_V2": _select,
    "STRIDED_SLICE": _strided_slice,
    "TILE": _broadcast,
}
