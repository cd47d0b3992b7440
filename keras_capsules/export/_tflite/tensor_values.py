"""Runs a graph so that every tensor in it can be read."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_capsules._common.types import Array
from keras_capsules.export._inputs import Samples, count_samples
from keras_capsules.export._report import ExportError
from keras_capsules.export._runner import quantized_input
from keras_capsules.export._tflite.flatbuffer import File, numbered, write
from keras_capsules.export._tflite.graph import Graph, Value


def runs(graph: Graph, samples: Samples) -> Iterator[Any]:
    """Gives LiteRT's interpreter after each batch. `numbered` tells each tensor's index in it."""
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    numbers, count = numbered(graph), count_samples(samples)
    batch_size = abs(next(iter(graph.inputs.values())).shape[0])
    try:
        interpreter = Interpreter(
            model_content=write(File(graph)),
            experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
            experimental_preserve_all_tensors=True,
        )
        interpreter.allocate_tensors()
        details = {each["index"]: each for each in interpreter.get_input_details()}
        for start in range(0, count, batch_size):
            rows = np.arange(start, start + batch_size) % count
            for name, value in graph.inputs.items():
                index = numbers[value]
                interpreter.set_tensor(index, quantized_input(samples[name][rows], details[index]))
            interpreter.invoke()
            yield interpreter
    except (RuntimeError, ValueError) as error:
        raise ExportError(f"The model fails in LiteRT on the calibration data: {error}") from error


def real_values(stored: Array, value: Value) -> Array:
    if value.quantization is None:
        return stored
    return np.asarray(
        (stored.astype("float32") - value.quantization.zero_point) * value.quantization.scale
    )
