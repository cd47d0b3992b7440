"""Runs a file in TFLite Micro, and measures its arena."""

import math
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from keras_capsules.export._c_source import c_header
from keras_capsules.export._inputs import Samples, count_samples
from keras_capsules.export._report import TargetReport
from keras_capsules.export._runner import quantized_input
from keras_capsules.export._targets import micro_process
from keras_capsules.export._targets.micro_ops import obstacles
from keras_capsules.export._targets.target import Target
from keras_capsules.export._tflite.flatbuffer import File, numbered
from keras_capsules.export._tflite.graph import Graph
from keras_capsules.export._tflite.tensor_values import real_values

# Micro's plain C++ kernels are a hundred times slower than LiteRT's.
_MAX_SAMPLES = 32


def check_in_micro(
    target: Target, file: File, content: bytes, path: Path, samples: Samples, in_litert: Samples
) -> tuple[TargetReport, bytes]:
    """Returns the report, and a C header to write to `path`."""
    if lacking := obstacles(file.ops):
        raise target.refusal(f"TFLite Micro cannot run {lacking}. Replace what uses it.")
    count = min(count_samples(samples), _MAX_SAMPLES)
    outputs, arena = run_in_micro(target, file.graph, content, samples, count)
    if not target.fits(arena):
        raise target.memory_refusal(arena, file.graph)
    differences = [np.abs(outputs[name] - in_litert[name][:count]).max() for name in outputs]
    report = TargetReport(
        name=target.name,
        tool=target.tool,
        path=path,
        size_bytes=len(content),
        memory_bytes=arena,
        max_difference=float(max(differences)),
    )
    return report, c_header(content, file.ops)


def run_in_micro(
    target: Target, graph: Graph, content: bytes, samples: Samples, count: int
) -> tuple[Samples, int]:
    """Returns the outputs for the first `count` samples, and the bytes of the smallest arena."""
    batch_size = next(iter(graph.inputs.values())).shape[0]
    rows = np.arange(math.ceil(count / batch_size) * batch_size).clip(max=count - 1)
    inputs = []
    for name, value in graph.inputs.items():
        quantization = (value.scale, value.zero_point) if value.quantization else (0, 0)
        stored = quantized_input(
            samples[name][rows], {"quantization": quantization, "dtype": value.dtype}
        )
        inputs.append(stored.reshape(-1, *value.shape))
    # There is room for every tensor at once, in 32 bits.
    ample = 2**20 + 4 * sum(math.prod(each.shape) + 64 for each in numbered(graph))

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.tflite").write_bytes(content)
        np.savez(Path(folder, "inputs.npz"), *inputs)
        # With -P, the script's own folder stays off the path, where it could hide a module.
        command = [sys.executable, "-P", micro_process.__file__, folder, str(ample)]
        run = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if run.returncode:
            raise target.refusal(_explain(run.stderr, graph))
        with np.load(Path(folder, "outputs.npz")) as stored:
            pairs = zip(graph.outputs.items(), stored.values(), strict=True)
            outputs = {name: real_values(x[:count], value) for (name, value), x in pairs}
    return outputs, int(run.stdout)


def _explain(log: str, graph: Graph) -> str:
    details = log.partition("Traceback")[0].strip() or log.strip() or "It crashed."
    if node := re.search(r"Node \S+ \(number (\d+)", log):
        op = graph.ops[int(node[1])]
        return f"TFLite Micro fails on {op.name} in the layer '{op.layer}': {details[-500:]}"
    return f"TFLite Micro fails on it: {details[-500:]}"
