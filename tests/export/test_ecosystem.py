"""What other tools read from a file: names, op versions, labels, and pixels as bytes."""

import zipfile

import keras
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

import keras_capsules as kc
from keras_capsules.export import TFLiteModel, to_tflite
from keras_capsules.export._tflite.flatbuffer import read, read_metadata
from tests.export.classifiers import classifier
from tests.support import assert_close, needs_tensorflow, slow, tf

pytestmark = pytest.mark.filterwarnings("ignore:The TFLite file has poor agreement")
PIXELS = np.random.default_rng(0).integers(256, size=(30, 4, 4, 3), dtype="uint8")


@pytest.fixture
def model():
    layers = [keras.layers.Conv2D(3, 4, name="scores"), keras.layers.Flatten()]
    return keras.Sequential([keras.Input((4, 4, 3), name="image"), *layers])


def versions_in(content):
    stored = schema.ModelT.InitFromPackedBuf(content, 0)
    # An op may be listed in several versions, of which this keeps the highest.
    ops = dict(sorted((each.builtinCode, each.version) for each in stored.operatorCodes))
    return ops, read_metadata(content)["min_runtime_version"].rstrip(b"\0").decode()


@needs_tensorflow
@pytest.mark.parametrize("name", ["volume", slow("text"), slow("matrix"), slow("group")])
def test_names_and_versions(tmp_path, name):
    from tensorflow.lite.python.convert import mlir_sparsify

    model, x = classifier(name)
    options = {"quantization": "int8", "calibration_data": x, "min_agreement": 0}
    report = to_tflite(model, tmp_path / "m.tflite", **options)
    (graph,) = schema.ModelT.InitFromPackedBuf(content := report.path.read_bytes(), 0).subgraphs
    names = [each.name.decode() for each in graph.tensors]
    assert all(names)
    assert len(set(names)) == len(names)
    assert sum(op.layer is None for op in read(content).ops) == 1

    # This reads a file and writes it anew, with the versions that TensorFlow finds for it.
    (ours, oldest), (theirs, their_oldest) = map(versions_in, (content, mlir_sparsify(content)))
    # Version 8 is for a kernel that this tool has just made sparse.
    if theirs.get(schema.BuiltinOperator.FULLY_CONNECTED) == 8:
        del theirs[schema.BuiltinOperator.FULLY_CONNECTED]
    assert len(ours.keys() & theirs.keys()) > 8
    assert {op: ours[op] for op in ours if op in theirs} == {
        op: theirs[op] for op in ours if op in theirs
    }
    assert oldest == report.min_runtime_version == "2.9.0"
    # TensorFlow 2.19's rewrite leaves the runtime's version blank.
    assert their_oldest == ("" if tf.__version__.startswith("2.19.") else oldest)
    assert "for TensorFlow Lite 2.9 or later" in str(report)


def test_an_int16_root_needs_a_new_runtime(tmp_path):
    model = keras.Sequential([keras.Input((2, 4)), kc.layers.Squash()])
    x = np.random.default_rng(0).normal(size=(9, 2, 4))
    report = to_tflite(model, tmp_path / "m.tflite", quantization="int16x8", calibration_data=x)
    assert "for LiteRT 2.1 or later" in str(report)


def test_labels_are_attached_one_to_a_line(model, tmp_path):
    names = ["café", "two\nlines", "=SUM(A1)"]
    path = to_tflite(model, tmp_path / "m.tflite", class_names=names).path
    assert zipfile.ZipFile(path).read("labels.txt").decode() == "café\ntwo lines\n=SUM(A1)\n"
    assert read_metadata(path.read_bytes())["TFLITE_METADATA"][4:8] == b"M001"
    assert TFLiteModel(path).class_names == names
    assert not zipfile.is_zipfile(to_tflite(model, path).path)


@pytest.mark.parametrize(
    ("quantization", "offset", "atol"),
    [
        (None, -1, 1e-5),
        ("int8", 0, 0.03),
        ("int8", -1, 0.03),
        ("int16x8", -1, 0.02),
        slow(None, 0, 1e-5),
    ],
)
def test_pixel_input(model, tmp_path, quantization, offset, atol):
    scale = 1 / 127.5 if offset else 1 / 255
    x = (PIXELS * scale + offset).astype("float32")
    report = to_tflite(
        model,
        tmp_path / "m.tflite",
        quantization=quantization,
        calibration_data=x if quantization else None,
        input_scale=scale,
        input_offset=offset,
        pixel_input=True,
    )
    assert report.max_error < atol
    runner = TFLiteModel(report.path)
    assert (runner.input_scale, runner.input_offset) == (1, 0)
    assert_close(runner.predict(PIXELS), model(x), atol)
    (output,) = Interpreter(str(report.path)).get_signature_runner()(image=PIXELS[:1]).values()
    assert output.dtype == {None: "float32", "int8": "uint8", "int16x8": "int16"}[quantization]
    with pytest.warns(UserWarning, match="takes raw pixels from 0 to 255"):
        runner.predict(x)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "`input_scale` must be given with `pixel_input=True`"),
        ({"input_scale": 1 / 255, "verification_data": PIXELS * 1.0}, "pixels from 0 to 6.5"),
        ({"input_scale": 1, "verification_data": PIXELS / 255}, "pixels from 0 to 1\\."),
    ],
)
def test_pixel_input_refuses_another_scale(model, tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        to_tflite(model, tmp_path / "m.tflite", pixel_input=True, **options)


def test_narrow_float_votes_avoid_the_product_that_tflite_2_17_gets_wrong(tmp_path):
    model = keras.Sequential([keras.Input((18, 8)), kc.CapsuleLayer(10, 4)])
    report = to_tflite(model, tmp_path / "m.tflite")
    products = [op for op in read(report.path.read_bytes()).ops if op.name == "BATCH_MATMUL"]
    assert {op.outputs[0].shape[-1] for op in products} == {1, 40}
    assert report.max_error < 1e-4
