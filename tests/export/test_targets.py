"""`to_tflite(..., target=...)`, with the real Vela and TFLite Micro."""

import importlib.metadata
import subprocess

import keras
import numpy as np
import pytest

import _keras_capsules_launcher as launcher
import keras_capsules as kc
from keras_capsules import cli
from keras_capsules.export import ExportError, TFLiteModel, to_c_header, to_tflite
from keras_capsules.export._targets.ethos_u import compile_for_npu
from keras_capsules.export._targets.micro import check_in_micro
from keras_capsules.export._targets.products import with_kernels_first, with_split_kernels
from keras_capsules.export._targets.target import checked_target
from keras_capsules.export._tflite.flatbuffer import numbered, read
from keras_capsules.export._tflite.tensor_values import runs
from tests.export.classifiers import BUILDERS, classifier
from tests.export.test_kit import export
from tests.support import slow

pytest.importorskip("ethosu")
pytest.importorskip("tflite_micro")
pytestmark = pytest.mark.filterwarnings("ignore:The TFLite file has poor agreement")


def int8(model, x, path, **options):
    return to_tflite(
        model, path, quantization="int8", calibration_data=x, min_agreement=0, **options
    )


def dense(children=4, parents=3):
    model = keras.Sequential([keras.Input((children, 8)), kc.CapsuleLayer(parents, 16, name="top")])
    return model, np.random.default_rng(0).normal(size=(9, children, 8))


@pytest.mark.parametrize(
    "name", [each if each in ("own_stack", "text") else slow(each) for each in BUILDERS]
)
def test_every_classifier_runs_on_the_npu_and_in_micro(tmp_path, name):
    model, x = classifier(name)
    report = int8(model, x, tmp_path / "m.tflite", target="ethos-u55")
    left = [each.name for each in report.target.cpu_ops]
    assert sorted(left) == (
        ["CAST", "GATHER", "LESS", "NOT_EQUAL", "SELECT_V2"] if name == "text" else []
    )

    content, (key,) = report.path.read_bytes(), TFLiteModel(report.path)._inputs
    in_litert = {"output_0": TFLiteModel(report.path).predict(x)}
    micro = checked_target("micro", None, "int8", 1)
    found, _ = check_in_micro(micro, read(content), content, tmp_path, {key: x}, in_litert)
    assert found.max_difference < 2.5 * report.max_error
    if name in ("matrix", "group"):
        u85 = checked_target("ethos-u85", None, "int8", 1)
        assert compile_for_npu(u85, read(content), tmp_path)[0].cpu_ops == ()


@pytest.mark.parametrize("name", [slow("segmenter"), slow("signals"), "padded signals"])
def test_the_default_segmenter_and_signal_model_run_on_the_npu(name, rng, tmp_path):
    if name == "segmenter":
        model, x = kc.models.capsule_segmenter((64, 64, 3), 3), rng.random((8, 64, 64, 3))
    else:
        model = kc.models.signal_capsnet((100, 6), 4, mask_zero=name != "signals")
        model.adapt(x := rng.standard_normal((8, 100, 6)))
        x[:4, 60:] = 0
    assert int8(model, x, tmp_path / "m.tflite", target="ethos-u55").target.cpu_ops == ()


@pytest.mark.parametrize(
    ("target", "npu"),
    [
        ("Ethos-U85", "ethos-u85-256"),
        slow("ethos-u65", "ethos-u65-256"),
        slow("ethos-u55-64", "ethos-u55-64"),
    ],
)
def test_the_compiled_file_lies_beside_the_plain_one(tmp_path, target, npu):
    report = int8(*dense(), tmp_path / "m.tflite", target=target)
    found = report.target
    assert sorted(tmp_path.iterdir()) == [tmp_path / f"m.{target.lower()}.tflite", report.path]
    assert (found.name, found.size_bytes, found.cpu_ops) == (npu, found.path.stat().st_size, ())
    assert f"estimated: {found.cycles:,} NPU cycles" in str(report)
    assert to_c_header(found.path, tmp_path / "m.h") == ["AddEthosU"]
    with pytest.raises(ValueError, match="runs only on that NPU"):
        TFLiteModel(found.path)


def test_ops_on_the_cpu_come_with_their_layer_and_reason(tmp_path):
    model = keras.Sequential(
        [
            keras.Input((2, 2, 1)),
            keras.layers.Conv2D(2, 1),
            keras.layers.Resizing(6, 6, name="zoom"),
        ]
    )
    report = int8(
        model,
        np.random.default_rng(0).random((9, 2, 2, 1)),
        tmp_path / "m.tflite",
        target="ethos-u55",
    )
    ((name, layer, reason),) = report.target.cpu_ops
    assert (name, layer) == ("RESIZE_BILINEAR", "zoom")
    assert "no reason" not in reason
    assert f"1 RESIZE_BILINEAR in 'zoom': {reason}" in str(report)


def test_means_stay_on_the_npu(rng, tmp_path):
    inputs = keras.Input((70, 64, 4))
    rows = keras.layers.Reshape((-1, 4))(inputs)
    outputs = [keras.layers.GlobalAveragePooling1D()(rows), keras.ops.mean(inputs, (1, 3))]
    x = (
        rng.normal(size=(9, 70, 64, 4))
        + rng.normal(size=(9, 1, 64, 1))
        + rng.normal(size=(9, 1, 1, 4))
    )
    report = int8(keras.Model(inputs, outputs), x, tmp_path / "m.tflite", target="ethos-u55")
    assert report.target.cpu_ops == ()
    assert report.relative_error < 0.02


def test_a_compiled_file_of_an_earlier_model_is_named(tmp_path):
    model, x = dense()
    int8(model, x, tmp_path / "m.tflite")
    (tmp_path / "m.ethos-u55.tflite").touch()
    int8(model, x, tmp_path / "m.tflite")
    with pytest.warns(
        kc.export.ExportWarning, match=r"not what was compiled from it: .*m.ethos-u55"
    ):
        int8(model, 2 * x, tmp_path / "m.tflite")


def test_micro_gives_the_smallest_arena_and_a_header(tmp_path):
    from tflite_micro import runtime

    report = int8(*dense(), tmp_path / "m.tflite", target="micro", batch_size=2)
    to_c_header(report.path, tmp_path / "m.h")
    assert report.target.path.read_text() == (tmp_path / "m.h").read_text()
    arena = report.target.memory_bytes
    runtime.Interpreter.from_file(str(report.path), arena_size=arena)
    with pytest.raises(RuntimeError, match="failed to allocate"):
        runtime.Interpreter.from_file(str(report.path), arena_size=arena - 1024)


def test_a_large_kernel_is_split_to_fit_the_memory(tmp_path):
    model, x = dense(72, 20)
    report = int8(model, x, tmp_path / "m.tflite", target="ethos-u55", max_memory=175_000)
    assert report.target.memory_bytes <= 175_000 < model.count_params()

    plain = read(report.path.read_bytes()).graph
    other = with_kernels_first(with_split_kernels(plain, 4))
    assert len(other.ops) > len(plain.ops) + 4
    outputs = [
        [
            each.get_tensor(numbered(graph)[graph.outputs["output_0"]])
            for each in runs(graph, {"input_0": x})
        ]
        for graph in (plain, other)
    ]
    np.testing.assert_array_equal(*outputs)


def top_two():
    pick = keras.layers.Lambda(lambda x: keras.ops.top_k(x, 2)[0], name="top")
    return keras.Sequential([keras.Input((4,)), keras.layers.Dense(5), pick]), np.eye(4)


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (top_two, {"target": "micro"}, "cannot run the op TOPK_V2 in the layer 'top'"),
        (top_two, {"target": "ethos-u55"}, "Neither the NPU nor .* TOPK_V2 in the layer 'top'"),
        (dense, {"target": "micro", "max_memory": 999}, "allows 999.*in the layer 'top'"),
        slow(dense, {"target": "ethos-u55", "max_memory": 99}, "allows 99.*in the layer 'top'"),
        slow(dense, {"target": "ethos-u55", "quantization": "int16x8"}, "in the layer 'top'.*int8"),
    ],
)
def test_a_refusal_names_the_layer_and_keeps_earlier_files(tmp_path, make, options, message):
    earlier = [tmp_path / each for each in ("m.ethos-u55.tflite", "m.micro.h", "m.tflite")]
    for each in earlier:
        each.write_text("earlier")
    model, x = make()
    with pytest.raises(ExportError, match=message):
        to_tflite(model, earlier[2], calibration_data=x, **{"quantization": "int8", **options})
    assert {x: x.read_text() for x in tmp_path.iterdir()} == dict.fromkeys(earlier, "earlier")


def test_a_crash_of_the_tool_is_an_error(tmp_path, monkeypatch):
    run = subprocess.run

    def without_the_file(command, **options):
        return run([each.replace("model.tflite", "gone.tflite") for each in command], **options)

    monkeypatch.setattr(subprocess, "run", without_the_file)
    with pytest.raises(ExportError, match=r"(?s)Vela failed.*gone\.tflite"):
        int8(*dense(), tmp_path / "m.tflite", target="ethos-u55")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "edgetpu"}, "`target` must be one of .*ethos-u55-256"),
        ({"target": "ethos-u55-512"}, r"ethos-u55: \[32, 64, 128, 256\]"),
        ({"target": "ethos-u55"}, "must come with `quantization='int8'`.*Received: float32"),
        ({"target": "micro", "quantization": "float16"}, "Received: float16"),
        ({"target": "micro", "batch_size": None}, "a fixed `batch_size`"),
        ({"target": "micro", "max_memory": "256K"}, "`max_memory` must be a positive integer"),
        ({"max_memory": 1000}, "`max_memory` must be given with `target`"),
    ],
)
def test_bad_arguments(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        to_tflite(dense()[0], tmp_path / "m.tflite", **options)


@pytest.mark.parametrize(("target", "extra"), [("micro", "micro"), ("ethos-u65", "ethos-u")])
def test_a_missing_tool_is_named(tmp_path, monkeypatch, target, extra):
    def version(name):
        raise importlib.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(importlib.metadata, "version", version)
    with pytest.raises(ExportError, match=rf'pip install "keras-capsules\[{extra}\]"'):
        int8(*dense(), tmp_path / "m.tflite", target=target)


def test_the_command(trained_model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    trained_model.save("m.keras")
    flags = ["--quantization", "int8", "--data", "digits", "--target", "ethos-u55", "--pixel-input"]
    assert export("m.keras", *flags, "--c-header", "m.h") == 0
    assert "ops on the CPU: 0" in capsys.readouterr().out
    assert "AddEthosU" in (tmp_path / "m.h").read_text()
    predict = launcher.build_parser().parse_args(["predict", "m.tflite", ".", "--input-scale", "1"])
    assert cli.run(predict) == 1
    assert "scales them itself. Leave out --input-scale" in capsys.readouterr().err
    (tmp_path / "m.tflite").unlink()
    assert export("m.keras", *flags) == 1
    assert "'m.ethos-u55.tflite' exists" in capsys.readouterr().err
    assert export("m.keras", "--target", "ethos-u85") == 1
    assert "--target ethos-u85 must come with --quantization int8" in capsys.readouterr().err
