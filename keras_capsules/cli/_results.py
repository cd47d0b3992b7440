"""The files that a finished run leaves."""

import json
import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import keras

from keras_capsules import datasets, export
from keras_capsules._common.backend import NO_TENSORFLOW, has_tensorflow
from keras_capsules._common.export_hooks import all_layers, needs_float_input, needs_high_precision
from keras_capsules._common.files import replacing
from keras_capsules.cli import _advice
from keras_capsules.cli._data import calibration_sample, verification_sample
from keras_capsules.cli._models import CLUSTER
from keras_capsules.cli._report import as_figure, in_words, write_report
from keras_capsules.cli._run_folder import (
    CLUSTERS_FILE,
    KERAS_FILE,
    REPORT_FILE,
    RESULTS_FILE,
    TFLITE_FILE,
)
from keras_capsules.cli._saved import results_beside
from keras_capsules.cli._task import Run, Task
from keras_capsules.export._verification.decisions import Decision
from keras_capsules.export._verification.labels import Labels

_RESULTS_FORMAT = 1
_POOR_AGREEMENT = 0.99
# The file runs on the whole test split afterwards, so the exporter's own sample can be small.
_MAX_VERIFIED_VALUES = 2**23


def write_results(
    task: Task, model: keras.Model, data: datasets.Dataset, folder: Path, facts: dict[str, Any]
) -> None:
    task.calibrate(model, data, facts)
    _save(model, folder)
    threshold = getattr(model, "threshold", None)
    names = data.class_names
    # A clusterer's scores are not those of the data's classes.
    score_names = getattr(model, "class_names", None) or names
    test = task.score(model.predict_on_batch, data.x_test, data.y_test, names, threshold)
    measures = task.measure(test)
    if not has_tensorflow():
        name, value = next(iter(measures.items()))
        raise export.ExportError(
            f"{NO_TENSORFLOW} The trained model is saved as '{folder / KERAS_FILE}', and its test "
            f"{in_words(name)} is {as_figure(name, value)}. Repeat this command afterwards: it "
            "will only export."
        )
    print("Exporting to int8 and testing the file", flush=True)
    most = task.export_samples(data.x_train.shape)
    sample = data.x_train[calibration_sample(len(data.x_train), facts["seed"])[:most]]
    checked = data.x_test[verification_sample(data.x_test.shape, _MAX_VERIFIED_VALUES)[:most]]
    options = {
        "calibration_data": task.calibration_images(sample),
        "verification_data": checked,
        "class_names": score_names if len(model.output_shape) > 1 else None,
        "input_scale": task.input_scale,
    }
    # Export's warnings are held back and shown last, where the user will see them.
    with warnings.catch_warnings(record=True) as held_warnings:
        warnings.simplefilter("always", export.ExportWarning)
        exported = _exported(model, folder / TFLITE_FILE, options)
    if any(map(needs_float_input, all_layers(model))):
        print("The channels differ too much to share one int8 scale, so the file takes floats")
    task.calibrate_file(exported.path, data, facts)
    file = export.TFLiteModel(exported.path, num_threads=min(os.cpu_count() or 1, 4))
    by_file = task.score(file.predict, data.x_test, data.y_test, names, file.threshold)
    results = {
        "format": _RESULTS_FORMAT,
        **{f"test_{name}": value for name, value in measures.items()},
        **{f"tflite_{name}": value for name, value in task.measure(by_file).items()},
        "tflite_agreement": by_file.agreement_with(test),
        "tflite_bytes": exported.path.stat().st_size,
        "tflite_quantization": exported.quantization,
        **(
            {}
            if threshold is None
            else {"threshold": threshold, "tflite_threshold": file.threshold}
        ),
        **facts,
    }
    advice = [*_advice.about_overfitting(data, results, task.samples)]
    if test.has_class_scores and data.x_val is not None:
        validation = task.score(file.predict, data.x_val, data.y_val, names, None)
        results["suggested_min_score"] = _advice.suggested_min_score(validation)
        advice += _advice.about_min_score(results["suggested_min_score"], by_file, task.samples)
    with replacing(folder / RESULTS_FILE) as temporary:
        temporary.write_text(json.dumps(results, indent=2) + "\n")

    _print_figures(results, measures, folder)
    run = Run(model, data, test, results, task.samples)
    task.write_tables(run, folder)
    write_report(run, exported, list(measures), advice, task.report(run), folder)
    print(f"{'Pictures':30}{folder / REPORT_FILE}", *(f"\n{each}" for each in advice), sep="\n")
    for each in held_warnings:
        warnings.warn(each.message, stacklevel=1)
    if not held_warnings and results["tflite_agreement"] < _POOR_AGREEMENT:
        closer = "int16x8" if exported.quantization == "int8" else "float16"
        warnings.warn(
            f"The {exported.quantization} file has poor agreement with the Keras model over the "
            "whole test split. For a closer one, use "
            f"`keras-capsules export --quantization {closer}`.",
            export.ExportWarning,
            stacklevel=1,
        )
    labels = Labels("scores", data.y_test, Decision(), data.class_names)
    if test.has_class_scores and labels.is_near_chance(test.scores):
        warnings.warn(
            "The model's test accuracy is near chance. Train for more --epochs, or check that the "
            f"{task.samples} and their classes belong together.",
            stacklevel=1,
        )


def _save(model: keras.Model, folder: Path) -> None:
    """Saves the model before export, so that a failed export does not lose the training."""
    with replacing(folder / KERAS_FILE) as temporary:
        model.save(temporary)
    # With --overwrite, the earlier run's files would now describe another model.
    had_clusters = results_beside(folder / KERAS_FILE).get("task") == CLUSTER
    for name in (TFLITE_FILE, RESULTS_FILE, REPORT_FILE, *[CLUSTERS_FILE] * had_clusters):
        (folder / name).unlink(missing_ok=True)


def _exported(model: keras.Model, path: Path, options: dict[str, Any]) -> export.ExportReport:
    try:
        return export.to_tflite(model, path, quantization="int8", **options)
    except export.ExportError:
        if not any(map(needs_high_precision, all_layers(model))):
            raise
    print("This model loses too much in int8, so the file is int16x8", flush=True)
    return export.to_tflite(model, path, quantization="int16x8", **options)


def _print_figures(results: dict[str, Any], measures: Iterable[str], folder: Path) -> None:
    first, *others = measures
    mode, size = results["tflite_quantization"], f"({results['tflite_bytes']:,} bytes)"
    lines = [
        (f"Keras test {in_words(first)}", first, "test", folder / KERAS_FILE),
        (f"{mode} test {in_words(first)}", first, "tflite", f"{folder / TFLITE_FILE} {size}"),
        *((f"{mode} {in_words(each)}", each, "tflite", "") for each in others),
        (
            "Agreement" if "threshold" in results else "Top-1 agreement",
            "agreement",
            "tflite",
            folder / RESULTS_FILE,
        ),
    ]
    print()
    for label, key, prefix, file in lines:
        print(f"{label:20} {as_figure(key, results[f'{prefix}_{key}']):>7}  {file}".rstrip())
