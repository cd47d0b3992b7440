"""What users stored with a release opens in every later one. Never save these files anew."""

import json
import shutil
import zipfile

import keras
import numpy as np
import pytest

import keras_capsules as kc
from tests.cli.commands import command, train
from tests.distribute.families import FAMILIES, data
from tests.frozen.api import documented_attributes
from tests.frozen.saved import DESCRIPTION, FILES, ROWS, TRAIN, outputs, tiny_command
from tests.support import BACKEND, assert_close, slow

SAVED = sorted(each.stem for each in FILES.glob("*.keras"))
WEIGHT_SUMS = json.loads((FILES / "weight-sums.json").read_text())
LOSSES = json.loads((FILES / "losses.json").read_text())
RUNS = sorted(FILES.glob("run-format-*"))


def assert_gives_its_outputs(model, name):
    with np.load(FILES / f"{name}.npz") as arrays:
        x, y = ([arrays[key] for key in arrays if key[0] == letter] for letter in "xy")
    assert_close(outputs(model, keras.tree.pack_sequence_as(ROWS[name].inputs, x)), y, atol=1e-4)


def test_every_row_has_a_file():
    assert sorted(ROWS) == SAVED, "Run `python -m tests.frozen.record`."
    assert RUNS


def test_every_public_class_that_saves_is_in_a_file():
    configs = []
    for name in SAVED:
        with zipfile.ZipFile(FILES / f"{name}.keras") as archive:
            configs.append(archive.read("config.json").decode())
    modules = (kc.anomaly, kc.groups, kc.layers, kc.losses, kc.metrics, kc.models)
    modules += (kc.optimizers, kc.routing)
    names = {f"keras_capsules>{name}" for each in modules for name in each.__all__}
    saveable = names & set(keras.saving.get_custom_objects())
    assert len(saveable) > 45
    assert [name for name in saveable if not any(f'"{name}"' in each for each in configs)] == []


@pytest.mark.parametrize("name", SAVED)
def test_model(name):
    model = keras.saving.load_model(FILES / f"{name}.keras")
    assert_gives_its_outputs(model, name)
    if name in (*FAMILIES, "accurate_recipe"):
        assert int(model.optimizer.iterations.numpy()) == 1
        assert model.jit_compile == (BACKEND == "jax")
    for layer in model._flatten_layers():
        if type(layer).__module__.startswith("keras_capsules."):
            assert all(hasattr(layer, each) for each in documented_attributes(type(layer)))


@pytest.mark.parametrize("name", SAVED)
def test_weights_fit_a_model_that_is_built_anew(name, tmp_path):
    with zipfile.ZipFile(FILES / f"{name}.keras") as archive:
        weights = archive.extract("model.weights.h5", tmp_path)
    model = ROWS[name].model()
    model.load_weights(weights)
    assert_gives_its_outputs(model, name)


@pytest.mark.parametrize("name", WEIGHT_SUMS)
def test_weights_keep_their_order(name):
    """`get_weights` and backups go by position. The sums are those that the release gave."""
    expected = WEIGHT_SUMS[name]
    weights = keras.saving.load_model(FILES / f"{name}.keras").get_weights()
    assert [each.sum(dtype="float64") for each in weights] == pytest.approx(expected, abs=1e-6)


@pytest.mark.release
@pytest.mark.parametrize("name", FAMILIES)
def test_training_goes_on(name):
    model = keras.saving.load_model(FILES / f"{name}.keras")
    assert np.isfinite(model.train_on_batch(*data(name, 4), return_dict=True)["loss"])
    assert int(model.optimizer.iterations.numpy()) == 2


@pytest.mark.parametrize("name", [x if x == "compact_capsnet" else slow(x) for x in LOSSES])
def test_the_loss_is_the_releases_and_training_lowers_it(name):
    model, batch = keras.saving.load_model(FILES / f"{name}.keras"), data(name, 4)
    loss = model.test_on_batch(*batch, return_dict=True)["loss"]
    assert loss == pytest.approx(LOSSES[name], rel=1e-4)
    # Noise and dropout vary from step to step, so this compares averages.
    steps = [model.train_on_batch(*batch, return_dict=True)["loss"] for _ in range(100)]
    assert np.mean(steps[-20:]) < np.mean(steps[:20])


@pytest.mark.parametrize("runs", RUNS, ids=lambda path: path.name)
@pytest.mark.parametrize(("file", "key"), [("", "test"), ("model.tflite", "tflite")])
def test_a_finished_run_scores_as_it_did(runs, file, key, capsys):
    run = runs / "finished"
    assert command("evaluate", run / file, "--data", "digits", "--format", "json") == 0
    expected = json.loads((run / "results.json").read_text())[f"{key}_accuracy"]
    assert expected > 0.3
    assert json.loads(capsys.readouterr().out)["accuracy"] == pytest.approx(expected, abs=0.01)


def test_tflite_files_keep_their_description():
    classifier = kc.export.TFLiteModel(FILES / "run-format-1/finished/model.tflite")
    assert (list(classifier.class_names), classifier.input_scale) == (list("0123456789"), 1 / 255)
    scorer = kc.export.TFLiteModel(FILES / "Scorer.tflite")
    assert {name: getattr(scorer, name) for name in DESCRIPTION} == DESCRIPTION
    assert scorer.threshold == 0.5
    with np.load(FILES / "Scorer.npz") as arrays:
        assert_close(scorer.predict(arrays["x0"]), arrays["y0"], atol=1e-4)


@pytest.mark.filterwarnings("ignore::keras_capsules.export.ExportWarning")
@pytest.mark.parametrize("runs", RUNS, ids=lambda path: path.name)
def test_an_unfinished_run_resumes(runs, tmp_path, capsys):
    run = shutil.copytree(runs / "unfinished", tmp_path / "run")
    with tiny_command():
        assert train(*TRAIN, "--out", run) == 0
    assert "Resuming after epoch 1 of 2" in capsys.readouterr().out
    found, expected = (
        json.loads((each / "results.json").read_text()) for each in (run, runs / "finished")
    )
    assert found.keys() >= expected.keys()
    assert_close(found["history"]["loss"], expected["history"]["loss"], atol=0.02)
