"""Conversion to TFLite, and a runner for the result."""

from keras_capsules.export._errors import ExportError, ExportWarning
from keras_capsules.export._export import to_tflite
from keras_capsules.export._report import ExportReport
from keras_capsules.export._runner import TFLiteModel

__all__ = ["ExportError", "ExportReport", "ExportWarning", "TFLiteModel", "to_tflite"]
