"""Writes each op of a float graph on integers, given the ranges of its tensors."""

import copy
import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from keras_capsules._common.arguments import spelled
from keras_capsules.export._report import ExportError
from keras_capsules.export._tflite.graph import (
    Graph,
    Op,
    QuantizationParams,
    Value,
    constant,
    options,
)
from keras_capsules.export._tflite.quantizer import kernels
from keras_capsules.export._tflite.quantizer.integer_types import IntegerType, Range

_VERSIONS = {**kernels.SAME_SCALE, **kernels.RESCALING, **kernels.WEIGHTED}
# A lookup table for int16 has this many entries on either side of zero.
_TABLE_REACH = 4096
# The converter writes an infinite constant as the largest float.
_INFINITY = 1e36
# Up to this length, a uniform softmax output is at least four int8 levels above zero.
_MAX_INT8_SOFTMAX_LENGTH = 64


class Quantizer:
    def __init__(self, ranges: Mapping[Value, Range], integer_type: IntegerType) -> None:
        self._ranges, self._integer_type = ranges, integer_type
        self._ops: list[Op] = []
        self._integers: dict[Value, Value] = {}
        self._floats: set[Value] = set()
        self._rescaled: dict[tuple[Value, float, int], Value] = {}

    @property
    def counterparts(self) -> dict[Value, Value]:
        """The tensor that stands for each float one. One that stays float stands for itself."""
        return {each: each for each in self._floats} | self._integers

    def quantized(self, graph: Graph, stays_float: Collection[Op]) -> Graph:
        self._check([op for op in graph.ops if op.touches_float and op not in stays_float])
        inputs = {name: self._new(each) for name, each in graph.inputs.items()}
        for op in graph.ops:
            if op in stays_float or not op.touches_float:
                self._keep(op)
            elif op.name in kernels.COMPARING:
                self._compare(op)
            elif not self._version(op.name):
                self._look_up(op)
            elif op.name in kernels.SAME_SCALE:
                self._move(op)
            elif op.name in kernels.WEIGHTED:
                self._weighted_op(op)
            elif op.name == "DIV":
                self._divide(op)
            elif op.name == "SOFTMAX" and self._has_small_shares(op):
                self._softmax_via_int16(op)
            else:
                self._rescale(op)
        outputs = {name: self._integer(each) for name, each in graph.outputs.items()}
        return Graph(inputs, outputs, self._ops)

    def _check(self, ops: list[Op]) -> None:
        known = {*kernels.COMPARING, *kernels.LOOKUP_FUNCTIONS, *filter(self._version, _VERSIONS)}
        culprits = {op.name for op in ops} - known
        for op in ops:
            weights = op.inputs[1] if op.name in kernels.WEIGHTED else None
            if weights is not None and weights.data is None:
                culprits.add(f"{op.name} with a computed kernel")
            if op.name == "DIV" and self._ranges[op.inputs[1]].low < 0:
                culprits.add("DIV by a number that may be negative")
        if culprits:
            hint = " A CAST comes from a float `Input` that should be int32."
            raise ExportError(
                f"An {self._integer_type.dtype} file must leave no float op, but these have no "
                f"integer form: {', '.join(sorted(culprits))}. Replace the layers that use them, "
                "or export with "
                f"{spelled('quantization', 'dynamic_range')}.{hint * ('CAST' in culprits)}"
            )

    def _keep(self, op: Op) -> None:
        for value in op.inputs:
            if value in self._integers and value not in self._floats:
                version = 2 + self._integer_type.is_16_bit
                self._ops.append(Op("DEQUANTIZE", [self._integers[value]], [value], None, version))
                self._floats.add(value)
        self._floats.update(op.outputs)
        self._ops.append(op)

    def _move(self, op: Op) -> None:
        first, *others = [each for each in op.inputs if each is not None and each.is_float]
        quantization = self._integer(first).quantization if first.data is None else None
        if others or quantization is None:
            computed = [self._integer(each) for each in (first, *others) if each.data is None]
            # Requantizing by a factor above the largest integer would overflow.
            least = max((_scale(each) for each in computed), default=0) / self._integer_type.largest
            quantization = self._quantization(op.outputs[0], least)
        inputs = [self._integer(each, quantization) for each in op.inputs]
        self._add(
            op.name, inputs, [self._new(each, quantization) for each in op.outputs], op.options
        )

    def _rescale(self, op: Op) -> None:
        inputs = [self._integer(each) for each in op.inputs]
        quantization = self._quantization(op.outputs[0], self._min_scale(op.name, inputs))
        if op.name in kernels.FIXED_QUANTIZATION:
            quantization = kernels.FIXED_QUANTIZATION[op.name][self._integer_type.is_16_bit]
        if op.name in ("LOG", "RSQRT"):
            inputs = [self._at_least(inputs[0], 0)]
        self._add(op.name, inputs, [self._new(op.outputs[0], quantization)], op.options)

    def _has_small_shares(self, softmax: Op) -> bool:
        (result,) = softmax.outputs
        is_long = result.shape[-1] > _MAX_INT8_SOFTMAX_LENGTH
        return is_long and not self._integer_type.is_16_bit and self._ranges[result].high < 0.5

    def _softmax_via_int16(self, op: Op) -> None:
        """Runs an int8 softmax with an int16 output, and requantizes that to int8.

        An int8 softmax has a fixed output scale of 1/256, which is a whole coupling among 200
        parents.
        """
        fine = op.outputs[0].like(dtype="int16", quantization=QuantizationParams(2**-16, -32768))
        self._add("SOFTMAX", [self._integer(op.inputs[0])], [fine], op.options)
        self._ops.append(Op("QUANTIZE", [fine], [self._new(op.outputs[0])], None, 2))

    def _min_scale(self, name: str, inputs: list[Value]) -> float:
        """Returns the smallest useful output scale. Some kernels abort on a smaller one."""
        if name in ("ADD", "SUB", "HARD_SWISH"):
            return max(map(_scale, inputs)) / (8192 if self._integer_type.is_16_bit else 64)
        if name in ("MUL", "BATCH_MATMUL"):
            return math.prod(map(_scale, inputs))
        return 0.0

    def _weighted_op(self, op: Op) -> None:
        source = 2 if op.name == "TRANSPOSE_CONV" else 0
        inputs = list(op.inputs)
        x = inputs[source] = self._integer(inputs[source])
        weights = inputs[1].data
        bias = inputs[-1] if len(inputs) > max(source, 1) + 1 else None
        axis = 3 if op.name == "DEPTHWISE_CONV_2D" else 0
        others = tuple(each for each in range(weights.ndim) if each != axis)
        scales = np.abs(weights).max(others).astype("float64") / 127
        # A channel of zeros still needs a positive scale, and the bias must fit in 32 bits.
        scales = np.maximum(scales, max(scales.max(), 1e-6) * 1e-4)
        if bias is not None:
            scales = np.maximum(scales, np.abs(bias.data) / (_scale(x) * 2**30))
            integers = np.round(bias.data / (scales * _scale(x)))
            dtype = "int64" if self._integer_type.is_16_bit else "int32"
            inputs[-1] = constant(integers, dtype, QuantizationParams(scales * _scale(x)))
        integers = np.round(weights / np.expand_dims(scales, others))
        inputs[1] = constant(integers, "int8", QuantizationParams(scales, 0, axis))
        quantization = self._quantization(op.outputs[0], _scale(x) * scales.max() / 64)
        self._add(op.name, inputs, [self._new(op.outputs[0], quantization)], op.options)

    def _divide(self, op: Op) -> None:
        """Clips the operands first, since DIV fails on zero and wraps around on overflow."""
        top, bottom = (self._integer(each) for each in op.inputs)
        result = op.outputs[0]
        span = self._ranges[result]
        if op.inputs[0].data is not None:
            largest = float(np.abs(op.inputs[0].data).max())
            bottom = self._at_least(bottom, largest / max(span.size, 1e-30))
            span = span.times(1.01)
        else:
            bottom = self._at_least(bottom, 0)
            for name, end in (("MAXIMUM", min(span.low, 0)), ("MINIMUM", max(span.high, 0))):
                factor = self._integer_type.constant(
                    end, self._integer_type.quantization(Range(end, end))
                )
                bound = bottom.like(quantization=top.quantization)
                self._add("MUL", [bottom, factor], [bound], options("Mul"))
                self._add(name, [top, bound], [top := top.like(shape=result.shape)])
            # Rounding can double a bound that is only half a level, so leave twice the room.
            span = span.times(2.02)
        self._add(
            "DIV",
            [top, bottom],
            [self._new(result, self._integer_type.quantization(span))],
            op.options,
        )

    def _at_least(self, x: Value, least: float) -> Value:
        """Clips `x` from below, at `least` or at one level above zero, whichever is larger."""
        quantization: Any = x.quantization
        floor = self._integer_type.constant(
            max(1, math.ceil(least / quantization.scale)) * quantization.scale, quantization
        )
        self._add("MAXIMUM", [x, floor], [result := x.like()])
        return result

    def _compare(self, op: Op) -> None:
        computed = [
            self._integer(each) for each in op.inputs if each.is_float and each.data is None
        ]
        quantization: Any = max(computed, key=_scale).quantization
        inputs = []
        for each in op.inputs:
            if each.is_float and each.data is not None:
                integers = (
                    np.round(each.data.astype("float64") / quantization.scale)
                    + quantization.zero_point
                )
                inputs.append(constant(integers.clip(-(2**30), 2**30), "int32"))
            else:
                inputs.append(
                    self._as_int32(self._integer(each, quantization)) if each.is_float else each
                )
        self._ops.append(Op(op.name, inputs, op.outputs, op.options, op.version))

    def _look_up(self, op: Op) -> None:
        (x,), (result,) = op.inputs, op.outputs
        reach = _TABLE_REACH if self._integer_type.is_16_bit else 128
        quantization: Any = self._integer(x).quantization
        quantization = QuantizationParams(
            quantization.scale * (self._integer_type.largest + 1) / reach, quantization.zero_point
        )
        integers = self._as_int32(self._integer(x, quantization))
        places = integers.like()
        self._ops.append(Op("ADD", [integers, constant(reach, "int32")], [places], options("Add")))
        points = (np.arange(-reach, reach + 1) - quantization.zero_point) * quantization.scale
        values = kernels.LOOKUP_FUNCTIONS[op.name](points)
        table = self._integer_type.constant(
            values, self._integer_type.quantization(Range.of(values))
        )
        self._add(
            "GATHER", [table, places], [self._new(result, table.quantization)], options("Gather")
        )

    def _as_int32(self, x: Value) -> Value:
        result = x.like(dtype="int32", quantization=None)
        self._ops.append(Op("CAST", [x], [result], None, 3))
        return result

    def _integer(self, value: Any, quantization: QuantizationParams | None = None) -> Any:
        """Returns a float tensor's integer version, requantized to `quantization` if given."""
        if value is None or not value.is_float:
            return value
        if value.data is not None:
            return self._integer_type.constant(
                value.data, quantization or self._quantization(value)
            )
        if value not in self._integers:
            self._ops.append(Op("QUANTIZE", [value], [self._new(value)], None, 2))
        found = self._integers[value]
        own: Any = found.quantization
        if quantization is None or (quantization.scale, quantization.zero_point) == (
            own.scale,
            own.zero_point,
        ):
            return found
        key = (value, quantization.scale, quantization.zero_point)
        if key not in self._rescaled:
            self._rescaled[key] = found.like(quantization=quantization)
            self._ops.append(Op("QUANTIZE", [found], [self._rescaled[key]], None, 2))
        return self._rescaled[key]

    def _new(self, value: Value, quantization: QuantizationParams | None = None) -> Value:
        if not value.is_float:
            return value
        self._integers[value] = value.like(
            dtype=self._integer_type.dtype, quantization=quantization or self._quantization(value)
        )
        return self._integers[value]

    def _quantization(self, value: Value, min_scale: float = 0.0) -> QuantizationParams:
        if not self._ranges[value].size < _INFINITY:
            raise ExportError(
                f"The tensor '{value.name}' holds infinity, which no integer can stand for. Use "
                f"a finite number there, or export with {spelled('quantization', 'dynamic_range')}."
            )
        return self._integer_type.quantization(self._ranges[value], min_scale)

    def _add(
        self, name: str, inputs: list[Any], outputs: list[Value], settings: Any = None
    ) -> None:
        if hasattr(settings, "potScaleInt16"):
            # With this flag on, a 16-bit ADD or SUB assumes that all scales are powers of two.
            settings = copy.copy(settings)
            settings.potScaleInt16 = False
        self._ops.append(Op(name, inputs, outputs, settings, self._version(name) or 1))

    def _version(self, name: str) -> int | None:
        return _VERSIONS.get(name, (None, None))[self._integer_type.is_16_bit]


def _scale(value: Any) -> float:
    return float(value.quantization.scale)
