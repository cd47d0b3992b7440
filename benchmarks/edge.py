"""Exports a trained model of every family to int8, and prints what edge hardware makes of it.

    python -m benchmarks.edge --gtsrb PATH

Prints a Markdown table. It needs the extras `ethos-u` and `micro`. Cycles and SRAM are Vela's
estimates for an Ethos-U55 with 128 multipliers. Leave the machine idle while it times the files.
"""

import argparse
import sys
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np

import keras_capsules as kc
from benchmarks.export_models import Family, add_model_arguments, families, first, trained
from keras_capsules.export._inputs import ModelInputs
from keras_capsules.export._targets.ethos_u import compile_for_npu
from keras_capsules.export._targets.micro import run_in_micro
from keras_capsules.export._targets.target import checked_target
from keras_capsules.export._tflite.flatbuffer import read

COLUMNS = [
    "Agreement",
    "Accuracy: Keras · int8",
    "KB: plain · U55",
    "Ops on the CPU: U55 · U85",
    "Million cycles",
    "SRAM, KiB",
    "Arena, KiB",
    "Latency, ms",
    "÷ float",
]
# The SRAM of a small microcontroller, which the small traffic-sign model has to fit.
MEMORY_LIMITS = {"signs_small": 256 * 1024}
ROUNDS = 5


@dataclass(frozen=True)
class Row:
    """The cells that need no idle machine, and what the others need."""

    cells: list[str]
    float_file: Path
    int8_file: Path
    sample: Any

    def timed(self) -> list[str]:
        runners = [kc.export.TFLiteModel(each) for each in (self.float_file, self.int8_file)]
        rounds = [[x.latency(self.sample, seconds=0.15) for x in runners] for _ in range(ROUNDS)]
        in_float, in_int8 = np.median(rounds, 0)
        return [*self.cells, f"{1000 * in_int8:.3g}", f"{in_int8 / in_float:.2f}"]


def measured(name: str, model: keras.Model, family: Family, count: int, folder: Path) -> Row:
    x = first(family.x_test, count)
    expected = model.predict(x, batch_size=100, verbose=0)
    x = ModelInputs(model).samples("x", x)
    options = {"calibration_data": family.calibration_data, "verification_data": first(x, 8)}
    float_file, int8_file = (
        kc.export.to_tflite(
            model, folder / f"{name}_{mode}.tflite", quantization=mode, min_agreement=0, **options
        ).path
        for mode in ("float32", "int8")
    )
    found = kc.export.TFLiteModel(int8_file).predict(x)
    accuracy = ""
    if family.y_test is not None:
        labels = family.y_test[:count]
        accuracy = " · ".join(f"{np.mean(y.argmax(-1) == labels):.2%}" for y in (expected, found))
    cells = [f"{family.agreement(found, expected):.2%}", accuracy]
    cells += on_hardware(int8_file, x, MEMORY_LIMITS.get(name))
    print(name, *cells, sep=" | ", file=sys.stderr, flush=True)
    return Row(cells, float_file, int8_file, first(x, 1))


def on_hardware(path: Path, x: Any, max_memory: int | None) -> list[str]:
    """Runs each target's tool on one file. `to_tflite` would convert the model anew for each."""
    file = read(content := path.read_bytes())
    u55, u85, micro = (
        checked_target(name, max_memory, "int8", 1) for name in ("ethos-u55", "ethos-u85", "micro")
    )
    size = f"{len(content) / 1000:,.0f}"
    try:
        small, large = (compile_for_npu(each, file, path)[0] for each in (u55, u85))
        _, arena = run_in_micro(micro, file.graph, content, x, 1)
    except kc.export.ExportError as error:
        print(error, file=sys.stderr)
        return [size, "refused", "", "", ""]
    return [
        f"{size} · {small.size_bytes / 1000:,.0f}",
        f"{len(small.cpu_ops)} · {len(large.cpu_ops)}",
        f"{(small.cycles or 0) / 1e6:.3g}",
        *(f"{each / 1024:,.0f}" for each in (small.memory_bytes, arena)),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_model_arguments(parser)
    parser.add_argument("--gtsrb", metavar="PATH", help="signs in train and test class folders")
    parser.add_argument("--only", nargs="+", choices=list(families("", "", "")), metavar="MODEL")
    parser.add_argument("--samples", type=int, default=20_000, help="the most test samples to use")
    arguments = parser.parse_args()
    # The table shows the poor files for what they are.
    warnings.simplefilter("ignore", kc.export.ExportWarning)

    with tempfile.TemporaryDirectory() as folder:
        rows = {}
        for name, new in families(arguments.mnist, arguments.fashion, arguments.gtsrb).items():
            if name in (arguments.only or [name]):
                keras.utils.set_random_seed(0)
                family = new()
                model = trained(name, family, arguments.models, quick=arguments.quick)
                model = family.exported(model)
                rows[name] = measured(name, model, family, arguments.samples, Path(folder))

        print("Timing the files. Leave the machine idle from here.", file=sys.stderr, flush=True)
        print(f"| Model | {' | '.join(COLUMNS)} |\n|---|{'--:|' * len(COLUMNS)}")
        for name, row in rows.items():
            print(f"| {name} | {' | '.join(row.timed())} |")


if __name__ == "__main__":
    main()
