"""Runs a TFLite file in LiteRT."""

import os
import struct
import time
import warnings
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from keras_capsules._common.arguments import positive_int, positive_number
from keras_capsules._common.types import Array
from keras_capsules.export._array_checks import check_equal_counts, checked_samples
from keras_capsules.export._description import Description
from keras_capsules.export._tflite.flatbuffer import is_compiled_for_npu, read_metadata

_DYNAMIC_BATCH = 32


class TFLiteModel:
    """A TFLite file that predicts like a Keras model.

    It quantizes inputs, dequantizes outputs and feeds the file's batch size, so
    it takes any number of float samples in any mode.

    Args:
        path: The file.
        num_threads: How many threads LiteRT may use.

    Attributes:
        class_names: As given to `to_tflite`, or None.
        input_scale: Likewise. `predict` does not apply it. It is 1 for a file of raw pixels.
        input_offset: Likewise.
        pixel_input: Whether the file takes raw pixels, and scales them itself.
        threshold: That of an `anomaly.Scorer` or of a classifier of several labels, or None.
        channel_names: Those of a `SignalClassifier`, or None.
        mask_zero: Whether such a model takes series that are padded with zeros.
        is_segmenter: Whether the file is of a `CapsuleSegmenter`.
        image_size: That of such a model, or None. `predict` does not apply it.
        mask_values: Likewise.
    """

    def __init__(self, path: str | os.PathLike[str], *, num_threads: int = 1) -> None:
        from ai_edge_litert.interpreter import Interpreter

        self.path = Path(path).expanduser()
        num_threads = positive_int("num_threads", num_threads)
        # LiteRT would map a path into memory, and crash if the file were replaced.
        content = self.path.read_bytes()
        if is_compiled_for_npu(content):
            raise ValueError(
                f"'{self.path}' is compiled for an Ethos-U, and runs only on that NPU. Open the "
                "plain file that was written beside it."
            )
        new_interpreter = partial(Interpreter, model_content=content, num_threads=num_threads)
        try:
            self._run = new_interpreter().get_signature_runner()
            description = Description.from_metadata(read_metadata(content))
        except (RuntimeError, ValueError, struct.error) as error:
            raise ValueError(
                f"'{self.path}' is not a complete TFLite file with one signature "
                f"({str(error).strip()}). Write it again with `kc.export.to_tflite`."
            ) from error
        self._new_interpreter = new_interpreter
        self.class_names, self.threshold = description.class_names, description.threshold
        self.input_scale, self.input_offset = description.input_scale, description.input_offset
        self.pixel_input = description.pixel_input
        self.channel_names, self.mask_zero = description.channel_names, description.mask_zero
        self.is_segmenter = description.is_segmenter
        self.image_size, self.mask_values = description.image_size, description.mask_values
        self._inputs = self._run.get_input_details()
        self._outputs = self._run.get_output_details()

    @property
    def input_shape(self) -> Any:
        """As in Keras: a tuple with None for the batch, or a dict of them for several inputs."""
        return _shapes(self._inputs)

    @property
    def output_shape(self) -> Any:
        return _shapes(self._outputs)

    def predict(self, x: Any) -> Any:
        """Runs the file.

        Args:
            x: An array of samples, on the scale that the Keras model takes, or raw pixels if
                the file was written with `pixel_input`. For several inputs, a dict of them by name.

        Returns:
            A float32 array, or a dict of them by name if there are several outputs.
        """
        inputs = self._checked_inputs(x)
        if self.pixel_input:
            self._warn_of_scaled_pixels(inputs)
        count = len(next(iter(inputs.values())))
        batch_size = int(next(iter(self._inputs.values()))["shape_signature"][0])
        if batch_size < 0:
            batch_size = max(1, min(count, _DYNAMIC_BATCH))
        batches = {
            name: [] if count else [np.empty((0, *details["shape"][1:]), "float32")]
            for name, details in self._outputs.items()
        }
        for start in range(0, count, batch_size):
            # A short last batch is filled with repeats of its last sample.
            rows = np.arange(start, start + batch_size).clip(max=count - 1)
            batch = self._run(
                **{name: quantized_input(inputs[name][rows], self._inputs[name]) for name in inputs}
            )
            for name, values in batch.items():
                batches[name].append(_dequantized(values, self._outputs[name])[: count - start])
        outputs = {name: np.concatenate(parts) for name, parts in batches.items()}
        return outputs if len(outputs) > 1 else next(iter(outputs.values()))

    def latency(self, x: Any, *, seconds: float = 1.0) -> float:
        """Returns the median seconds that LiteRT takes for one batch, without Python's share.

        Args:
            x: As in `predict`. The first sample fills the batch.
            seconds: How long to go on timing.
        """
        inputs = self._checked_inputs(x)
        if not len(next(iter(inputs.values()))):
            raise ValueError("`x` must hold at least one sample. Received: none.")
        interpreter = self._new_interpreter()
        interpreter.allocate_tensors()
        for name, details in self._inputs.items():
            batch = inputs[name][:1].repeat(details["shape"][0], 0)
            interpreter.set_tensor(details["index"], quantized_input(batch, details))
        interpreter.invoke()
        moments = [time.perf_counter()]
        end = moments[0] + positive_number("seconds", seconds)
        while moments[-1] < end:
            interpreter.invoke()
            moments.append(time.perf_counter())
        return float(np.median(np.diff(moments)))

    def _warn_of_scaled_pixels(self, inputs: Mapping[str, Array]) -> None:
        for name, values in inputs.items():
            is_scaled = values.size and (values.min() < 0 or values.max() < 1.5)
            if self._inputs[name]["dtype"] == np.uint8 and is_scaled and (values % 1).any():
                warnings.warn(
                    f"'{self.path}' takes raw pixels from 0 to 255, and scales them itself. "
                    f"Received: values from {values.min():.3g} to {values.max():.3g}.",
                    stacklevel=3,
                )

    def _checked_inputs(self, x: Any) -> dict[str, Array]:
        names = sorted(self._inputs)
        if not isinstance(x, Mapping) and len(names) == 1:
            x = {names[0]: x}
        if not isinstance(x, Mapping) or sorted(x) != names:
            received = f"keys {sorted(x)}" if isinstance(x, Mapping) else type(x).__name__
            raise ValueError(f"`x` must be a dict with the keys {names}. Received: {received}.")
        inputs = {
            name: checked_samples("x", x[name], self._inputs[name]["shape"][1:].tolist())
            for name in names
        }
        check_equal_counts("x", inputs)
        return inputs


def _shapes(tensors: Mapping[str, Any]) -> Any:
    shapes = {name: (None, *each["shape"][1:].tolist()) for name, each in tensors.items()}
    return shapes if len(shapes) > 1 else next(iter(shapes.values()))


def quantized_input(values: Array, details: Mapping[str, Any]) -> Array:
    scale, zero_point = details["quantization"]
    if scale:
        limits = np.iinfo(details["dtype"])
        steps = np.round(values.astype("float64") / scale) + zero_point
        values = steps.clip(limits.min, limits.max)
    return values.astype(details["dtype"])


def _dequantized(values: Array, details: Mapping[str, Any]) -> Array:
    scale, zero_point = details["quantization"]
    values = values.astype("float32")
    return (values - zero_point) * scale if scale else values
