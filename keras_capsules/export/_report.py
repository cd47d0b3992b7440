"""What export tells its caller: a report, a warning or an error."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class ExportReport:
    """A TFLite file, and how closely it follows the Keras model.

    Attributes:
        path: The file.
        quantization: The mode that it was written in.
        size_bytes: Its size.
        ops: How often each builtin op occurs in it.
        float_ops: The same for those that take or give floats. Empty in an integer-only file.
        float_layers: The names of the layers that `float_routing` kept in float.
        highest_rank: The most axes of any tensor. GPU and NPU delegates take four.
        num_samples: How many samples the comparison used.
        agreement: The fraction of answers that are the same in both: top classes, also of each
            token or pixel; sides of 0.5 for a single score or sigmoid scores; sides of an anomaly
            scorer's threshold; or the pixels that either marks, for a segmenter. The lowest of
            several outputs, and None if no output gives such answers.
        max_error: The largest absolute difference in any output value.
        mean_error: The mean absolute difference.
        relative_error: The root mean square of the difference, over the standard deviation of
            Keras's values. The worst of several outputs, or of a few separate quantities in one.
        keras_accuracy: On `verification_labels`, or None without them.
        file_accuracy: Likewise.
        imprecise_layer: For a poor file, the name of the first layer at which it leaves Keras.
    """

    path: Path
    quantization: str | None
    size_bytes: int
    ops: Mapping[str, int]
    float_ops: Mapping[str, int]
    float_layers: tuple[str, ...]
    highest_rank: int
    num_samples: int
    agreement: float | None
    max_error: float
    mean_error: float
    relative_error: float | None = None
    keras_accuracy: float | None = None
    file_accuracy: float | None = None
    imprecise_layer: str | None = None

    def __str__(self) -> str:
        agreement = "" if self.agreement is None else f"agreement {self.agreement:.2%}, "
        floats = f"  in float: {', '.join(self.float_layers)} ({', '.join(self.float_ops)})\n"
        spread = accuracy = ""
        if self.relative_error is not None:
            spread = f", {self.relative_error:.1%} of the spread"
        if self.keras_accuracy is not None:
            accuracy = (
                f"\n  accuracy: Keras {self.keras_accuracy:.2%}, file {self.file_accuracy:.2%}"
            )
        return (
            f"{self.path}: {self.quantization or 'float32'}, {self.size_bytes:,} bytes\n"
            f"  ops, on tensors of rank {self.highest_rank} at most: {', '.join(self.ops)}\n"
            f"{floats if self.float_layers else ''}"
            f"  against Keras on {self.num_samples:,} samples: {agreement}"
            f"mean error {self.mean_error:.2g}, max error {self.max_error:.2g}{spread}"
            f"{accuracy}"
        )


class ExportError(ValueError):
    """The model cannot become a sound file in the mode that was asked for."""


class ExportWarning(UserWarning):
    """The file may not follow the Keras model closely."""
