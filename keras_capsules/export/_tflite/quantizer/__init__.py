"""Turns a float graph into an integer one.

TensorFlow's own quantizer has no 16-bit division, clips 16-bit sums, leaves float ops behind
without a word, and cannot be told which ops to keep in float or which ranges matter.
"""

from collections.abc import Callable

from keras_capsules.export._inputs import Samples
from keras_capsules.export._tflite.graph import Graph, Op, Value
from keras_capsules.export._tflite.quantizer.calibration import measure
from keras_capsules.export._tflite.quantizer.integer_graph import Quantizer
from keras_capsules.export._tflite.quantizer.integer_types import IntegerType
from keras_capsules.export._tflite.quantizer.lowering import lowered
from keras_capsules.export._tflite.quantizer.ranges import effective_ranges


def quantized(
    graph: Graph, dtype: str, samples: Samples, is_float: Callable[[Op], bool]
) -> tuple[Graph, dict[Value, Value]]:
    """Returns `graph` in `dtype`, but for the ops that `is_float` picks.

    Also returns the tensor in the new graph that stands for each float one.
    """
    integer_type = IntegerType(dtype)
    stays_float = {op for op in graph.ops if is_float(op)}
    observed = measure(graph, samples, {})
    graph = graph.rewritten(
        lambda op: [op] if op in stays_float else lowered(op, observed, integer_type)
    )
    ranges = effective_ranges(graph, measure(graph, samples, observed), integer_type, stays_float)
    quantizer = Quantizer(ranges, integer_type)
    return quantizer.quantized(graph, stays_float), quantizer.counterparts
