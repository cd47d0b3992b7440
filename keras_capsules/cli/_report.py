"""`report.html`: what a run has learned, and what its files are like."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_capsules import plots
from keras_capsules._common.backend import to_numpy
from keras_capsules._common.files import replacing
from keras_capsules._common.types import Array
from keras_capsules.cli._evaluate import class_rows
from keras_capsules.cli._page import Markup, page, picture, section, table, thumbnail
from keras_capsules.cli._run_folder import KERAS_FILE, REPORT_FILE, TFLITE_FILE
from keras_capsules.cli._saved import all_scores
from keras_capsules.datasets import Dataset, ImageFiles
from keras_capsules.export import ExportReport
from keras_capsules.layers import CapsuleMask
from keras_capsules.models import CapsuleClassifier
from keras_capsules.plots._drawing import as_rgb
from keras_capsules.plots._scores import confusion_counts

_EXAMPLES = 8
_MISTAKES = 12
# These limit the number of values in the linear decoder that is fitted for a model without one.
_MAX_FITTED_VALUES = 4_000_000
_MAX_DECODER_WEIGHTS = 50_000_000


@dataclass(frozen=True)
class Run:
    """A finished run. `scores` are the Keras model's on the test images."""

    model: keras.Model
    data: Dataset
    scores: Array
    exported: ExportReport
    results: Mapping[str, Any]


def write_report(run: Run, folder: Path) -> None:
    parts = [*_summary(run, folder), *_errors(run)]
    if isinstance(run.model, CapsuleClassifier):
        parts += _capsules(run)
    with replacing(folder / REPORT_FILE) as temporary:
        temporary.write_text(page(f"{run.results['model']} on {run.data.name}", parts), "utf-8")


def _summary(run: Run, folder: Path) -> Iterator[Markup]:
    results, data = run.results, run.data
    files = [
        (KERAS_FILE, results["precision"], results["test_accuracy"], 1),
        (TFLITE_FILE, "int8", results["tflite_accuracy"], results["tflite_agreement"]),
    ]
    rows = [
        {
            "File": name,
            "Numbers": numbers,
            "Bytes": f"{(folder / name).stat().st_size:,}",
            "Test accuracy": f"{accuracy:.2%}",
            "Agreement with Keras": f"{agreement:.2%}",
        }
        for name, numbers, accuracy, agreement in files
    ]
    caption = (
        f"Trained on {len(data.x_train):,} images in {data.num_classes} classes, and tested on "
        f"{len(data.x_test):,} others. The Keras file holds the optimizer too. The TFLite file's "
        f"ops are {', '.join(run.exported.ops)}."
    )
    yield section("Export", caption, table(rows, list(rows[0])[2:]))
    shape = "x".join(map(str, data.input_shape))
    caption = (
        f"{results['weights']:,} weights, on images of {shape}. {results['epochs']} epochs in "
        f"batches of {results['batch_size']} took {results['train_seconds']:,.0f} seconds, with "
        f"seed {results['seed']}. Augmentation: {', '.join(results['augment']) or 'none'}."
        + (" Classes were balanced." if results["balance"] else "")
    )
    curves = picture(plots.training_curves(results["history"]), "Training curves")
    yield section("Training", caption, curves)


def _worded(value: Any) -> str:
    if value is None:
        return "-"
    return f"{value:.1%}" if isinstance(value, float) else str(value)


def _errors(run: Run) -> Iterator[Markup]:
    data, names, predicted = run.data, run.data.class_names, run.scores.argmax(1)
    rows = [
        {key.capitalize(): _worded(value) for key, value in row.items()}
        for row in class_rows(confusion_counts(data.y_test, predicted, len(names)), names)
    ]
    matrix = plots.confusion_matrix(data.y_test, predicted, class_names=names)
    parts = picture(matrix, "Confusion matrix"), table(rows, list(rows[0])[1:])
    yield section("Classes", "The Keras model on the test images.", *parts)

    wrong = np.flatnonzero(predicted != data.y_test)
    surest = wrong[np.argsort(-run.scores[wrong].max(1))][:_MISTAKES]
    mistakes = [
        {
            "Image": thumbnail(as_rgb(data.x_test[row]), names[data.y_test[row]]),
            "Source": _source(data.x_test, row),
            "Label": names[data.y_test[row]],
            "Predicted": names[predicted[row]],
            "Score": f"{run.scores[row].max():.2f}",
        }
        for row in surest
    ]
    if mistakes:
        caption = "Those that the model was surest of. Some may be wrong labels."
        yield section("Mistakes", caption, table(mistakes, ["Score"]))


def _source(images: Any, row: int) -> str:
    if not isinstance(images, ImageFiles):
        return f"test image {row}"
    # The report may be shared, so it leaves out where the data is stored.
    return "/".join(images.subset([row]).paths[0].parts[-2:])


def _capsules(run: Run) -> Iterator[Markup]:
    model, data = run.model, run.data
    # Show one image of each class before a second image of any.
    firsts = np.unique(data.y_test, return_index=True)[1].tolist()
    images = data.x_test[list(dict.fromkeys([*firsts, *range(len(data.y_test))]))[:_EXAMPLES]]
    caption = (
        "The most active classes, with their scores, and which parts of the image were routed to "
        "each more or less than to the others."
    )
    yield section("Routing", caption, picture(plots.couplings(model, images), "Couplings"))

    caption = "Each image, and what the decoder draws from the longest class capsule alone."
    if model.decoder is None:
        if (stand_in := _with_linear_decoder(model, data)) is None:
            yield section("Reconstructions", "Train with --decoder to see these.")
            return
        model = stand_in
        caption += (
            " This model has no decoder, so a linear one was fitted afterwards, for these pictures "
            "only. Train with --decoder for sharper ones."
        )
    redrawn, nudged = plots.reconstructions(model, images), plots.perturbations(model, images)
    yield section("Reconstructions", caption, picture(redrawn, "Reconstructions"))
    caption = "What each component of a class capsule stands for."
    yield section("Components", caption, picture(nudged, "Perturbations"))


def _with_linear_decoder(model: CapsuleClassifier, data: Dataset) -> CapsuleClassifier | None:
    from sklearn.linear_model import Ridge

    width, pixels = math.prod(model.encoder.output_shape[1:]), math.prod(data.input_shape)
    if width * pixels > _MAX_DECODER_WEIGHTS:
        return None
    count = max(_EXAMPLES, _MAX_FITTED_VALUES // max(width, pixels))
    rows = np.random.default_rng(0).permutation(len(data.x_train))[:count]
    images = data.x_train[rows]
    capsules = all_scores(model.encoder.predict_on_batch, images)
    code = to_numpy(CapsuleMask(dtype="float32")([capsules, data.y_train[rows]]))
    fitted = Ridge(alpha=0.1).fit(code, images.reshape(len(rows), -1))
    dense = keras.layers.Dense(pixels, dtype="float32")
    decoder = keras.Sequential([keras.Input((width,)), dense])
    dense.set_weights([fitted.coef_.T, fitted.intercept_])
    return CapsuleClassifier(model.encoder, decoder, class_names=model.class_names)
