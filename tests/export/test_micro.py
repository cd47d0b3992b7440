import shutil
import subprocess

import keras
import numpy as np
import pytest

from keras_capsules.export import ExportError, TFLiteModel, to_c_header, to_tflite
from tests.support import assert_close_in_int8, run_python


@pytest.fixture(scope="module")
def file(trained_model, digits, tmp_path_factory):
    path = tmp_path_factory.mktemp("micro") / "model.tflite"
    to_tflite(trained_model, path, quantization="int8", calibration_data=digits.x_train[:200])
    return path


def test_int8_compact_capsnet_runs_in_tflite_micro(file, trained_model, digits):
    runtime = pytest.importorskip("tflite_micro").runtime
    micro = runtime.Interpreter.from_file(str(file), arena_size=64 * 1024)
    (scale_in, zero_in), (scale, zero) = (
        (each["quantization_parameters"]["scales"], each["quantization_parameters"]["zero_points"])
        for each in (micro.get_input_details(0), micro.get_output_details(0))
    )
    scores = []
    for image in digits.x_test:
        micro.set_input(np.round(image[None] / scale_in + zero_in).astype("int8"), 0)
        micro.invoke()
        scores.append((micro.get_output(0)[0].astype("float32") - zero) * scale)
    assert_close_in_int8(np.array(scores), TFLiteModel(file).predict(digits.x_test))
    assert_close_in_int8(np.array(scores), trained_model(digits.x_test))
    assert np.mean(np.argmax(scores, 1) == np.argmax(trained_model(digits.x_test), 1)) >= 0.99


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_the_header_compiles_to_the_file_and_registers_its_ops(file, tmp_path):
    methods = to_c_header(file, tmp_path / "digits.h", name="digits")
    assert {"AddBatchMatMul", "AddConv2D", "AddMul", "AddSoftmax"} <= set(methods)
    resolver = "".join(f"int {each}() {{ ++count; return 0; }}" for each in methods)
    (tmp_path / "main.cc").write_text(
        '#include <cstdio>\n#include "digits.h"\n'
        f"struct {{ unsigned count = 0; {resolver} }} resolver;\n"
        "int main() { fwrite(digits_data, 1, digits_size, stdout);"
        "return !digits_register_ops(resolver) || resolver.count != digits_op_count; }"
    )
    subprocess.run(["c++", "-Wall", "-Werror", "main.cc", "-o", "main"], cwd=tmp_path, check=True)
    assert subprocess.check_output(tmp_path / "main") == file.read_bytes()


@pytest.mark.parametrize(
    ("options", "obstacle"),
    [
        ({"quantization": "float16"}, "float16 weights"),
        ({"quantization": "dynamic_range"}, "int8 weights on float"),
        ({"quantization": "int16x8"}, "an integer SQRT"),
        ({"batch_size": None}, "a dynamic batch"),
    ],
)
@pytest.mark.filterwarnings("ignore:The TFLite file has poor agreement")
def test_what_micro_lacks_is_named(rng, tmp_path, options, obstacle):
    inputs = keras.Input((40,))
    model = keras.Model(inputs, keras.ops.sqrt(keras.layers.Dense(512, "softmax")(inputs)))
    data = rng.random((9, 40))
    to_tflite(model, tmp_path / "m.tflite", calibration_data=data, min_agreement=0, **options)
    with pytest.raises(ExportError, match=obstacle):
        to_c_header(tmp_path / "m.tflite", tmp_path / "m.h")
    assert not (tmp_path / "m.h").exists()


@pytest.mark.parametrize(("classes", "level"), [(4, "-64"), (600, "127")])
def test_equal_logits_do_not_abort_micro(tmp_path, classes, level):
    pytest.importorskip("tflite_micro")
    model = keras.Sequential(
        [keras.Input((2,)), keras.layers.Dense(classes, "softmax", False, "zeros")]
    )
    to_tflite(
        model,
        tmp_path / "m.tflite",
        quantization="int8",
        calibration_data=np.eye(2),
        min_agreement=0,
    )
    script = "from tflite_micro import runtime; m = runtime.Interpreter.from_file('m.tflite');"
    script += "m.invoke(); print(*m.get_output(0)[0])"
    assert run_python("-c", script, cwd=tmp_path).stdout.split() == [level] * classes


def test_a_softmax_over_many_classes_keeps_its_small_shares(rng, tmp_path):
    runtime = pytest.importorskip("tflite_micro").runtime
    model = keras.Sequential([keras.Input((200,)), keras.layers.Softmax()])
    x, path = rng.uniform(-1, 1, (20, 200)), tmp_path / "m.tflite"
    report = to_tflite(model, path, quantization="int8", calibration_data=x, min_agreement=0)
    # In steps of 1/256, it would be 40%.
    assert report.relative_error < 0.02
    assert "AddSoftmax" not in to_c_header(path, tmp_path / "m.h")

    micro = runtime.Interpreter.from_file(str(path), arena_size=2**16)
    ends = (micro.get_input_details(0), micro.get_output_details(0))
    first, last = (each["quantization_parameters"] for each in ends)
    micro.set_input(np.round(x[:1] / first["scales"] + first["zero_points"]).astype("int8"), 0)
    micro.invoke()
    found = (micro.get_output(0) * 1.0 - last["zero_points"]) * last["scales"]
    np.testing.assert_allclose(found, model(x[:1]), atol=2e-4)


def test_bad_arguments(file, tmp_path):
    with pytest.raises(ValueError, match="`name` must be a C identifier"):
        to_c_header(file, tmp_path / "m.h", name="a[1]; //")
    with pytest.raises(ValueError, match="`path` must be another file"):
        to_c_header(file, file)
