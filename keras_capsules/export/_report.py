"""What export tells its caller: a report, a warning or an error."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from keras_capsules.export._tflite.versions import runtime_name


class CpuOp(NamedTuple):
    """An op that an NPU leaves to the CPU, with its Keras layer and the compiler's reason."""

    name: str
    layer: str | None
    reason: str


@dataclass(frozen=True)
class TargetReport:
    """What the hardware's own tool says about a file. Nothing here was measured on a device.

    Attributes:
        name: `"micro"`, or the NPU with its number of multipliers, such as `"ethos-u55-128"`.
        tool: The package and version that checked the file.
        path: The file that Vela compiled, or a C header for TFLite Micro.
        size_bytes: The flash that the model takes.
        memory_bytes: Vela's estimate of the SRAM for tensors, or the smallest arena that TFLite
            Micro accepts on this computer. A 32-bit device needs somewhat less than that arena.
        cycles: Vela's estimate for one run on the NPU, without the ops on the CPU.
        cpu_ops: The ops that the NPU leaves to the CPU, each with a `name`, `layer` and `reason`.
        max_difference: The largest between TFLite Micro's outputs and LiteRT's, on 32 samples.
    """

    name: str
    tool: str
    path: Path
    size_bytes: int
    memory_bytes: int
    cycles: int | None = None
    cpu_ops: tuple[CpuOp, ...] = ()
    max_difference: float | None = None

    def __str__(self) -> str:
        title = f"{self.path}: for {self.name}, by {self.tool}, {self.size_bytes:,} bytes of model"
        memory = f"{self.memory_bytes / 1024:,.0f} KiB"
        if self.cycles is None:
            return f"{title}\n  an arena of {memory}; within {self.max_difference:.2g} of LiteRT"
        lines = [
            title,
            f"  estimated: {self.cycles:,} NPU cycles, {memory} of SRAM",
            f"  ops on the CPU: {len(self.cpu_ops)}",
            *(
                f"    {count} {op.name} in '{op.layer}': {op.reason}"
                for op, count in Counter(self.cpu_ops).items()
            ),
        ]
        return "\n".join(lines)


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
        min_runtime_version: The oldest release of TensorFlow Lite that has all the file's ops.
            LiteRT continues its numbers: 1.0 is 2.17, and 2.1 is 2.21.
        target: What the tool of the `target` found, or None without one.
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
    min_runtime_version: str | None = None
    target: TargetReport | None = None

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
        runtime = ""
        if self.min_runtime_version:
            runtime = f", for {runtime_name(self.min_runtime_version)} or later"
        target = f"\n{self.target}" if self.target else ""
        return (
            f"{self.path}: {self.quantization or 'float32'}, {self.size_bytes:,} bytes{runtime}\n"
            f"  ops, on tensors of rank {self.highest_rank} at most: {', '.join(self.ops)}\n"
            f"{floats if self.float_layers else ''}"
            f"  against Keras on {self.num_samples:,} samples: {agreement}"
            f"mean error {self.mean_error:.2g}, max error {self.max_error:.2g}{spread}"
            f"{accuracy}{target}"
        )


class ExportError(ValueError):
    """The model cannot become a sound file in the mode that was asked for."""


class ExportWarning(UserWarning):
    """The file may not follow the Keras model closely."""
