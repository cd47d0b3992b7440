"""Turns a float graph into an integer one.

TensorFlow's own quantizer has no 16-bit division, clips 16-bit sums, leaves float ops behind
without a word, and cannot be told which ops to keep in float or which ranges matter.

An int8 graph is written with the ops that NPUs, microcontrollers and XNNPACK all have. An int16
graph uses LiteRT's own division and roots, which are more precise.
"""

from collections.abc import Callable

from keras_capsules.export._inputs import Samples
from keras_capsules.export._tflite.graph import Graph, Op, Value
from keras_capsules.export._tflite.quantizer.calibration import measure
from keras_capsules.export._tflite.quantizer.clipping import with_clipped_vectors
from keras_capsules.export._tflite.quantizer.equalization import with_scales_in_weights
from keras_capsules.export._tflite.quantizer.feature_maps import clipped_ranges_and_means
from keras_capsules.export._tflite.quantizer.functions import with_fused_functions
from keras_capsules.export._tflite.quantizer.integer_graph import IntegerGraph
from keras_capsules.export._tflite.quantizer.integer_types import IntegerType
from keras_capsules.export._tflite.quantizer.lowering import lowered
from keras_capsules.export._tflite.quantizer.masks import widen_mask_ranges, with_numeric_masks
from keras_capsules.export._tflite.quantizer.operators import add_op, check_ops
from keras_capsules.export._tflite.quantizer.portable import with_portable_moves
from keras_capsules.export._tflite.quantizer.ranges import effective_ranges
from keras_capsules.export._tflite.simplify import with_transposes_absorbed, without_repeats


def quantized(
    graph: Graph,
    dtype: str,
    samples: Samples,
    is_float: Callable[[Op], bool],
    *,
    float_input: bool = False,
) -> tuple[Graph, dict[Value, Value]]:
    """Returns `graph` in `dtype`, but for the ops that `is_float` picks, and a `float_input`.

    Also returns the tensor in the new graph that stands for each float one.
    """
    integer_type = IntegerType(dtype)
    stays_float = {op for op in graph.ops if is_float(op)}
    graph = with_scales_in_weights(graph, stays_float)
    observed = measure(graph, samples, {})
    graph = graph.rewritten(
        lambda op: [op] if op in stays_float else lowered(op, observed, integer_type)
    )
    observed = measure(graph, samples, observed)
    clipped, means = clipped_ranges_and_means(graph, samples, observed, integer_type, stays_float)
    observed.update(clipped.items())
    widen_mask_ranges(graph, observed)
    if not integer_type.is_16_bit:
        # LiteRT cannot run what these two write, so they add their tensors' ranges themselves.
        fused = with_numeric_masks(graph, observed, stays_float)
        fused = with_fused_functions(fused, observed, stays_float)
        graph = with_clipped_vectors(fused, graph, samples)

    ranges = effective_ranges(graph, observed, integer_type, stays_float)
    new = IntegerGraph(ranges, integer_type, means)
    check_ops(new, [op for op in graph.ops if op.touches_float and op not in stays_float])
    inputs = {name: x if float_input else new.output_for(x) for name, x in graph.inputs.items()}
    for op in graph.ops:
        if op in stays_float or not op.touches_float:
            new.keep(op)
        else:
            add_op(new, op)
    outputs = {name: new.integer(each) for name, each in graph.outputs.items()}
    graph = with_transposes_absorbed(without_repeats(Graph(inputs, outputs, new.ops)))
    return with_portable_moves(graph), new.counterparts
