"""Ranges of real numbers, and the scales and zero points that map them to integers."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from keras_capsules._common.types import Array
from keras_capsules.export._tflite.graph import QuantizationParams, Value, constant

# With a smaller scale SOFTMAX aborts, and the upper limit of RELU6 overflows.
_MIN_SCALE = 2.0**-25


class Range(NamedTuple):
    low: float
    high: float

    @classmethod
    def of(cls, values: Any) -> "Range":
        return cls(float(np.min(values, initial=np.inf)), float(np.max(values, initial=-np.inf)))

    @property
    def size(self) -> float:
        return max(abs(self.low), abs(self.high))

    def times(self, factor: float) -> "Range":
        return Range(*sorted((self.low * factor, self.high * factor)))

    def joined(self, other: "Range") -> "Range":
        return Range(min(self.low, other.low), max(self.high, other.high))

    def within(self, limits: "Range") -> "Range":
        return Range(*(min(max(end, limits.low), limits.high) for end in self))


@dataclass(frozen=True)
class IntegerType:
    """The integer type of a file's activations."""

    dtype: str

    @property
    def is_16_bit(self) -> bool:
        return self.dtype == "int16"

    @property
    def largest(self) -> int:
        return int(np.iinfo(self.dtype).max)

    @property
    def headroom(self) -> float:
        """How far ranges are widened beyond the calibration data. Int8 has no bits to spare."""
        return 1.5 if self.is_16_bit else 1.0

    def quantization(self, span: Range, min_scale: float = 0.0) -> QuantizationParams:
        """Represents zero exactly. Int16 kernels need a zero point of 0."""
        min_scale = max(min_scale, _MIN_SCALE)
        if self.is_16_bit or span.low == -span.high:
            return QuantizationParams(_float32(max(span.size / self.largest, min_scale)))
        low, high = span.joined(Range(0, 0))
        scale = _float32(max((high - low) / 255, min_scale))
        return QuantizationParams(scale, int(np.clip(round(-128 - low / scale), -128, 127)))

    def span(self, value: Value) -> Range:
        """Returns the real numbers at the ends of a quantized tensor's type."""
        ends = Range(-self.largest - 1 - value.zero_point, self.largest - value.zero_point)
        return ends.times(value.scale)

    def rounded(self, values: Any, quantization: QuantizationParams) -> Array:
        integers = (
            np.round(np.asarray(values, "float64") / quantization.scale) + quantization.zero_point
        )
        return np.asarray(integers.clip(-self.largest - 1, self.largest), self.dtype)

    def constant(self, values: Any, quantization: Any) -> Value:
        return constant(self.rounded(values, quantization), self.dtype, quantization)


def _float32(value: float) -> float:
    return float(np.float32(value))
