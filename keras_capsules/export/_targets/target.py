"""The hardware that a file is meant for."""

import importlib.metadata
import itertools
import math
import warnings
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from keras_capsules._common.arguments import invalid, positive_int, spelled
from keras_capsules.export._report import ExportError, ExportReport, ExportWarning
from keras_capsules.export._tflite.graph import Graph, Value

# How many multipliers each NPU is built with. The first is assumed if the target names none.
_MULTIPLIERS = {
    "ethos-u55": (128, 32, 64, 256),
    "ethos-u65": (256, 512),
    "ethos-u85": (256, 128, 512, 1024, 2048),
}
_NPUS = {name: f"{name}-{counts[0]}" for name, counts in _MULTIPLIERS.items()}
_NPUS |= {f"{name}-{n}": f"{name}-{n}" for name, counts in _MULTIPLIERS.items() for n in counts}


@dataclass(frozen=True)
class Target:
    """A checked `target` and `max_memory`.

    Attributes:
        name: As the user gave it.
        tool: The name and version of the package that checks the file.
    """

    name: str
    tool: str
    max_memory: int | None

    @property
    def npu(self) -> str | None:
        """Vela's name for the NPU, or None for a microcontroller without one."""
        return _NPUS.get(self.name)

    def fits(self, memory: int) -> bool:
        return memory <= (self.max_memory or memory)

    def refusal(self, reason: str) -> ExportError:
        return ExportError(
            f"The model does not suit {spelled('target', self.name)}, so no file was written. "
            f"{reason}"
        )

    def memory_refusal(self, memory: int, graph: Graph) -> ExportError:
        return self.refusal(
            f"It needs {memory:,} bytes of memory, and {spelled('max_memory')} allows "
            f"{self.max_memory:,}. Its tensors take the most room in the layer "
            f"'{_fullest_layer(graph)}'. Give that layer fewer capsules, filters or positions."
        )


def checked_target(
    name: Any, max_memory: Any, quantization: str | None, batch_size: int | None
) -> Target:
    if not isinstance(name, str) or (name := name.lower()) not in ("micro", *_NPUS):
        sizes = "; ".join(f"{npu}: {sorted(counts)}" for npu, counts in _MULTIPLIERS.items())
        fix = (
            f"An NPU's name may end in its number of multipliers, as ethos-u55-256 does ({sizes})."
        )
        raise invalid("target", f"one of {[*_MULTIPLIERS, 'micro']}", name, fix)
    if quantization not in (("int8", None) if name == "micro" else ("int8", "int16x8")):
        other = "also takes float32" if name == "micro" else "computes only in integers"
        raise ValueError(
            f"{spelled('target', name)} must come with {spelled('quantization', 'int8')}. It "
            f"{other}. Received: {quantization or 'float32'}."
        )
    if batch_size is None:
        raise ValueError(
            f"{spelled('target', name)} must come with a fixed {spelled('batch_size')}, since a "
            "microcontroller plans its memory in advance. Received: a dynamic one. Use 1."
        )
    package, extra = ("tflite-micro", "micro") if name == "micro" else ("ethos-u-vela", "ethos-u")
    try:
        tool = f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:
        platforms = " It has wheels for x86-64 Linux only." if name == "micro" else ""
        raise ExportError(
            f"{spelled('target', name)} needs {package}, which is not installed. Run `pip install "
            f'"keras-capsules[{extra}]"`.{platforms}'
        ) from None
    return Target(
        name, tool, None if max_memory is None else positive_int("max_memory", max_memory)
    )


def compiled_path(path: Path, target: str) -> Path:
    """Returns `model.ethos-u55.tflite` or `model.micro.h`, for `model.tflite`."""
    return path.with_name(
        f"{path.stem}.{target.lower()}.{'h' if target.lower() == 'micro' else 'tflite'}"
    )


def warn_of_outdated_files(report: ExportReport, content: bytes) -> None:
    """Names what was compiled from the file that `content` is about to replace."""
    others = [compiled_path(report.path, each) for each in ("micro", *_NPUS)]
    rewritten = report.target and report.target.path
    outdated = [f"'{each}'" for each in others if each != rewritten and each.exists()]
    if outdated and report.path.exists() and report.path.read_bytes() != content:
        warnings.warn(
            f"'{report.path}' has changed, but not what was compiled from it: "
            f"{', '.join(outdated)}. Export again for each {spelled('target')}, or delete those.",
            ExportWarning,
            stacklevel=3,
        )


def _fullest_layer(graph: Graph) -> str | None:
    """Finds the op during which the most bytes of computed tensors are alive."""
    last_reads = {each: place for place, op in enumerate(graph.ops) for each in op.tensors}
    changes: dict[int, int] = defaultdict(int)
    for place, op in enumerate(graph.ops):
        for each in op.outputs:
            changes[place] += _size(each)
            changes[last_reads[each] + 1] -= _size(each)
    alive = list(itertools.accumulate(changes[place] for place in range(len(graph.ops))))
    return graph.ops[int(np.argmax(alive))].layer if alive else None


def _size(value: Value) -> int:
    return math.prod(value.shape) * np.dtype(value.dtype).itemsize
