"""Puts the scaling of raw pixels inside a file, so that an app can pass a camera's bytes."""

from dataclasses import replace

from keras_capsules.export._tflite.graph import Graph, QuantizationParams, Value, constant, new_op
from keras_capsules.export._tflite.quantizer.integer_graph import IntegerGraph
from keras_capsules.export._tflite.quantizer.integer_types import IntegerType, Range

_PIXELS = Range(0, 255)


def with_pixel_input(graph: Graph, name: str, scale: float, offset: float) -> Graph:
    """Has the input `name` take uint8, and computes `pixel * scale + offset` from it.

    Int8 outputs become uint8 too, since libraries that pass uint8 expect it back.
    """
    x = graph.inputs[name]
    pixels = x.like(dtype="uint8", quantization=QuantizationParams(1.0))
    if x.is_float:
        raw, scaled = x.like(), x.like() if offset else x
        ops = [new_op("DEQUANTIZE", [pixels], raw), new_op("MUL", [raw, constant(scale)], scaled)]
        ops += [new_op("ADD", [scaled, constant(offset)], x)] if offset else []
    else:
        ops = _integer_scaling(pixels, x, scale, offset).ops

    ops, outputs = ops + graph.ops, dict(graph.outputs)
    for key, each in graph.outputs.items():
        if each.dtype == "int8" and each.quantization:
            unsigned = QuantizationParams(each.scale, each.zero_point + 128)
            outputs[key] = each.like(dtype="uint8", quantization=unsigned)
            ops.append(new_op("QUANTIZE", [each], outputs[key]))
    return replace(graph, inputs={**graph.inputs, name: pixels}, outputs=outputs, ops=ops)


def _integer_scaling(pixels: Value, x: Value, scale: float, offset: float) -> IntegerGraph:
    new = IntegerGraph({}, IntegerType(x.dtype))
    signed = x.like(dtype="int8", quantization=QuantizationParams(1.0, -128))
    raw = new.add("QUANTIZE", [pixels], signed)
    if new.type.is_16_bit:
        raw = new.add("QUANTIZE", [raw], x.like(quantization=new.type.quantization(_PIXELS)))
    scaled = x.like(quantization=new.type.quantization(_PIXELS.times(scale))) if offset else x
    new.add("MUL", [raw, new.number(scale)], scaled)
    if offset:
        new.add("ADD", [scaled, new.number(offset)], x)
    return new
