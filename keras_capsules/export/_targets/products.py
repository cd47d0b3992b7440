"""Other forms of the batched product that computes a dense layer's votes.

They give exactly the same integers, but cost an NPU very different amounts of time and memory. An
Ethos-U55 copies the whole kernel of a plain product into SRAM, and a U85 copies it twice.
"""

import itertools
from dataclasses import replace

import numpy as np

from keras_capsules.export._tflite.graph import Graph, Op, Value, options, reshape

# Splitting a smaller kernel saves less than the joining costs.
_MIN_SPLIT_BYTES = 2**15


def with_split_kernels(graph: Graph, pieces: int) -> Graph:
    """Computes the outputs a piece at a time, so that only one piece of the kernel is in SRAM."""

    def split(op: Op) -> list[Op]:
        if pieces == 1 or not _has_kernel(op) or op.inputs[1].data.size < _MIN_SPLIT_BYTES:
            return [op]
        (x, kernel), (result,) = op.inputs, op.outputs
        ends = np.unique(np.linspace(0, result.shape[-1], pieces + 1).astype(int)).tolist()
        products = []
        for start, stop in itertools.pairwise(ends):
            data = kernel.data[..., start:stop, :]
            piece = _part(kernel, start, shape=data.shape, data=data)
            output = _part(result, start, shape=(*result.shape[:-1], stop - start))
            products.append(replace(op, inputs=[x, piece], outputs=[output]))
        settings = options("Concatenation", axis=len(result.shape) - 1)
        join = Op("CONCATENATION", [each.outputs[0] for each in products], [result], settings)
        return [*products, join] if len(products) > 1 else [op]

    return graph.rewritten(split)


def with_kernels_first(graph: Graph) -> Graph:
    """Multiplies the kernel by a column, instead of a row by the kernel."""

    def swapped(op: Op) -> list[Op]:
        if not _has_kernel(op) or op.outputs[0].shape[-2] != 1:
            return [op]
        (result,) = op.outputs
        column = _part(result, "column", shape=(*result.shape[:-2], result.shape[-1], 1))
        return [replace(op, inputs=op.inputs[::-1], outputs=[column]), reshape(column, result)]

    return graph.rewritten(swapped)


def _has_kernel(op: Op) -> bool:
    is_plain = op.name == "BATCH_MATMUL" and op.options.adjY and not op.options.adjX
    return is_plain and op.inputs[1].data is not None and op.inputs[1].dtype == "int8"


def _part(value: Value, label: object, **changes: object) -> Value:
    return value.like(name=f"{value.name}_{label}", **changes)
