"""Exports a model of every family in every mode, and prints size, agreement and latency.

    python -m benchmarks.export_modes --peer PATH/TO/capsulelayers.py

Prints a Markdown table. Leave the machine idle for the last minute, when it times the files.
"""

import argparse
import contextlib
import io
import sys
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np

import keras_capsules as kc
from benchmarks.dense_routing import peer_file
from benchmarks.export_models import Family, add_model_arguments, families, first, trained
from benchmarks.measure import Job, new_layer
from keras_capsules.export._inputs import ModelInputs

MODES: dict[str, dict[str, Any]] = {
    "float32": {},
    "float16": {"quantization": "float16"},
    "Dynamic range": {"quantization": "dynamic_range"},
    "int8": {"quantization": "int8"},
    "int16x8": {"quantization": "int16x8"},
    "int8, float routing": {"quantization": "int8", "float_routing": True},
}


@dataclass(frozen=True)
class Cell:
    """A file, its agreement with Keras, and a sample to time it on."""

    path: Path
    agreement: float
    sample: Any

    def timed(self) -> str:
        milliseconds = 1000 * kc.export.TFLiteModel(self.path).latency(self.sample, seconds=0.4)
        return f"{self.path.stat().st_size / 1000:,.0f} · {self.agreement:.1%} · {milliseconds:.3g}"


def cells(model: keras.Model, family: Family, count: int, folder: Path) -> dict[str, Cell]:
    x = first(family.x_test, count)
    expected, found = model.predict(x, verbose=0), {}
    # A file takes several inputs by name, and never as a list.
    x = ModelInputs(model).samples("x", x)
    for mode, options in MODES.items():
        path = kc.export.to_tflite(
            model,
            folder / f"{mode}.tflite",
            calibration_data=family.calibration_data,
            verification_data=first(family.calibration_data, 8),
            min_agreement=0,
            **options,
        ).path
        agreement = family.agreement(kc.export.TFLiteModel(path).predict(x), expected)
        found[mode] = Cell(path, agreement, first(x, 1))
        print(f"{folder.name}, {mode}: {agreement:.2%}", file=sys.stderr, flush=True)
    return found


def ops_outside_xnnpack(path: Path) -> list[str]:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(path))
    interpreter.allocate_tensors()
    # The delegate's nodes come last, and so replace the ops whose outputs they give.
    producers = {each: op for op in interpreter._get_ops_details() for each in op["outputs"]}
    pending, reached = [each["index"] for each in interpreter.get_output_details()], {}
    while pending:
        if (op := producers.get(pending.pop())) and op["index"] not in reached:
            reached[op["index"]] = op["op_name"]
            pending.extend(op["inputs"])
    return [name for name in reached.values() if name != "DELEGATE"]


def print_ops_outside_xnnpack(compact: dict[str, Cell]) -> None:
    for mode in ("float32", "int8"):
        outside = ops_outside_xnnpack(compact[mode].path)
        print(f"compact, {mode}: {len(outside)} ops outside XNNPACK {sorted(set(outside))}")


def print_layer_latency(peer: Path | None, path: Path) -> None:
    import tensorflow as tf

    x = np.random.default_rng(0).normal(0, 0.1, (1, 1152, 8))
    for name, layer in {"CapsuleLayer": "ours", **({"Peer": str(peer)} if peer else {})}.items():
        model = keras.Sequential([keras.Input(x.shape[1:], 1), new_layer(Job(layer))])
        if layer == "ours":
            kc.export.to_tflite(model, path)
        else:
            with contextlib.redirect_stdout(io.StringIO()):
                path.write_bytes(tf.lite.TFLiteConverter.from_keras_model(model).convert())
        seconds = kc.export.TFLiteModel(path).latency(x)
        print(f"{name}, 1152x8 to 10x16, float32: {1000 * seconds:.3g} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_model_arguments(parser)
    parser.add_argument("--only", nargs="+", choices=list(families("", "")), metavar="MODEL")
    parser.add_argument("--samples", type=int, default=1000, help="test samples to compare on")
    parser.add_argument("--peer", type=peer_file, help="as for benchmarks.dense_routing")
    arguments = parser.parse_args()
    # The table shows the poor files for what they are.
    warnings.simplefilter("ignore", kc.export.ExportWarning)

    with tempfile.TemporaryDirectory() as folder:
        rows = {}
        for name, new_family in families(arguments.mnist, arguments.fashion).items():
            if name in (arguments.only or [name]):
                keras.utils.set_random_seed(0)
                family = new_family()
                model = trained(name, family, arguments.models, quick=arguments.quick)
                model = family.exported(model)
                rows[name] = cells(model, family, arguments.samples, Path(folder, name))

        print("Timing the files. Leave the machine idle from here.", file=sys.stderr, flush=True)
        print("Kilobytes · agreement with Keras · milliseconds at batch 1 on one thread\n")
        print(f"| Model | {' | '.join(MODES)} |\n|---|{'--:|' * len(MODES)}")
        for name, row in rows.items():
            print(f"| {name} | {' | '.join(cell.timed() for cell in row.values())} |")
        print()
        print_layer_latency(arguments.peer, Path(folder, "layer.tflite"))
        if "compact" in rows:
            print_ops_outside_xnnpack(rows["compact"])


if __name__ == "__main__":
    main()
