"""Compiles a file for an Arm Ethos-U NPU with Vela, Arm's own compiler."""

import csv
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from keras_capsules._common.arguments import spelled
from keras_capsules.export._report import CpuOp, TargetReport
from keras_capsules.export._targets.micro_ops import obstacles
from keras_capsules.export._targets.products import with_kernels_first, with_split_kernels
from keras_capsules.export._targets.target import Target
from keras_capsules.export._tflite.flatbuffer import File, read, write
from keras_capsules.export._tflite.graph import ETHOS_U_OP, Op

# Arm's reference systems, from the `Arm/vela.ini` that comes with Vela.
_SYSTEMS = {
    "u55": "Ethos_U55_High_End_Embedded",
    "u65": "Ethos_U65_High_End",
    "u85": "Ethos_U85_SYS_DRAM_Mid",
}
_KERNEL_PIECES = (1, 4, 16)


def compile_for_npu(target: Target, file: File, path: Path) -> tuple[TargetReport, bytes]:
    """Returns the report, and the compiled file to write to `path`.

    Which form of a matrix product is best depends on the NPU and the sizes. So Vela compiles each
    form, and the fastest that fits in memory is kept.
    """
    results, tried = [], set()
    for pieces in _KERNEL_PIECES:
        split = with_split_kernels(file.graph, pieces)
        for graph in (split, with_kernels_first(split)):
            if (content := write(replace(file, graph=graph))) not in tried:
                tried.add(content)
                results.append(_compile(target, content, graph.ops, path))
        if fitting := [each for each in results if target.fits(each[0].memory_bytes)]:
            return min(fitting, key=lambda each: (len(each[0].cpu_ops), each[0].cycles))
    raise target.memory_refusal(min(each[0].memory_bytes for each in results), file.graph)


def _compile(
    target: Target, content: bytes, ops: list[Op], path: Path
) -> tuple[TargetReport, bytes]:
    log, summary, compiled = _run_vela(target, content)
    layers = {each.name: op.layer for op in ops for each in op.outputs}
    all_ops = read(compiled).ops
    left = [
        replace(op, layer=layers.get(op.outputs[0].name) if op.outputs else None)
        for op in all_ops
        if op.name != ETHOS_U_OP
    ]
    reasons = dict(re.findall(r"ofm: '(.*)'\nReason: (.*)", log))
    cpu_ops = tuple(
        CpuOp(op.name, op.layer, reasons.get(op.outputs[0].name, "Vela gives no reason").strip())
        for op in left
    )
    if lacking := obstacles(left):
        is_16_bit = any(each.dtype == "int16" for op in left for each in op.tensors)
        fix = f"Use {spelled('quantization', 'int8')}" if is_16_bit else "Replace what uses it"
        raise target.refusal(f"Neither the NPU nor TFLite Micro can run {lacking}. {fix}.")
    if left and len(left) == len(all_ops):
        first = cpu_ops[0]
        raise target.refusal(
            f"The NPU takes none of its ops, starting with {first.name} in the layer "
            f"'{first.layer}': {first.reason}."
        )
    report = TargetReport(
        name=str(target.npu),
        tool=target.tool,
        path=path,
        size_bytes=len(compiled),
        memory_bytes=round(1024 * float(summary["sram_memory_used"])),
        cycles=round(float(summary["cycles_total"])),
        cpu_ops=cpu_ops,
    )
    return report, compiled


def _run_vela(target: Target, content: bytes) -> tuple[str, dict[str, str], bytes]:
    """Returns what it printed, its estimates and the compiled file."""
    flags = {
        "--accelerator-config": str(target.npu),
        "--config": "Arm/vela.ini",
        "--system-config": _SYSTEMS[target.name.split("-")[1]],
        "--memory-mode": "Shared_Sram",
        "--output-dir": ".",
    }
    if target.max_memory:
        flags["--arena-cache-size"] = str(target.max_memory)
    command = [sys.executable, "-m", "ethosu.vela", "model.tflite"]
    command += [word for pair in flags.items() for word in pair]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "model.tflite").write_bytes(content)
        run = subprocess.run(
            command,
            cwd=folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        if run.returncode:
            # Its message names a tensor if it can, and a tensor's name starts with its layer's.
            raise target.refusal(f"Vela failed: {run.stdout.strip()[-1000:] or 'It crashed.'}")
        (summary,) = csv.DictReader(next(folder.glob("*summary*.csv")).read_text().splitlines())
        return run.stdout, summary, (folder / "model_vela.tflite").read_bytes()
