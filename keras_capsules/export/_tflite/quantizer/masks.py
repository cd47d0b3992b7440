"""Turns boolean masks into zeros and ones, since an NPU has no booleans and no SELECT.

Each boolean tensor gets a numeric twin, and a SELECT reads the twin. The boolean ops stay beside
them, and are dropped unless something still needs them.
"""

from collections.abc import Collection
from dataclasses import replace

from keras_capsules.export._tflite.graph import Graph, Op, Value, constant, new_op, reshape
from keras_capsules.export._tflite.quantizer import kernels
from keras_capsules.export._tflite.quantizer.calibration import ObservedRanges
from keras_capsules.export._tflite.quantizer.integer_types import Range

_MOVES = kernels.RESHAPING | {"BROADCAST_TO", "TILE", "TRANSPOSE", "SLICE", "STRIDED_SLICE"}
_MOVES |= {"PAD", "PACK", "CONCATENATION"}
_LOGIC = {"LOGICAL_AND": "MUL", "LOGICAL_OR": "MAXIMUM"}
_LOGIC |= {"REDUCE_ANY": "REDUCE_MAX", "REDUCE_ALL": "REDUCE_MIN"}


def widen_mask_ranges(graph: Graph, observed: ObservedRanges) -> None:
    """Has each mask that was cast to float hold 0 and 1, even if calibration saw only zeros."""
    masks: set[Value] = set()
    for op in graph.ops:
        floats = [each for each in op.inputs if each is not None and each.is_float]
        is_cast = _selects_floats(op) and [each.number for each in floats] == [1, 0]
        if is_cast or (op.name in _MOVES and floats and masks.issuperset(floats)):
            masks.update(op.outputs)
    observed.update(dict.fromkeys(masks, Range(0, 1)))


def with_numeric_masks(
    graph: Graph, observed: ObservedRanges, stays_float: Collection[Op]
) -> Graph:
    twins: dict[Value, Value] = {}
    ops: list[Op] = []

    def new_twin(mask: Value) -> Value:
        data = None if mask.data is None else mask.data.astype("float32")
        twins[mask] = mask.like(dtype="float32", data=data)
        observed[twins[mask]] = Range(0, 1)
        return twins[mask]

    def number(value: float) -> Value:
        observed[made := constant(value)] = Range(value, value)
        return made

    def twin(value: Value) -> Value:
        if value.dtype != "bool" or value in twins:
            return twins.get(value, value)
        if value.data is None:
            ops.append(new_op("SELECT_V2", [value, number(1), number(0)], new_twin(value)))
            return twins[value]
        return new_twin(value)

    for op in graph.ops:
        if op in stays_float or not op.outputs:
            ops.append(op)
        elif _selects_floats(op):
            mask, first, second = op.inputs
            is_cast = (first.number, second.number, mask.shape) == (1, 0, op.outputs[0].shape)
            select = new_op("SELECT_V2", [twin(mask), first, second], op.outputs[0])
            ops.append(reshape(twin(mask), op.outputs[0]) if is_cast else select)
        else:
            ops.append(op)
            if op.outputs[0].dtype != "bool":
                continue
            if op.name in _MOVES or op.name in _LOGIC or _compares_with_number(op):
                inputs, name = list(map(twin, op.inputs)), _LOGIC.get(op.name, op.name)
                settings = None if op.name.startswith("LOGICAL") else op.options
                ops.append(new_op(name, inputs, new_twin(op.outputs[0]), settings))
            elif op.name == "LOGICAL_NOT":
                inputs = [number(1), twin(op.inputs[0])]
                ops.append(new_op("SUB", inputs, new_twin(op.outputs[0])))
    return replace(graph, ops=ops).rewritten(lambda op: [op])


def _selects_floats(op: Op) -> bool:
    if op.name not in ("SELECT", "SELECT_V2") or not op.outputs[0].is_float:
        return False
    # The older SELECT broadcasts a mask of one axis in a way of its own.
    return op.name == "SELECT_V2" or op.inputs[0].shape == op.outputs[0].shape


def _compares_with_number(op: Op) -> bool:
    is_on_floats = op.name in kernels.COMPARING and op.inputs[0].is_float
    return is_on_floats and any(each.number is not None for each in op.inputs)
