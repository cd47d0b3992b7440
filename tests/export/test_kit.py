"""`keras-capsules export`, and the scripts in export/."""

import json
import zipfile

import keras
import numpy as np
import pytest
from PIL import Image

import _keras_capsules_launcher as launcher
from keras_capsules import cli
from keras_capsules.export import TFLiteModel, to_tflite
from keras_capsules.models import CapsuleClassifier
from tests.support import ROOT, needs_tensorflow, run_python

NAMES = [f"digit {each}" for each in range(10)]
WITHOUT_TENSORFLOW = """
import runpy, sys
sys.modules.update(tensorflow=None, keras=None, keras_capsules=None)
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


def export(*arguments):
    return cli.run(launcher.build_parser().parse_args(["export", *map(str, arguments)]))


def infer(*arguments, status=0):
    return run_python("-c", WITHOUT_TENSORFLOW, ROOT / "export/infer.py", *arguments, status=status)


@pytest.fixture
def run(trained_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    CapsuleClassifier(trained_model.encoder, class_names=NAMES).save("model.keras")
    (tmp_path / "results.json").write_text(json.dumps({"data_checksum": "0"}))
    return tmp_path


@pytest.mark.release
@needs_tensorflow
def test_convert_then_infer_without_tensorflow(run, digits):
    arguments = [".", "--quantization", "int8", "--data", "digits", "--c-header", "model.h"]
    assert "samples: agreement" in run_python(ROOT / "export/convert.py", *arguments).stdout
    assert "AddConv2D" in (run / "model.h").read_text()

    pixels = np.round(digits.x_test[0, :, :, 0] * 255).astype("uint8")
    Image.fromarray(pixels).save("grey.png")
    Image.fromarray(pixels).convert("RGB").save("colour.bmp")
    Image.fromarray(pixels.astype("uint16") * 257).save("deep.png")
    scores = TFLiteModel("model.tflite").predict(pixels[None] / 255)
    files = ["grey.png", "colour.bmp", "deep.png"]
    assert infer("model.tflite", *files).stdout.splitlines() == [
        f"{each}\t{NAMES[digits.y_test[0]]}\t{scores.max():.2f}" for each in files
    ]
    assert "cannot identify image" in infer("model.tflite", "model.h", status=1).stderr
    assert "not a complete TFLite" in infer("model.h", "grey.png", status=1).stderr


def test_infer_does_not_guess_the_scale(trained_model, run):
    to_tflite(trained_model, "model.tflite")
    assert "--input-scale" in infer("model.tflite", "image.png", status=1).stderr


def test_flags_reach_the_file(run, digits, capsys):
    np.savez("inputs.npz", image=digits.x_train[:100])
    mode = ["--quantization", "int16x8", "--float-routing", "--batch-size", "dynamic"]
    description = ["--class-names", *"abcdefghij", "--input-scale", 0.5, "--input-offset", -1]
    assert export("model.keras", "out/m.tflite", "--data", "inputs.npz", *mode, *description) == 0
    assert "in float: class_capsules" in capsys.readouterr().out
    found = TFLiteModel("out/m.tflite")
    assert (found.class_names[1], found.input_scale, found.input_offset) == ("b", 0.5, -1)
    assert found._inputs["image"]["shape_signature"][0] == -1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.keras"], "not found"),
        (["cut.keras"], "not a complete .keras file"),
        (["foreign.keras"], "not a complete .keras file"),
        (["model.keras", "model.keras", "--overwrite"], "would replace the model"),
        (["model.keras", "results.json"], "pass --overwrite"),
        (["model.keras", "results.json/model.tflite"], "Cannot write"),
        (["model.keras", "--c-header", "results.json/model.h"], "Cannot write"),
        (["model.keras", "--c-header", "model.tflite"], "another file than the output"),
        (["model.keras", "--c-header", "m.h", "--quantization", "float16"], "float32 or int8"),
        (["model.keras", "--class-names", "one"], "--class-names must name each of the model's 10"),
        (["model.keras", "--data", "empty.npy"], "--data must hold at least one sample"),
        (["model.keras", "--data", "text.npy"], "does not read as a NumPy file"),
    ],
)
def test_bad_input_writes_nothing(run, arguments, message, capsys):
    (run / "cut.keras").write_bytes((run / "model.keras").read_bytes()[:-100])
    with zipfile.ZipFile("foreign.keras", "w") as archive:
        archive.writestr("notes.txt", "")
    np.save("empty.npy", np.zeros((0, 8, 8, 1)))
    (run / "text.npy").write_text("1, 2, 3")
    before = {path: path.read_bytes() for path in run.iterdir()}
    assert export(*arguments) == 1
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in run.iterdir()} == before


def test_a_data_set_is_calibrated_on_the_stated_scale(run, digits):
    keras.Sequential([keras.Input((8, 8, 1)), keras.layers.Rescaling(0.5)]).save("raw.keras")
    scale = ["--input-scale", 1, "--input-offset", -128]
    assert export("raw.keras", "--quantization", "int8", "--data", "digits", *scale) == 0
    x = digits.x_test * 255 - 128
    assert np.abs(TFLiteModel("raw.tflite").predict(x) - x / 2).max() < 0.6


def test_integer_modes_ask_for_data_at_once():
    arguments = [ROOT / "export/convert.py", "model.keras", "--quantization", "int8"]
    assert "needs --data" in run_python(*arguments, status=2).stderr


@pytest.mark.release
def test_compare(run):
    printed = run_python(ROOT / "export/compare.py", "model.keras", "--data", "digits").stdout
    rows = {line[:20].strip(): line[20:].split() for line in printed.splitlines()[1:]}
    assert len(rows) == 7
    assert rows["float32"][1:3] == ["100.00%", *rows["Keras"]]
    assert int(rows["int8"][0].replace(",", "")) < int(rows["float16"][0].replace(",", ""))


def test_checking_a_device(trained_model, digits, tmp_path):
    options = {"quantization": "int8", "calibration_data": digits.x_train[:200]}
    to_tflite(
        trained_model, tmp_path / "m.tflite", input_scale=1 / 255, pixel_input=True, **options
    )
    pixels = np.round(255 * digits.x_test[:3, :, :, 0]).astype("uint8")
    for number, each in enumerate(pixels):
        Image.fromarray(each).save(tmp_path / f"{number}.png")

    def check(step, *images, status=0):
        script = ROOT / "export/check_device.py"
        return run_python(script, step, "m.tflite", *images, cwd=tmp_path, status=status)

    check("prepare", "0.png", "1.png", "2.png")
    assert (tmp_path / "inputs.bin").read_bytes() == pixels.tobytes()
    check("run")
    assert "3 of 3 top classes agree\n100.0% of scores" in check("compare").stdout
    outputs = (tmp_path / "outputs.bin").read_bytes()
    (tmp_path / "outputs.bin").write_bytes(outputs[10:] + outputs[:10])
    assert "more than the tolerance" in check("compare", status=1).stderr
    (tmp_path / "outputs.bin").write_bytes(outputs[:20])
    assert "has 3 samples, and 'outputs.bin' has 2" in check("compare", status=1).stderr
