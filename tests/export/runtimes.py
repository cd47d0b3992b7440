"""Writes a file of every classifier, with its inputs and outputs, for `old_runtime.py`.

python -m tests.export.runtimes FOLDER
"""

import json
import sys
import warnings
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from PIL import Image

import keras_capsules as kc
from keras_capsules.export._runner import quantized_input
from tests.export.classifiers import BUILDERS, classifier


def write(path, model, x, **options):
    report = kc.export.to_tflite(model, path, calibration_data=x, min_agreement=0, **options)
    interpreter = Interpreter(str(path))
    interpreter.allocate_tensors()
    (first,), (last,) = interpreter.get_input_details(), interpreter.get_output_details()
    inputs = quantized_input(255 * x if "pixel_input" in options else x, first)[:, None]
    outputs = []
    for batch in inputs:
        interpreter.set_tensor(first["index"], batch)
        interpreter.invoke()
        outputs.append(interpreter.get_tensor(last["index"]))
    scale, zero_point = last["quantization"]
    in_keras = np.asarray(model(x))[:, None] / (scale or 1) + zero_point
    np.savez(path.with_suffix(".npz"), inputs=inputs, outputs=outputs, in_keras=in_keras)
    return report.min_runtime_version


def main(folder):
    warnings.simplefilter("ignore", kc.export.ExportWarning)
    cases = {name: (*classifier(name), {"quantization": "int8"}) for name in BUILDERS}
    cases["compact_int16"] = (*classifier("compact"), {"quantization": "int16x8"})
    x = np.random.default_rng(0).random((24, 8, 8, 3), "float32")
    # TensorFlow Lite 2.17 computes one product wrongly, which capsules of few components had.
    for dim in (2, 3, 4, 8):
        model = kc.models.compact_capsnet(x.shape[1:], 10, primary_capsules=2, capsule_dim=dim)
        cases[f"float_dim_{dim}"] = (model, 30 * x, {})
    described = {"class_names": list("abcdefghié"), "input_scale": 1 / 255}
    cases["labelled_float"] = (model, x, described)
    cases["labelled_pixels"] = (
        model,
        x,
        {**described, "quantization": "int8", "pixel_input": True},
    )
    versions = {
        name: write(Path(folder, f"{name}.tflite"), model, samples, **options)
        for name, (model, samples, options) in cases.items()
    }
    Path(folder, "versions.json").write_text(json.dumps(versions))
    Image.fromarray(np.round(255 * x[0]).astype("uint8")).save(Path(folder, "first.png"))


if __name__ == "__main__":
    main(sys.argv[1])
