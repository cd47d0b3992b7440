"""The files that a finished run leaves."""

import json
import warnings
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_capsules import datasets, export
from keras_capsules._common.backend import NO_TENSORFLOW, has_tensorflow
from keras_capsules._common.files import replacing
from keras_capsules.cli._data import calibration_sample, verification_sample
from keras_capsules.cli._report import Run, write_report
from keras_capsules.cli._run_folder import KERAS_FILE, REPORT_FILE, RESULTS_FILE, TFLITE_FILE
from keras_capsules.cli._saved import PIXEL_SCALE, all_scores
from keras_capsules.export._verification.decisions import Decision
from keras_capsules.export._verification.labels import Labels

_RESULTS_FORMAT = 1
_POOR_AGREEMENT = 0.99


def write_results(
    model: keras.Model, data: datasets.Dataset, folder: Path, facts: dict[str, Any]
) -> None:
    _save(model, folder)
    scores = all_scores(model.predict_on_batch, data.x_test)
    by_keras = scores.argmax(-1)
    accuracy = float(np.mean(by_keras == data.y_test))
    if not has_tensorflow():
        raise export.ExportError(
            f"{NO_TENSORFLOW} The trained model is saved as '{folder / KERAS_FILE}', and its test "
            f"accuracy is {accuracy:.2%}. Repeat this command afterwards: it will only export."
        )
    print("Exporting to int8 and testing the file")
    labels = Labels("scores", data.y_test, Decision(), data.class_names)
    # Export's warnings are held back and shown last, where the user will see them.
    with warnings.catch_warnings(record=True) as held_warnings:
        warnings.simplefilter("always", export.ExportWarning)
        exported = export.to_tflite(
            model,
            folder / TFLITE_FILE,
            quantization="int8",
            calibration_data=data.x_train[calibration_sample(len(data.x_train), facts["seed"])],
            verification_data=data.x_test[verification_sample(data.x_test.shape)],
            class_names=data.class_names,
            input_scale=PIXEL_SCALE,
        )
    by_tflite = all_scores(export.TFLiteModel(exported.path).predict, data.x_test).argmax(-1)
    results = {
        "format": _RESULTS_FORMAT,
        "test_accuracy": accuracy,
        "tflite_accuracy": float(np.mean(by_tflite == data.y_test)),
        "tflite_agreement": float(np.mean(by_tflite == by_keras)),
        "tflite_bytes": exported.size_bytes,
        **facts,
    }
    with replacing(folder / RESULTS_FILE) as temporary:
        temporary.write_text(json.dumps(results, indent=2) + "\n")
    print(
        f"\nKeras test accuracy  {results['test_accuracy']:7.2%}  {folder / KERAS_FILE}\n"
        f"int8 test accuracy   {results['tflite_accuracy']:7.2%}  {folder / TFLITE_FILE} "
        f"({results['tflite_bytes']:,} bytes)\n"
        f"Top-1 agreement      {results['tflite_agreement']:7.2%}  {folder / RESULTS_FILE}"
    )
    write_report(Run(model, data, scores, exported, results), folder)
    print(f"{'Pictures':30}{folder / REPORT_FILE}")

    for each in held_warnings:
        warnings.warn(each.message, stacklevel=1)
    if not held_warnings and results["tflite_agreement"] < _POOR_AGREEMENT:
        warnings.warn(
            "The int8 file has poor agreement with the Keras model over the whole test split. "
            "For a closer one, use `keras-capsules export --quantization int16x8`.",
            export.ExportWarning,
            stacklevel=1,
        )
    if labels.is_near_chance(scores):
        warnings.warn(
            "The model's test accuracy is near chance. Train for more --epochs, or check that the "
            "images and their classes belong together.",
            stacklevel=1,
        )


def _save(model: keras.Model, folder: Path) -> None:
    """Saves the model before export, so that a failed export does not lose the training."""
    with replacing(folder / KERAS_FILE) as temporary:
        model.save(temporary)
    # With --overwrite, the earlier run's files would now describe another model.
    for name in (TFLITE_FILE, RESULTS_FILE, REPORT_FILE):
        (folder / name).unlink(missing_ok=True)
