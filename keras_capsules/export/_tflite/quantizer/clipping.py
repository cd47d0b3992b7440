"""Chooses where to clip the components of vectors that are only squashed or measured.

A few very long vectors would otherwise set the scale for all, although a squash makes them as short
as the rest. Clipping bends those few a little, and leaves more levels for the many.
"""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from keras_capsules._common.types import Array
from keras_capsules.export._inputs import Samples, count_samples
from keras_capsules.export._tflite.flatbuffer import numbered
from keras_capsules.export._tflite.graph import Graph, Op, Value
from keras_capsules.export._tflite.quantizer.functions import FUNCTION, SCALED, Function
from keras_capsules.export._tflite.tensor_values import runs

# The limits to try, as shares of the largest component. The first wins a tie.
_SHARES = np.geomspace(1, 1 / 8, 13)
# With fewer vectors than this, the longest ones would be missed. More would only take time.
_MIN_VECTORS, _MAX_VALUES = 1000, 2**18


def with_clipped_vectors(graph: Graph, before_fusing: Graph, samples: Samples) -> Graph:
    """Takes the graph with fused functions, and the same graph in a form that LiteRT can run."""
    numbers = numbered(before_fusing)
    origins = {op.outputs[0]: op.inputs[0] for op in graph.ops if op.name == "RESHAPE"}
    used_whole = _with_components_used_elsewhere(graph)
    places = {
        op: numbers[origin]
        for op in graph.ops
        if _reads_lengths(op)
        and (origin := origins.get(op.options.source)) in numbers
        and origin not in used_whole
    }
    found: dict[Op, list[Array]] = {op: [] for op in places}
    rng = np.random.default_rng(0)
    for interpreter in runs(before_fusing, samples) if places else ():
        for op, place in places.items():
            vectors = interpreter.get_tensor(place).reshape(-1, op.options.source.shape[-1])
            share = _MAX_VALUES / (vectors.size * count_samples(samples))
            found[op].append(vectors[rng.random(len(vectors)) < share])

    def clipped(op: Op) -> list[Op]:
        if op not in found or len(vectors := np.concatenate(found[op])) < _MIN_VECTORS:
            return [op]
        return [replace(op, options=replace(op.options, limit=_best_limit(op.options, vectors)))]

    return graph.rewritten(clipped)


def _with_components_used_elsewhere(graph: Graph) -> set[Value]:
    """Finds the vectors that are stacked from tensors which other ops read too.

    A pose is multiplied by those again, so its longest vectors count the most, and must not bend.
    """
    readers = Counter(each for op in graph.ops for each in op.inputs)
    found: set[Value] = set()
    for op in graph.ops:
        is_shared = op.name == "PACK" and all(readers[each] > 1 for each in op.inputs)
        if is_shared or (op.name == "RESHAPE" and op.inputs[0] in found):
            found.update(op.outputs)
    return found


def _reads_lengths(op: Op) -> bool:
    if op.name == SCALED:
        return bool(op.options.is_of_own_length)
    return op.name == FUNCTION and op.options.reduction == "squares"


def _best_limit(function: Function, vectors: Array) -> float:
    """Returns the limit with the least squared error in the results, after rounding."""

    def results(x: Array) -> Any:
        values = function(np.sum(x * x, 1, keepdims=True, dtype="float64"))
        return np.nan_to_num(
            x * values if function.is_of_own_length else values, posinf=0, neginf=0
        )

    vectors = np.nan_to_num(vectors)
    if not (largest := float(np.abs(vectors).max())):
        return np.inf
    exact = results(vectors)
    errors = [
        np.mean((results(np.round(vectors / step).clip(-127, 127) * step) - exact) ** 2)
        for step in largest * _SHARES / 127
    ]
    best = int(np.argmin(errors))
    return float(largest * _SHARES[best]) if best else np.inf
