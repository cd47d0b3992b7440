import json
import shutil
import subprocess
import sysconfig

import keras
import numpy as np
import pytest

import _keras_capsules_flags as offered
import keras_capsules as kc
from keras_capsules.cli import _models, _recipe, _results
from keras_capsules.cli._plan import make_plan
from keras_capsules.cli._tasks import TASKS
from keras_capsules.export._conversion.convert import MODES
from tests.cli.commands import command, train
from tests.support import assert_close, needs_tensorflow, run_python, to_numpy


@needs_tensorflow
def test_default_run_is_quiet_and_its_results_describe_its_files(tmp_path, digits):
    script = shutil.which("keras-capsules", path=sysconfig.get_path("scripts"))
    process = subprocess.run([script, "train"], cwd=tmp_path, capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")
    assert process.stdout.startswith("Training compact_capsnet")

    run = tmp_path / "runs" / "1"
    files = {"model.keras", "model.tflite", "results.json", "report.html"}
    assert {each.name for each in run.iterdir()} == files
    results = json.loads((run / "results.json").read_text())
    by_keras = to_numpy(keras.saving.load_model(run / "model.keras")(digits.x_test)).argmax(-1)
    by_tflite = kc.export.TFLiteModel(run / "model.tflite").predict(digits.x_test).argmax(-1)
    assert results["test_accuracy"] == np.mean(by_keras == digits.y_test) >= 0.97
    assert results["tflite_accuracy"] == np.mean(by_tflite == digits.y_test)
    assert results["tflite_agreement"] == np.mean(by_tflite == by_keras) >= 0.99


@pytest.mark.parametrize("start", [["-m", "keras_capsules"], ["-mkeras_capsules"]])
def test_help_does_not_import_keras(start):
    process = run_python("-X", "importtime", *start, "train", "--help")
    assert "--data NAME_OR_PATH" in process.stdout
    imported = {line.split("|")[-1].strip() for line in process.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"keras", "tensorflow", "numpy"}


def test_bad_data_gives_one_line_and_no_folder(tmp_path):
    process = run_python("-m", "keras_capsules", "train", "--data", "minst", cwd=tmp_path, status=1)
    (line,) = process.stderr.splitlines()
    assert line.startswith("keras-capsules: error: --data must be 'digits'")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "arguments",
    [
        ["--epochs", "0"],
        ["--epochs", "1.5"],
        ["--seed", "-1"],
        ["--model", "vgg"],
        ["--image-size", "0x8"],
        ["--augment", "blur"],
        ["--validation-split", "nan"],
        ["--learning-rate", "0"],
        ["--patience", "0"],
        ["--false-alarm-rate", "1"],
    ],
)
def test_bad_flags(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        train(*arguments)
    assert f"argument {arguments[0]}" in capsys.readouterr().err


@pytest.mark.release
def test_a_seed_repeats_a_run_and_no_run_is_overwritten_unasked(folder, capsys):
    def weights(run):
        return keras.saving.load_model(f"runs/{run}/model.keras").get_weights()

    arguments = ["--data", folder, "--epochs", 8]
    assert train(*arguments, "--seed", 1) == train(*arguments, "--seed", 2) == 0
    assert np.any(weights(1)[0] != weights(2)[0])
    assert train(*arguments, "--seed", 1, "--out", "runs/2") == 1
    assert "pass --overwrite" in capsys.readouterr().err
    assert train(*arguments, "--seed", 1, "--out", "runs/2", "--overwrite") == 0
    assert_close(weights(2), weights(1), atol=1e-3)


# The classes of `folder` are each other's half turns, which these models cannot tell apart.
BLIND_TO_TURNS = {"group_capsnet": ("int8", "int16x8"), "steerable_capsnet": ("int8",)}


@pytest.mark.release
@pytest.mark.parametrize("name", sorted(_recipe.RECIPES["quick"].keys() - BLIND_TO_TURNS.keys()))
def test_every_offered_model_trains(folder, name, monkeypatch):
    # DeepCaps needs more steps for its batch statistics to settle, and is slow at full width.
    narrow = _recipe.Recipe(1e-3, {"filters": 16, "cell_capsules": 4}, decoder=True)
    monkeypatch.setitem(_recipe.RECIPES["quick"], "deepcaps", narrow)
    epochs = 40 if name == "deepcaps" else 8
    assert train("--data", folder, "--model", name, "--epochs", epochs, "--out", "out") == 0
    results = json.loads((folder.parent / "out" / "results.json").read_text())
    assert (results["model"], results["data"], results["tflite_accuracy"]) == (name, "halves", 1)
    assert len(results["history"]["loss"]) == epochs


def test_every_offered_model_has_a_recipe():
    assert set(offered.MODELS) == {*_recipe.RECIPES["quick"], *_models.TASK_MODELS["segment"]}


@pytest.mark.release
@pytest.mark.parametrize("name", BLIND_TO_TURNS)
def test_equivariant_capsules_know_shapes_at_turns_that_training_lacked(name, tmp_path, rng):
    side = 18 if name == "group_capsnet" else 17
    labels, images = np.arange(128) % 2, rng.integers(0, 50, (128, side, side, 3), "uint8")
    images[:, 3:14, 7:10] += 200
    images[labels == 1, 3:6, 10:14] += 200
    data, turned = tmp_path / "hooks.npz", np.rot90(images[:16], axes=(1, 2))
    np.savez(data, x_train=images, y_train=labels, x_test=turned, y_test=labels[:16])
    flags = ["--model", name, "--epochs", 8, "--batch-size", 16]
    assert train("--data", data, *flags, "--out", tmp_path / "run") == 0
    results = json.loads((tmp_path / "run/results.json").read_text())
    assert results["tflite_quantization"] in BLIND_TO_TURNS[name]
    assert results["tflite_accuracy"] == 1


@pytest.mark.release
@pytest.mark.parametrize("name", ["compact_cnn", "compact_capsnet"])
def test_the_accurate_recipe_gives_a_run_like_any_other(name, tmp_path, digits, capsys):
    data, run = tmp_path / "parity.npz", tmp_path / "run"
    images = digits.x_train[:300].repeat(2, 1).repeat(2, 2)
    np.savez(data, x=images, y=np.array(["even", "odd"])[digits.y_train[:300] % 2])
    flags = ["--data", data, "--recipe", "accurate", "--model", name, "--epochs", 15]
    assert train(*flags, "--out", run) == 0
    results = json.loads((run / "results.json").read_text())
    assert (results["format"], results["batch_size"], results["augment"]) == (
        1,
        128,
        ["pixel_shift"],
    )
    assert results["tflite_accuracy"] > 0.85
    assert isinstance(
        keras.saving.load_model(run / "model.keras").optimizer, kc.optimizers.ConvMuon
    )

    assert command("export", run, tmp_path / "float.tflite") == 0
    for model in (run, run / "model.tflite", tmp_path / "float.tflite"):
        capsys.readouterr()
        assert command("evaluate", model, "--data", data, "--split", "all", "--format", "csv") == 0
        assert '\n"odd",' in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], []),
        (["--augment"], ["shift", "rotate", "zoom"]),
        (["--recipe", "accurate", "--augment", "flip"], ["flip"]),
        (["--recipe", "accurate", "--no-augment"], []),
        (["--recipe", "accurate", "--flip"], ["flip", "pixel_shift"]),
    ],
)
def test_flags_override_the_recipes_changes(flags, expected):
    arguments = offered.build_parser().parse_args(["train", *flags])
    assert (
        make_plan(kc.distribute.get_strategy("default"), arguments).settings["augment"] == expected
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--recipe", "accurate", "--model", "capsnet"], "compact_capsnet or compact_cnn"),
        (["--model", "compact_cnn", "--decoder"], "Drop --decoder"),
        (["--fine-tune", 1], "--fine-tune needs --backbone"),
        (["--normal", "3"], "--normal needs --task anomaly"),
        (["--task", "anomaly", "--balance"], "--balance does not apply to --task anomaly"),
        (["--backbone", "VGG16", "--model", "deepcaps"], "compact_capsnet or compact_cnn"),
        (["--backbone", "VGG16", "--flip"], "need --fine-tune"),
        (["--backbone", "VGG16", "--recipe", "quick"], "photos on a backbone"),
        (["--patience", 2, "--validation-split", 0], "--patience needs validation images"),
        (["--from", "nowhere"], "'nowhere', not found"),
    ],
)
def test_flags_that_do_not_go_together(flags, message, capsys):
    assert train(*flags) == 1
    assert message in capsys.readouterr().err


@pytest.mark.release
def test_a_failed_export_keeps_the_trained_model(folder, monkeypatch, capsys):
    def fail(*args, **kwargs):
        raise kc.export.ExportError("no integer form")

    monkeypatch.setattr(kc.export, "to_tflite", fail)
    assert train("--data", folder, "--epochs", 1) == 1
    assert "no integer form" in capsys.readouterr().err
    assert keras.saving.load_model("runs/1/model.keras").output_shape == (None, 2)


def test_problems_are_found_before_training(folder, capsys):
    assert train("--model", "capsnet") == 1
    assert "at least 17x17" in capsys.readouterr().err
    assert train("--out", folder / "train-images-idx3-ubyte") == 1
    output = capsys.readouterr()
    assert "--out must be a folder" in output.err
    assert not output.out


def test_an_interrupted_run_leaves_no_empty_folder(folder, monkeypatch):
    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    monkeypatch.setattr(kc.models.CapsuleClassifier, "fit", interrupt)
    with pytest.raises(KeyboardInterrupt):
        train("--data", folder)
    assert not list(folder.parent.glob("runs/*"))


@pytest.mark.release
def test_poor_agreement_on_the_test_images_is_reported(folder, monkeypatch):
    monkeypatch.setattr(_results, "_POOR_AGREEMENT", 1.01)
    with pytest.warns(kc.export.ExportWarning, match="whole test split.*int16x8"):
        assert train("--data", folder, "--epochs", 8) == 0


@pytest.mark.release
@pytest.mark.parametrize("precision", offered.PRECISIONS)
def test_trains_on_two_replicas_in_every_precision(folder, precision, two_replicas):
    flags = ["--strategy", "mirrored", "--precision", precision, "--batch-size", 50]
    flags += ["--validation-split", 0.1, "--balance"]
    assert train("--data", folder, "--epochs", 8, *flags) == 0
    results = json.loads((folder.parent / "runs/1/results.json").read_text())
    assert (results["replicas"], results["steps_per_epoch"]) == (2, 2)
    assert (results["precision"], results["tflite_accuracy"]) == (precision, 1)


def test_a_bad_cluster_or_batch_size_leaves_no_folder(folder, monkeypatch, capsys):
    assert train("--strategy", "mirrored", "--batch-size", 7) == 1
    assert "--batch-size must be a multiple of the 2 replicas" in capsys.readouterr().err
    monkeypatch.setenv("TF_CONFIG", "{cluster}")
    assert train() == 1
    assert "TF_CONFIG must describe" in capsys.readouterr().err
    assert list(folder.parent.iterdir()) == [folder]


def test_version():
    assert run_python("-m", "keras_capsules", "--version").stdout.split()[-1] == kc.__version__


def test_the_launchers_choices_are_the_librarys():
    """It cannot import them, since that would load Keras."""
    assert tuple(each or "float32" for each in MODES) == offered.MODES
    assert set(offered.TASKS) < set(TASKS)
    assert set(_recipe.RECIPES) == {*offered.RECIPES, *_models.TASK_MODELS}
    assert {*_recipe.RECIPES["quick"], *_models.TASK_MODELS["segment"]} == set(offered.MODELS)
