"""`train --task segment`, from folders to predicted masks."""

import functools
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import keras_capsules as kc
from tests.cli.commands import command, train
from tests.datasets.masks.samples import COLOURS, blocks, write_pairs
from tests.support import slow

pytestmark = pytest.mark.filterwarnings("ignore::keras_capsules.export.ExportWarning")
FLAGS = ["--task", "segment", "--data", "scans"]


@pytest.fixture(autouse=True)
def _small_models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    small = functools.partial(kc.models.capsule_segmenter, filters=4)
    monkeypatch.setattr(kc.models, "capsule_segmenter", small)


def printed(capsys, *arguments):
    capsys.readouterr()
    assert command(*arguments, "--format", "json") == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("form", ["colours", slow("indices"), slow("0/255")])
def test_from_folders_to_masks(form, rng, capsys):
    images, masks = blocks(rng, 10, (40, 48), 2 if form == "0/255" else 3)
    stored = {"colours": COLOURS[masks], "indices": masks * 2 + 1, "0/255": masks * 255}[form]
    write_pairs(Path("scans"), images, stored)
    flags = ["--patch-size", 32, "--epochs", 25, "--learning-rate", 0.06, "--no-augment"]
    assert train(*FLAGS, *flags, "--out", "run") == 0
    results = json.loads(Path("run/results.json").read_text())
    assert results["tflite_dice"] > 0.95
    assert results["tflite_agreement"] > 0.97
    assert "Overlays" in Path("run/report.html").read_text()

    found = printed(capsys, "evaluate", "run/model.tflite", "--data", "scans")
    assert (found["images"], found["dice"]) == (2, pytest.approx(results["tflite_dice"]))
    for row in found["classes"]:
        assert row["dice"] == pytest.approx(2 * row["iou"] / (1 + row["iou"]), abs=2e-4)

    # The file alone knows the values of its masks, and earlier masks are never replaced.
    Path("run/model.tflite").rename("alone.tflite")
    for name in ("1.png", "1-2.png"):
        (row,) = printed(capsys, "predict", "alone.tflite", "scans/images/1.png")
        assert row["mask"] == f"predicted/{name}"
    with Image.open(row["mask"]) as picture:
        written = np.asarray(picture.convert("RGB") if form == "colours" else picture)
    assert np.mean(written == stored[0]) > 0.95


@pytest.mark.release
def test_a_resized_run_goes_on_exports_and_predicts_at_full_size(rng, capsys):
    write_pairs(Path("scans"), *blocks(rng, 6))
    flags = ["--image-size", 16, "--classes", "0=a", "1=b", "--void", 2, "--model", "compact_cnn"]
    assert train(*FLAGS, *flags, "--epochs", 1, "--validation-split", 0.2, "--out", "run") == 0
    assert train("--data", "scans", "--from", "run", "--epochs", 1, "--out", "more") == 0
    assert command("export", "more", "m.tflite", "--quantization", "int8", "--data", "scans") == 0
    assert kc.export.TFLiteModel("m.tflite").input_shape == (None, 16, 16, 1)
    rows = printed(capsys, "predict", "m.tflite", "scans/images", "--out", "out")
    assert list(rows[0]["shares"]) == ["a", "b"]
    with Image.open("out/6.png") as picture:
        assert picture.size == (32, 24)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--void", 3], "--void needs --task segment"),
        (["--model", "segcaps"], "--model segcaps needs --task segment"),
        ([*FLAGS, "--model", "deepcaps"], "--model must be compact_capsnet or"),
        ([*FLAGS, "--balance"], "--balance does not apply to --task segment"),
        ([*FLAGS, "--classes", "road"], "--classes must be like 0=road"),
        (["--task", "signal", "--flip"], "--flip does not apply to --task signal"),
    ],
)
def test_flags_that_do_not_go_together(flags, message, capsys):
    assert train(*flags) == 1
    assert message in capsys.readouterr().err
