"""Export from JAX and torch, through a child process, and with no TensorFlow at all."""

import json

import keras
import numpy as np
import pytest
from keras import ops

import keras_capsules as kc
from keras_capsules.export import ExportError
from tests.cli.commands import command, train
from tests.cli.conftest import folder  # noqa: F401
from tests.distribute.families import FAMILIES
from tests.models.tiny import X, tiny_classifier
from tests.support import BACKEND, assert_close, only_on

pytestmark = only_on("jax", "torch")


@pytest.fixture
def without_tensorflow(monkeypatch):
    for module in ("export._export", "cli._export", "cli._results", "cli._train"):
        monkeypatch.setattr(f"keras_capsules.{module}.has_tensorflow", lambda: False)


def test_own_layers_in_mixed_precision_reach_an_int8_file(tmp_path):
    gain = 2.0

    class Gain(keras.Layer):
        def call(self, x):
            return gain * x

    keras.config.set_dtype_policy("mixed_bfloat16")
    layers = [keras.Input((4, 4, 1)), Gain(), keras.layers.Dense(2, lambda x: ops.relu(x) + 1)]
    layers += [keras.layers.Lambda(lambda x: ops.abs(x) / gain)]
    layers += [kc.layers.PrimaryCapsule2D(2, 4, 3), kc.CapsuleLayer(3, 4)]
    model = kc.models.CapsuleClassifier(keras.Sequential(layers), class_names=list("abc"))
    options = {"quantization": "int8", "calibration_data": X, "float_routing": True}
    report = kc.export.to_tflite(model, tmp_path / "model.tflite", **options, min_agreement=0)
    assert report.float_ops
    assert "CONV_2D" not in report.float_ops
    file = kc.export.TFLiteModel(report.path)
    assert list(file.class_names) == list("abc")
    assert_close(file.predict(X), model.predict(X, verbose=0), atol=0.03)


@pytest.mark.release
@pytest.mark.parametrize(
    "name",
    [
        "group_capsnet",
        "matrix_capsnet",
        "TransformingAutoencoder",
        "StackedCapsuleAutoencoder",
        "VisualTextualSegmenter",
    ],
)
def test_every_other_kind_of_model_exports(name, tmp_path):
    case = FAMILIES[name]
    report = kc.export.to_tflite(
        case.new(), tmp_path / "a.tflite", verification_data=case.sample(3)
    )
    assert report.max_error < 1e-4


@pytest.mark.release
@pytest.mark.filterwarnings("ignore:The TFLite file has poor agreement")
def test_export_under_a_distribution(eight_devices, tmp_path):
    options = {"quantization": "int8", "calibration_data": X, "min_agreement": 0}
    local = tiny_classifier()
    expected = kc.export.to_tflite(local, tmp_path / "local.tflite", **options)
    keras.distribution.set_distribution(eight_devices)
    model = tiny_classifier()
    model.set_weights(local.get_weights())
    report = kc.export.to_tflite(model, tmp_path / "model.tflite", **options)
    assert report.max_error == pytest.approx(expected.max_error, abs=1e-5)
    assert_close(*(kc.export.TFLiteModel(x.path).predict(X) for x in (report, expected)), atol=0)


@pytest.mark.release
def test_a_layer_of_one_backend_is_named_and_an_earlier_file_stays(tmp_path):
    class Native(keras.Layer):
        def call(self, x):
            return x.clip(0, 1)

    (path := tmp_path / "model.tflite").write_bytes(b"earlier")
    with pytest.raises(ExportError, match=rf"Native.*from {BACKEND}.*`keras.ops` alone"):
        kc.export.to_tflite(keras.Sequential([keras.Input((2,)), Native()]), path)
    assert path.read_bytes() == b"earlier"


@pytest.mark.usefixtures("without_tensorflow")
def test_without_tensorflow_the_model_is_saved_and_no_file_replaced(tmp_path):
    model = tiny_classifier()
    (tmp_path / "model.keras").write_bytes(b"another")
    with pytest.raises(ExportError, match=r"pip install tensorflow-cpu.*model-1\.keras"):
        kc.export.to_tflite(model, tmp_path / "model.tflite")
    assert (tmp_path / "model.keras").read_bytes() == b"another"
    saved = keras.saving.load_model(tmp_path / "model-1.keras")
    assert_close(saved.get_weights(), model.get_weights(), atol=0)


@pytest.mark.release
def test_the_command_saves_without_tensorflow_and_exports_later(
    folder,  # noqa: F811
    without_tensorflow,
    monkeypatch,
    capsys,
):
    arguments, run = ["--data", folder, "--epochs", 8, "--out", "run"], folder.parent / "run"
    with pytest.warns(UserWarning, match="will end with a .keras file alone"):
        assert train(*arguments) == 1
    output = capsys.readouterr()
    assert output.out.splitlines()[0].endswith(f"with {BACKEND} on the CPU")
    assert "pip install tensorflow-cpu" in output.err
    assert "saved as 'run/model.keras', and its test accuracy is 100.00%" in output.err
    assert command("export", run) == 1
    assert command("evaluate", run, "--data", folder) == 0
    saved = keras.saving.load_model(run / "model.keras").get_weights()

    monkeypatch.undo()
    monkeypatch.chdir(folder.parent)
    assert train(*arguments) == 0
    assert "Resuming after epoch 8 of 8" in capsys.readouterr().out
    results = json.loads((run / "results.json").read_text())
    assert (results["backend"], results["tflite_accuracy"]) == (BACKEND, 1)
    assert np.array_equal(keras.saving.load_model(run / "model.keras").get_weights()[0], saved[0])
