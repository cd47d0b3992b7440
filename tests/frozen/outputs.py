"""The keys that other programs read from `results.json`, and from the command's JSON and CSV."""

import contextlib
import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np

from tests.cli.commands import command
from tests.frozen.saved import FILES, TRAIN, tiny_command

SNAPSHOT = Path(__file__).with_name("outputs.txt")


def current(folder):
    """Returns a line for each key with its type, and for each CSV column with its place."""
    run = shutil.copytree(FILES / "run-format-1/unfinished", folder / "run")
    with tiny_command():
        _printed("train", *TRAIN, "--out", run)
    lines = [*_keys("results.json", json.loads((run / "results.json").read_text()))]
    np.save(images := folder / "images.npy", np.linspace(0, 1, 128).reshape(2, 8, 8, 1))
    commands = {
        "evaluate": ["evaluate", run / "model.tflite", "--data", "digits"],
        "predict": ["predict", run / "model.tflite", images],
        "predict with a scorer": ["predict", FILES / "Scorer.tflite", images],
    }
    for name, arguments in commands.items():
        lines += _keys(f"{name} json", json.loads(_printed(*arguments, "--format", "json")))
        header = next(csv.reader(io.StringIO(_printed(*arguments, "--format", "csv"))))
        lines += [f"{name} csv column {place}: {key}" for place, key in enumerate(header, 1)]
    return sorted(set(lines))


def recorded():
    return SNAPSHOT.read_text("utf-8").splitlines() if SNAPSHOT.exists() else []


def _printed(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert command(*arguments) == 0
    return output.getvalue()


def _keys(path, value):
    if isinstance(value, dict):
        for key, each in value.items():
            # The digits' class names are data, not keys of the format.
            yield from _keys(f"{path}.{'CLASS' if key.isdecimal() else key}", each)
    elif isinstance(value, list):
        for each in value:
            yield from _keys(f"{path}[]", each)
    elif value is not None:
        yield f"{path}: {type(value).__name__}"
