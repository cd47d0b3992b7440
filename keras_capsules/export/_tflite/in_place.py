"""Keeps LiteRT from overwriting a tensor that a later op still needs.

LiteRT lets a reshape share its input's buffer, and lets arithmetic write its result over an input
that nothing else reads. Its planner counts the readers of that input and of the buffer's first
tensor, but not those of the tensors in between. So it can destroy one of these without any error.
"""

import math
from collections import defaultdict
from dataclasses import replace

from keras_capsules.export._tflite.graph import Graph, Op, Value, constant, options

_SHARING = {"RESHAPE", "SQUEEZE", "EXPAND_DIMS", "BITCAST"}
_OVERWRITING = {"ADD", "SUB", "MUL", "DIV", "SOFTMAX", "DYNAMIC_UPDATE_SLICE"}


def with_protective_copies(graph: Graph) -> Graph:
    """Hands an op a copy of each input that it could otherwise destroy."""
    producers = {each: op for op in graph.ops for each in op.outputs}
    places = {op: place for place, op in enumerate(graph.ops)}
    readers: dict[Value, list[Op]] = defaultdict(list)
    for op in graph.ops:
        for each in op.inputs:
            readers[each].append(op)
    outputs = set(graph.outputs.values())

    def may_overwrite(op: Op, x: Value) -> bool:
        if op.name not in _OVERWRITING or x not in producers or x in outputs:
            return False
        return len(readers[x]) == 1 and math.prod(x.shape) == math.prod(op.outputs[0].shape)

    def last_use(x: Value) -> float:
        """The place of the last op that reads the buffer through `x` or a reshape of it."""
        uses = [last_use(op.outputs[0]) if op.name in _SHARING else places[op] for op in readers[x]]
        return math.inf if x in outputs else max(uses, default=-1)

    def is_at_risk(op: Op, x: Value) -> bool:
        if not may_overwrite(op, x):
            return False
        while (view := producers.get(x)) and view.name in _SHARING:
            x = view.inputs[0]
            if (maker := producers.get(x)) is None:
                return False
            # A delegate can make any tensor the first of its buffer, so earlier ones do not count.
            is_not_first = maker.name in _SHARING or any(
                may_overwrite(maker, each) for each in maker.inputs
            )
            if is_not_first and last_use(x) > places[op]:
                return True
        return False

    def rewritten(op: Op) -> list[Op]:
        copies = {each: _copy(each) for each in op.inputs if is_at_risk(op, each)}
        inputs = [copies[each].outputs[0] if each in copies else each for each in op.inputs]
        return [*copies.values(), replace(op, inputs=inputs)]

    return graph.rewritten(rewritten)


def _copy(x: Value) -> Op:
    starts = constant([0] * len(x.shape), "int32")
    return Op("SLICE", [x, starts, constant(x.shape, "int32")], [x.like()], options("Slice"))
