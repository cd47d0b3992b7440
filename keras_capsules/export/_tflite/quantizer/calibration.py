"""Runs a float graph on samples, to see how large each tensor gets."""

import numpy as np

from keras_capsules.export._inputs import Samples
from keras_capsules.export._tflite.flatbuffer import numbered
from keras_capsules.export._tflite.graph import Graph, Op, Value
from keras_capsules.export._tflite.quantizer.integer_types import Range
from keras_capsules.export._tflite.tensor_values import runs

# The range of each tensor. For a SOFTMAX op, it is the range of the largest logit in each row.
ObservedRanges = dict[Value | Op, Range]

# Logits below this value are masked. A row that is wholly masked must not widen the range.
_MASKED = -1e8


def measure(graph: Graph, samples: Samples, known: ObservedRanges) -> ObservedRanges:
    """Adds the ranges that `known` lacks."""
    numbers, observed = numbered(graph), dict(known)
    for value in numbers:
        if value.data is not None and value not in observed:
            observed[value] = Range.of(value.data.astype("float64"))
    watched: dict[Value | Op, int] = {each: numbers[each] for each in numbers}
    watched |= {op: numbers[op.inputs[0]] for op in graph.ops if op.name == "SOFTMAX"}
    watched = {each: number for each, number in watched.items() if each not in observed}
    for interpreter in runs(graph, samples) if watched else ():
        for each, number in watched.items():
            values = interpreter.get_tensor(number)
            if isinstance(each, Op):
                values = values.max(-1)
                values = values[values > _MASKED]
            # NaN can occur as the padding of a set, which a later op replaces.
            found = Range.of(values.astype("float64")[~np.isnan(values)])
            observed[each] = found.joined(observed.get(each, found))
    return observed
