"""Conversion to TFLite, a runner for the result, and training for smaller files."""

from keras_capsules.export._c_source import to_c_header
from keras_capsules.export._export import to_tflite
from keras_capsules.export._pruning import Pruning
from keras_capsules.export._quantization_aware import quantization_aware
from keras_capsules.export._report import ExportError, ExportReport, ExportWarning, TargetReport
from keras_capsules.export._runner import TFLiteModel

__all__ = [
    "ExportError",
    "ExportReport",
    "ExportWarning",
    "Pruning",
    "TFLiteModel",
    "TargetReport",
    "quantization_aware",
    "to_c_header",
    "to_tflite",
]
