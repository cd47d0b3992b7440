"""Runs the files that `tests.export.runtimes` wrote, in another release of the runtime.

    python tests/export/old_runtime.py FOLDER MODULE VERSION

VERSION is the release of TensorFlow Lite that the runtime has the ops of. It needs NumPy alone.
"""

import importlib
import json
import sys
from pathlib import Path

import numpy as np


def numbers(version):
    return [int(each) for each in version.split(".")[:2]]


def errors(new_interpreter, path):
    """Returns the mean errors against Keras of this runtime and of the exporter's."""
    interpreter = new_interpreter(str(path))
    interpreter.allocate_tensors()
    (first,), (last,) = interpreter.get_input_details(), interpreter.get_output_details()
    stored, found = np.load(path.with_suffix(".npz")), []
    for batch in stored["inputs"]:
        interpreter.set_tensor(first["index"], batch)
        interpreter.invoke()
        found.append(interpreter.get_tensor(last["index"]))
    expected = stored["in_keras"]
    return [
        np.abs(each - expected).mean() / np.ptp(expected) for each in (found, stored["outputs"])
    ]


def main(folder, module, version):
    runtime = importlib.import_module(module)
    new_interpreter = getattr(runtime, "lite", runtime).Interpreter
    failures = []
    for name, oldest in json.loads(Path(folder, "versions.json").read_text()).items():
        if numbers(oldest) > numbers(version):
            print(f"{name}: needs {oldest}")
            failures += [name] * ("int16" not in name)
            continue
        here, usual = errors(new_interpreter, Path(folder, f"{name}.tflite"))
        print(f"{name}: off by {here:.2%} of its range, against {usual:.2%} in the exporter's")
        # Runtimes round differently, so each has errors of its own, but of about the same size.
        failures += [name] * (not here < 1.6 * usual + (1e-4 if "float" in name else 0.005))
    sys.exit(f"Failed: {failures}" if failures else 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
