"""`report.html`: what a run has learned, and what its files are like."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from keras_capsules import plots
from keras_capsules._common.files import replacing
from keras_capsules._common.types import Array
from keras_capsules.cli._data import sample_count
from keras_capsules.cli._page import Markup, page, picture, section, table, thumbnail
from keras_capsules.cli._run_folder import KERAS_FILE, REPORT_FILE, TFLITE_FILE
from keras_capsules.cli._tables import Rows
from keras_capsules.cli._task import Run
from keras_capsules.datasets import ImageFiles
from keras_capsules.export import ExportReport
from keras_capsules.plots._drawing import as_rgb

_MISTAKES = 12
# These are shown as numbers from 0 to 1, and all other figures as percentages.
_INDICES = {
    "auc": "AUC",
    "f1": "F1",
    "dice": "Dice",
    "iou": "IoU",
    "dice_if_everywhere": "Dice if everywhere",
}


def write_report(
    run: Run,
    exported: ExportReport,
    measures: Sequence[str],
    advice: Sequence[str],
    sections: Iterable[Markup],
    folder: Path,
) -> None:
    parts = [_files(run, exported, measures, folder), _training(run, advice), *sections]
    with replacing(folder / REPORT_FILE) as temporary:
        temporary.write_text(page(f"{run.results['model']} on {run.data.name}", parts), "utf-8")


def in_words(key: str) -> str:
    return _INDICES.get(key, key.replace("_", " "))


def as_figure(key: str, value: float, digits: int = 2) -> str:
    return f"{value:.3f}" if key in _INDICES else f"{value:.{digits}%}"


def class_table(rows: Rows) -> Markup:
    def cell(key: str, value: Any) -> Any:
        return as_figure(key, value, 1) if isinstance(value, float) else value

    cells = [
        {
            in_words(key)[:1].upper() + in_words(key)[1:]: "-" if x is None else cell(key, x)
            for key, x in row.items()
        }
        for row in rows
    ]
    return table(cells, list(cells[0])[1:])


def mistakes_section(
    images: Any, worst: Array, facts: Callable[[int], tuple[str, str, float]]
) -> Iterator[Markup]:
    """`facts` gives the label, the answer and the score of one of the rows in `worst`."""
    rows = []
    for at in worst[:_MISTAKES].tolist():
        label, answer, score = facts(at)
        rows.append(
            {
                "Image": thumbnail(as_rgb(images[at]), label),
                "Source": _source(images, at),
                "Label": label,
                "Predicted": answer,
                "Score": f"{score:.2f}",
            }
        )
    if rows:
        caption = "Those that the model was surest of. Some may be wrong labels."
        yield section("Mistakes", caption, table(rows, ["Score"]))


def _files(run: Run, exported: ExportReport, measures: Sequence[str], folder: Path) -> Markup:
    results, data = run.results, run.data
    files = [
        (KERAS_FILE, results["precision"], "test", 1),
        (TFLITE_FILE, exported.quantization, "tflite", results["tflite_agreement"]),
    ]
    rows = [
        {
            "File": name,
            "Numbers": numbers,
            "Bytes": f"{(folder / name).stat().st_size:,}",
            **{f"Test {in_words(x)}": as_figure(x, results[f"{prefix}_{x}"]) for x in measures},
            "Agreement with Keras": f"{agreement:.2%}",
        }
        for name, numbers, prefix, agreement in files
    ]
    tested = "the same" if data.x_test is data.x_train else f"{sample_count(data.x_test):,} others"
    caption = (
        f"Trained on {sample_count(data.x_train):,} {run.samples}, and tested on {tested}. "
        f"The TFLite file's ops are "
        f"{', '.join(exported.ops)}."
    )
    return section("Export", caption, table(rows, list(rows[0])[2:]))


def _training(run: Run, advice: Sequence[str]) -> Markup:
    results, best = run.results, run.results.get("best_epoch")
    epochs = len(results["history"]["loss"])
    sentences = [
        f"{results['weights']:,} weights, on inputs of {'x'.join(map(str, run.data.input_shape))}.",
        f"{epochs} epochs in batches of {results['batch_size']} took "
        f"{results['train_seconds']:,.0f} seconds, with seed {results['seed']}.",
        f"The backbone is {Path(results['backbone']).name}." if "backbone" in results else "",
        f"Augmentation: {', '.join(results['augment']) or 'none'}.",
        "Classes were balanced." * results["balance"],
        f"The weights are those of epoch {best}, at the dashed line." if best else "",
        *advice,
    ]
    curves = plots.training_curves(results["history"])
    if best:
        for axes in curves.axes:
            axes.axvline(best, color="grey", linestyle="--")
    return section(
        "Training", " ".join(filter(None, sentences)), picture(curves, "Training curves")
    )


def _source(images: Any, row: int) -> str:
    if not isinstance(images, ImageFiles):
        return f"test image {row}"
    # The report may be shared, so it leaves out where the data is stored.
    return "/".join(images.subset([row]).paths[0].parts[-2:])
