import keras
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import keras_capsules as kc
from keras_capsules.export import TFLiteModel, to_tflite
from tests.export.classifiers import BUILDERS, classifier
from tests.support import WORST_INT8_ERROR, assert_close, assert_close_in_int8, random_capsules

# The largest error allowed, and the largest size as a share of the float32 weights.
LIMITS = {
    None: (1e-5, 1.05),
    "float16": (3e-3, 0.55),
    "dynamic_range": (0.04, 0.3),
    "int8": (WORST_INT8_ERROR, 0.3),
    "int16x8": (0.06, 0.5),
}


def tensor_dtypes(path):
    details = Interpreter(model_path=str(path)).get_tensor_details()
    return {np.dtype(each["dtype"]).name for each in details if each["name"]}


@pytest.mark.parametrize("quantization", LIMITS)
def test_trained_model_in_every_mode(trained_model, digits, tmp_path, quantization):
    report = to_tflite(
        trained_model,
        tmp_path / "new" / "model.tflite",
        quantization=quantization,
        calibration_data=digits.x_train[:200],
        verification_data=digits.x_test,
    )
    expected = trained_model.predict(digits.x_test, verbose=0)
    scores = TFLiteModel(report.path).predict(digits.x_test)
    max_error, size_share = LIMITS[quantization]

    assert_close(scores, expected, atol=max_error)
    if quantization == "int8":
        assert_close_in_int8(scores, expected)
    assert report.agreement == np.mean(scores.argmax(-1) == expected.argmax(-1)) >= 0.99
    assert report.max_error == pytest.approx(np.abs(scores - expected).max(), abs=1e-5)
    assert report.mean_error == pytest.approx(np.abs(scores - expected).mean(), abs=1e-5)
    assert report.size_bytes == report.path.stat().st_size
    assert report.size_bytes < size_share * 4 * trained_model.count_params()
    assert (report.quantization, report.num_samples) == (quantization, 360)
    # In int8, three squashes and the length each take three more convolutions.
    assert report.ops["CONV_2D"] == (17 if quantization == "int8" else 5)
    assert "CUSTOM" not in report.ops
    assert f"{report.agreement:.2%}" in str(report)
    assert list(report.path.parent.iterdir()) == [report.path]
    has_float = any("float" in each for each in tensor_dtypes(report.path))
    assert has_float == (quantization not in ("int8", "int16x8"))


@pytest.mark.parametrize("quantization", ["int8", "int16x8"])
@pytest.mark.parametrize(
    "options",
    [
        {"share_weights": True, "use_bias": True, "bias_initializer": "random_normal"},
        {"routing": kc.routing.DynamicRouting(leaky=True, stop_gradient=True)},
        {"routing": kc.routing.DynamicRouting(1)},
    ],
    ids=["shared", "leaky", "one_pass"],
)
def test_layer_options_in_integer_files(rng, tmp_path, quantization, options):
    model = keras.Sequential([keras.Input((24, 4)), kc.CapsuleLayer(4, 8, **options)])
    report = to_tflite(
        model,
        tmp_path / "model.tflite",
        quantization=quantization,
        calibration_data=random_capsules(rng, (50, 24, 4)),
        batch_size=4,
    )
    assert report.mean_error < 0.01
    assert report.agreement is None


@pytest.mark.release
@pytest.mark.parametrize("quantization", ["float16", "dynamic_range"])
@pytest.mark.parametrize("name", BUILDERS)
@pytest.mark.filterwarnings("ignore::keras_capsules.export.ExportWarning")
def test_every_classifier_with_only_its_weights_quantized(tmp_path, name, quantization):
    model, x = classifier(name)
    # Untrained scores are nearly tied, so export's own verdict says little.
    options = {"quantization": quantization, "verification_data": x, "min_agreement": 0}
    report = to_tflite(model, tmp_path / "model.tflite", **options)
    found, expected = TFLiteModel(report.path).predict(x), model.predict(x, verbose=0)
    between_samples = np.abs(expected - expected[::-1]).mean()
    assert np.abs(found - expected).mean() < 0.3 * between_samples


@pytest.mark.parametrize("quantization", ["dynamic_range", "int8", "int16x8"])
def test_filters_that_all_get_the_same_scale(rng, tmp_path, quantization):
    # The converter quantizes only kernels of 1,024 weights or more.
    layers = [keras.layers.Conv2D(128, 3), keras.layers.DepthwiseConv2D(3), keras.layers.Dense(16)]
    model = keras.Sequential([keras.Input((5, 5, 2)), *layers])
    for layer in layers:
        layer.kernel.assign(rng.choice([-0.2, 0.2], layer.kernel.shape))
    x = rng.random((32, 5, 5, 2))
    report = to_tflite(
        model, tmp_path / "m.tflite", quantization=quantization, calibration_data=x, min_agreement=0
    )
    assert "int8" in tensor_dtypes(report.path)
    assert_close(TFLiteModel(report.path).predict(x), model(x), atol=0.1)


@pytest.mark.release
@pytest.mark.parametrize(
    ("policy", "quantization"), [("mixed_float16", "int8"), ("mixed_bfloat16", None)]
)
def test_mixed_precision_model(trained_model, digits, tmp_path, policy, quantization):
    keras.config.set_dtype_policy(policy)
    model = kc.models.compact_capsnet(digits.input_shape, 10)
    model.set_weights(trained_model.get_weights())
    x = digits.x_train[:100]
    before = model(x)
    report = to_tflite(model, tmp_path / "m.tflite", quantization=quantization, calibration_data=x)
    assert_close(TFLiteModel(report.path).predict(x), trained_model(x), LIMITS[quantization][0])
    assert_close(model(x), before, atol=0)
    assert {layer.dtype_policy.name for layer in model.encoder.layers[3:]} == {policy}


def test_the_decoder_stays_behind(tmp_path):
    model = kc.models.capsnet((17, 17, 1), 3, filters=4, primary_capsules=2)
    size = to_tflite(model, tmp_path / "model.tflite").size_bytes
    assert size < 4 * model.encoder.count_params() + 30_000 < model.decoder.count_params()


def test_a_subclassed_model_takes_its_shape_from_the_data(rng, tmp_path):
    class Lengths(keras.Model):
        def call(self, x):
            return kc.ops.length(x)

    model, x = Lengths(), random_capsules(rng, (5, 3, 4))
    model(x)
    with pytest.raises(ValueError, match="Pass samples as `verification_data`"):
        to_tflite(model, tmp_path / "model.tflite")
    report = to_tflite(model, tmp_path / "model.tflite", verification_data=x, min_agreement=0)
    assert_close(TFLiteModel(report.path).predict(x), np.full((5, 3), 0.5))


@pytest.mark.parametrize("names", [["input_0", "input_1"], ["words", "x"]])
def test_a_subclassed_model_takes_several_inputs_and_tokens(rng, tmp_path, names):
    class Sum(keras.Model):
        def call(self, inputs):
            words, x = keras.tree.flatten(inputs)
            return keras.ops.take(np.float32([0, 0.5, 1]), words) + x

    arrays = [rng.integers(3, size=(9, 1)), rng.random((9, 1))]
    named = dict(zip(names, arrays, strict=True))
    model, x = Sum(), named if "words" in names else arrays
    expected = model(x)
    report = to_tflite(model, tmp_path / "model.tflite", quantization="int8", calibration_data=x)
    assert_close(TFLiteModel(report.path).predict(named), expected, atol=0.02)


def test_float32_may_be_named_as_on_the_command_line(tmp_path):
    model = keras.Sequential([keras.Input((2, 3)), kc.layers.Squash()])
    report = to_tflite(model, tmp_path / "model.tflite", quantization="float32")
    assert report.quantization is None
    assert report.max_error < 1e-6
