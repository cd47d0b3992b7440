"""`train --task signal`, from CSV files to predictions."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.cli.commands import command, train
from tests.models.test_signals import waves
from tests.support import slow

pytestmark = pytest.mark.filterwarnings("ignore::keras_capsules.export.ExportWarning")


def write(path, series, header="time,noise,tilt"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    rows = np.column_stack([np.arange(len(series)), series])
    np.savetxt(path, rows, "%.4f", ",", header=header, comments="")


@pytest.mark.parametrize("model", ["compact_capsnet", slow("compact_cnn")])
def test_from_files_to_predictions(model, rng, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    x, y = waves(rng, 60, 150)
    for row in range(len(x)):
        write(f"moves/{['slow', 'fast'][y[row]]}/{row}.csv", x[row, : rng.integers(25, 40)])
    flags = ["--task", "signal", "--data", "moves", "--epochs", 15]
    assert train(*flags, "--model", model, "--out", "run") == 0
    assert "Channels: noise, tilt" in capsys.readouterr().out
    assert json.loads(Path("run/results.json").read_text())["tflite_accuracy"] == 1

    assert command("evaluate", "run", "--data", "moves") == 0
    assert "Accuracy 100.00% on the 12 test series" in capsys.readouterr().out

    Path("run/model.tflite").rename("alone.tflite")
    write("new/long.csv", x[0])
    write("new/swapped.csv", x[1, :30, ::-1], "time,tilt,noise")
    write("new/other.csv", x[1, :30], "time,noise,height")
    assert command("predict", "alone.tflite", "new", "--format", "json") == 1
    output = capsys.readouterr()
    assert [each["class"] for each in json.loads(output.out)] == ["slow", "fast"]
    assert "other.csv' has the channels ['noise', 'height']" in output.err

    if model == "compact_cnn":
        assert command("export", "run", "--quantization", "int8", "--data", "moves") == 0
        assert train("--from", "run", "--data", "moves", "--epochs", 1, "--out", "more") == 0
