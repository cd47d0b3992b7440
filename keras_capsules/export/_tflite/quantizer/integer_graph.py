"""An integer graph while it is being written, and the tensor that stands for each float one."""

import copy
from collections.abc import Mapping
from typing import Any

from keras_capsules._common.arguments import spelled
from keras_capsules._common.types import Array
from keras_capsules.export._report import ExportError
from keras_capsules.export._tflite.graph import Op, QuantizationParams, Value, new_op, reshape
from keras_capsules.export._tflite.quantizer.integer_types import IntegerType, Range

# The converter writes an infinite constant as the largest float.
_INFINITY = 1e36


class IntegerGraph:
    """Takes the range of each tensor of the float graph, and the mean input of each convolution."""

    def __init__(
        self,
        ranges: Mapping[Value, Range],
        integer_type: IntegerType,
        means: Mapping[Value, Array] | None = None,
    ) -> None:
        self.ranges, self.type, self.means = ranges, integer_type, means or {}
        self.ops: list[Op] = []
        self._integers: dict[Value, Value] = {}
        self._floats: set[Value] = set()
        self._rescaled: dict[tuple[Value, float, int], Value] = {}

    @property
    def counterparts(self) -> dict[Value, Value]:
        """The tensor that stands for each float one. One that stays float stands for itself."""
        return {each: each for each in self._floats} | self._integers

    def add(self, name: str, inputs: list[Any], output: Value, settings: Any = None) -> Value:
        """Appends an op with one output, and returns that output."""
        op = new_op(name, inputs, output, settings)
        if hasattr(op.options, "potScaleInt16"):
            # With this flag on, a 16-bit ADD or SUB assumes that all scales are powers of two.
            op.options = copy.copy(op.options)
            op.options.potScaleInt16 = False
        self.ops.append(op)
        return output

    def reshape(self, x: Value, output: Value) -> Value:
        self.ops.append(reshape(x, output))
        return output

    def keep(self, op: Op) -> None:
        """Appends an op as it is, with any float inputs dequantized."""
        for value in op.inputs:
            if value in self._integers and value not in self._floats:
                self.add("DEQUANTIZE", [self._integers[value]], value)
                self._floats.add(value)
        self._floats.update(op.outputs)
        self.ops.append(op)

    def integer(self, value: Any, quantization: QuantizationParams | None = None) -> Any:
        """Returns a float tensor's integer version, requantized to `quantization` if given."""
        if value is None or not value.is_float:
            return value
        if value.data is not None:
            return self.type.constant(value.data, quantization or self.quantization(value))
        if value not in self._integers:
            self.add("QUANTIZE", [value], self.output_for(value))
        found = self._integers[value]
        if quantization is None or (quantization.scale, quantization.zero_point) == (
            found.scale,
            found.zero_point,
        ):
            return found
        key = (value, quantization.scale, quantization.zero_point)
        if key not in self._rescaled:
            self._rescaled[key] = self.add(
                "QUANTIZE", [found], found.like(quantization=quantization)
            )
        return self._rescaled[key]

    def output_for(self, value: Value, quantization: QuantizationParams | None = None) -> Value:
        """Returns a new tensor, which stands for the float one from here on."""
        if not value.is_float:
            return value
        self._integers[value] = value.like(
            dtype=self.type.dtype, quantization=quantization or self.quantization(value)
        )
        return self._integers[value]

    def quantization(self, value: Value, min_scale: float = 0.0) -> QuantizationParams:
        if not self.ranges[value].size < _INFINITY:
            raise ExportError(
                f"The tensor '{value.name}' holds infinity, which no integer can stand for. Use "
                f"a finite number there, or export with {spelled('quantization', 'dynamic_range')}."
            )
        return self.type.quantization(self.ranges[value], min_scale)

    def number(self, value: float) -> Value:
        """Returns a constant, with a scale that holds it exactly."""
        return self.type.constant(value, self.type.quantization(Range(value, value)))
