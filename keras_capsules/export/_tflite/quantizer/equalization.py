"""Moves a later scale for each channel into the weights that make the channel.

Batch normalisation after a ReLU can stretch one channel a hundred times more than another. Ahead of
it, the channels share one integer scale, so the faint ones would be lost to rounding.
"""

import math
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from keras_capsules._common.types import Array
from keras_capsules.export._tflite.graph import Graph, Op, Value, constant, reshape
from keras_capsules.export._tflite.quantizer import kernels

# For each op with weights, the axis of its kernel that runs over the output channels.
_CHANNEL_AXES = {"CONV_2D": 0, "FULLY_CONNECTED": 0, "DEPTHWISE_CONV_2D": 3}


def with_scales_in_weights(graph: Graph, stays_float: Collection[Op]) -> Graph:
    readers = Counter([*graph.outputs.values(), *(x for op in graph.ops for x in op.inputs)])
    producers = {
        op.outputs[0]: op
        for op in graph.ops
        if len(op.outputs) == 1 and readers[op.outputs[0]] == 1 and op not in stays_float
    }
    replacements: dict[Op, Op] = {}
    for op in graph.ops:
        if op.name != "MUL" or op in stays_float or op.inputs[1].data is None:
            continue
        x, factors = op.inputs[0], op.inputs[1].data
        if not x.is_float or factors.shape[-1:] != x.shape[-1:] or factors.size != x.shape[-1]:
            continue
        chain = _chain_from_weights(x, producers)
        if chain and factors.all() and not replacements.keys() & chain:
            replacements |= _rescaled([*chain, op], factors.ravel())
    return graph.rewritten(lambda op: [replacements.get(op, op)])


def _chain_from_weights(x: Value, producers: Mapping[Value, Op]) -> list[Op] | None:
    """Returns the ops from some weights to `x`, if a positive scale passes through them all."""
    chain: list[Op] = []
    channels = x.shape[-1]
    while op := producers.get(x):
        chain.insert(0, op)
        if getattr(op.options, "fusedActivationFunction", 0) not in (0, kernels.RELU):
            return None
        if op.name in _CHANNEL_AXES:
            is_constant = all(each is None or each.data is not None for each in op.inputs[1:])
            return chain if is_constant and x.shape[-1] == channels else None
        if op.name == "MUL":
            is_first_whole = math.prod(op.inputs[0].shape) == math.prod(x.shape)
            x = op.inputs[0 if is_first_whole else 1]
            if x.shape != op.outputs[0].shape:
                return None
        elif op.name in (*kernels.RESHAPING, "RELU") or (
            op.name == "MAX_POOL_2D" and x.shape[-1] == channels
        ):
            x = op.inputs[0]
        else:
            return None
    return None


def _rescaled(chain: list[Op], factors: Array) -> dict[Op, Op]:
    """Takes the ops from the weights to the product. The tensors between them become new ones."""
    first, *_, last = chain
    fresh = {op.outputs[0]: op.outputs[0].like() for op in chain[:-1]}
    new = {
        op: replace(
            op,
            inputs=[fresh.get(each, each) for each in op.inputs],
            outputs=[fresh.get(each, each) for each in op.outputs],
        )
        for op in chain
    }
    x, kernel, *bias = new[first].inputs
    shape = [-1 if axis == _CHANNEL_AXES[first.name] else 1 for axis in range(len(kernel.shape))]
    new[first].inputs = [
        x,
        constant(kernel.data * np.abs(factors).reshape(shape)),
        *(each and constant(each.data * np.abs(factors)) for each in bias),
    ]
    new[last].inputs[1] = constant(np.sign(factors))
    if factors.min() > 0 and not last.options.fusedActivationFunction and -1 not in x.shape:
        new[last] = reshape(new[last].inputs[0], last.outputs[0])
    return new
