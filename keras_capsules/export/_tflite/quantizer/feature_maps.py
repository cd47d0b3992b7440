"""Statistics of the feature maps between convolutions: their means, and where to clip them.

In a deep network the largest value of a map is several times as large as nearly all others. A range
up to it would leave those few levels.
"""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

import numpy as np

from keras_capsules._common.types import Array
from keras_capsules.export._inputs import Samples
from keras_capsules.export._tflite.flatbuffer import numbered
from keras_capsules.export._tflite.graph import Graph, Op, Value
from keras_capsules.export._tflite.quantizer.bias_correction import CONVOLUTIONS
from keras_capsules.export._tflite.quantizer.calibration import ObservedRanges
from keras_capsules.export._tflite.quantizer.integer_types import IntegerType, Range
from keras_capsules.export._tflite.tensor_values import runs

_WRITERS = {*CONVOLUTIONS, "ADD", "PAD", "MAX_POOL_2D"}
_READERS = _WRITERS | {"AVERAGE_POOL_2D", "MEAN"}
# A smaller map shows too little of its tails, and each of its values counts for more.
_MIN_VALUES = 2**13
_BINS = 1024
# The ends to try, as shares of the observed ones.
_SHARES = np.geomspace(1, 1 / 8, 19)


def clipped_ranges_and_means(
    graph: Graph,
    samples: Samples,
    observed: ObservedRanges,
    integer_type: IntegerType,
    stays_float: Collection[Op],
) -> tuple[dict[Value, Range], dict[Value, Array]]:
    """Returns narrower ranges for large maps, and the mean input of each convolution."""
    numbers = numbered(graph)
    inputs = [op.inputs[0] for op in graph.ops if op.name in CONVOLUTIONS and op not in stays_float]
    sums = {each: np.zeros(each.shape[1:]) for each in inputs if min(each.shape[1:]) > 0}
    maps = [] if integer_type.is_16_bit else _large_maps(graph, stays_float)
    spans = {each: observed[each].joined(Range(0, 0)) for each in maps}
    counts = {each: np.zeros(_BINS) for each in maps if 0 < spans[each].size < np.inf}
    batches = 0
    for interpreter in runs(graph, samples) if sums or counts else ():
        batches += 1
        for each, total in sums.items():
            total += np.nan_to_num(interpreter.get_tensor(numbers[each]), posinf=0, neginf=0).mean(
                0
            )
        for each, total in counts.items():
            values = interpreter.get_tensor(numbers[each])
            # Zero is exact on any scale.
            total += np.histogram(values[values != 0], _BINS, spans[each])[0]
    ranges = {each: _best_range(spans[each], total) for each, total in counts.items()}
    return ranges, {each: total / batches for each, total in sums.items()}


def _large_maps(graph: Graph, stays_float: Collection[Op]) -> list[Value]:
    readers = defaultdict(set)
    for op in graph.ops:
        for each in op.inputs:
            readers[each].add(None if op in stays_float else op.name)
    written = [op.outputs[0] for op in graph.ops if op.name in _WRITERS and op not in stays_float]
    return [
        each
        for each in written
        if each.is_float and len(each.shape) == 4 and np.prod(each.shape[1:]) >= _MIN_VALUES
        if readers[each] <= _READERS and each not in graph.outputs.values()
    ]


def _best_range(span: Range, counts: Array) -> Range:
    """Returns the ends with the least squared error from clipping and rounding together."""
    values = span.low + (np.arange(_BINS) + 0.5) * (span.high - span.low) / _BINS
    lows, highs = span.low * _SHARES[:, None, None], span.high * _SHARES[:, None]
    clipping = (values - np.clip(values, lows, highs)) ** 2 @ counts
    rounding = counts.sum() * ((highs - lows)[..., 0] / 255) ** 2 / 12
    best: Any = np.unravel_index(np.argmin(clipping + rounding), clipping.shape)
    return Range(float(span.low * _SHARES[best[0]]), float(span.high * _SHARES[best[1]]))
