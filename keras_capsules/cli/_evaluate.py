"""`keras-capsules evaluate`."""

import argparse
import contextlib
import warnings
from typing import Any

import numpy as np

from keras_capsules._common.text import printable
from keras_capsules._common.types import Array
from keras_capsules.cli._data import checksum, score_numbers, verification_sample
from keras_capsules.cli._saved import SavedModel, results_beside
from keras_capsules.cli._tables import print_csv, print_json, print_table
from keras_capsules.datasets import Dataset
from keras_capsules.datasets._images.load import read_source
from keras_capsules.datasets._images.source import Labelled, Source
from keras_capsules.export._verification.decisions import Decision
from keras_capsules.export._verification.labels import Labels
from keras_capsules.plots._scores import confusion_counts


def evaluate(arguments: argparse.Namespace) -> None:
    model = SavedModel(arguments)
    if model.is_scorer:
        raise ValueError(f"'{model.path}' scores anomalies, and has no classes. Use `predict`.")
    source = read_source(arguments.data, model.format)
    numbers = _model_numbers(source, model)
    split, parts = _chosen(source, arguments.split, results_beside(model.path))
    labels = np.concatenate([numbers[y] for _, y in parts])
    scores = [model.scores(x) for x, _ in parts]
    predicted = np.concatenate(scores).argmax(1)
    takes_datas_names = not model.has_names and len(numbers) == len(model.class_names)
    names = source.class_names if takes_datas_names else model.class_names
    _warn_of_misfit(model, parts[0][0], scores[0], numbers[parts[0][1]], names)
    counts = confusion_counts(labels, predicted, len(model.class_names))
    accuracy, classes = float(np.mean(labels == predicted)), class_rows(counts, model.class_names)

    if arguments.format == "json":
        summary = {"split": split, "images": len(labels), "accuracy": accuracy}
        print_json({**summary, "classes": classes, "confusion": counts.tolist()})
    elif arguments.format == "csv":
        print_csv(classes)
    else:
        print_table(classes)
        which = f"all {len(labels):,}" if split == "all" else f"the {len(labels):,} {split}"
        print(printable(f"Accuracy {accuracy:.2%} on {which} images of {source.origin}"))


def class_rows(counts: Array, class_names: tuple[str, ...]) -> list[dict[str, Any]]:
    def share(part: int, whole: int) -> float | None:
        return round(part / whole, 4) if whole else None

    sums = (each.tolist() for each in (counts.diagonal(), counts.sum(1), counts.sum(0)))
    return [
        {
            "class": name,
            "images": true,
            "right": right,
            "recall": share(right, true),
            "precision": share(right, predicted),
        }
        for name, right, true, predicted in zip(class_names, *sums, strict=True)
    ]


def _warn_of_misfit(
    model: SavedModel, images: Any, scores: Array, numbers: Array, names: tuple[str, ...]
) -> None:
    """Warns if the pixels' scale or the classes' order seems to be the cause of a low accuracy."""
    rows = verification_sample(images.shape)
    labels = Labels("scores", numbers[rows], Decision(), names)
    if misfit := labels.misfit(scores[rows], model.scaled(images[rows]), model.scores_of_scaled):
        warnings.warn(misfit, stacklevel=1)


def _model_numbers(source: Source, model: SavedModel) -> Array:
    known, given = model.class_names, source.class_names
    if (numbers := score_numbers(given, known, has_names=model.has_names)) is not None:
        return numbers
    raise ValueError(
        f"'{source.origin}' has the classes {[each for each in given if each not in known][:10]}, "
        f"which the model lacks. It has {list(known[:20])}. Rename them, or rename the model's "
        "with --class-names."
    )


def _chosen(source: Source, split: str | None, run: dict[str, Any]) -> tuple[str, list[Labelled]]:
    """Returns the split to evaluate, and prefers one that training has not seen."""
    splits = dict(source.splits)
    if split != "all" and (data := _as_split_by(run, source)):
        splits = {"train": (data.x_train, data.y_train), "test": (data.x_test, data.y_test)}
        splits |= {} if data.x_val is None else {"val": (data.x_val, data.y_val)}
        splits |= {name: each for name, each in source.splits.items() if name != "train"}
    if split is None and not {"test", "val"} & set(splits):
        warnings.warn(
            f"'{source.origin}' has no test split, so all its images count, even any that the "
            "model was trained on. If that is right, pass --split all.",
            stacklevel=1,
        )
    split = split or next((each for each in ("test", "val") if each in splits), "all")
    if split == "all":
        return split, list(splits.values())
    if split not in splits:
        raise ValueError(
            f"--split must be 'all' or one that '{source.origin}' has: {', '.join(splits)}. "
            f"Received: {split}. A run's own split is found only from its folder and its data."
        )
    return split, [splits[split]]


def _as_split_by(run: dict[str, Any], source: Source) -> Dataset | None:
    """Returns the run's own splits, if this is the data that it was trained on."""
    # If this is not the run's data, it may be too small to split.
    with contextlib.suppress(KeyError, TypeError, ValueError):
        data = source.as_dataset(run["seed"], run["validation_split"])
        if checksum(data) == run["data_checksum"]:
            return data
    return None
