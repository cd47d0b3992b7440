"""The int8 forms of squashes, lengths, quotients and masks, also far outside their calibration."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_capsules as kc
from keras_capsules.export import TFLiteModel, to_tflite
from keras_capsules.export._tflite.quantizer.knots import fit_knots
from tests.export.classifiers import own_squash
from tests.support import assert_close, random_capsules, slow

pytestmark = pytest.mark.filterwarnings("ignore:The TFLite file has poor agreement")

# What Ethos-U55, XNNPACK and TFLite Micro all have in int8.
PORTABLE = {"CONV_2D", "MUL", "ADD", "SUB", "RESHAPE", "TRANSPOSE", "QUANTIZE"}
OF_VECTORS = {
    "squash": kc.ops.squash,
    "exponential": kc.ops.exponential_squash,
    "own": lambda x: layers.Activation(own_squash)(x),
    "unit": lambda x: layers.UnitNormalization()(x),
    "along_another_axis": lambda x: ops.swapaxes(kc.ops.squash(ops.swapaxes(x, 1, 2), 1), 1, 2),
}


def exported(functions, x, path, **options):
    inputs = keras.Input(x.shape[1:], dtype=x.dtype.name)
    model = keras.Model(inputs, {name: each(inputs) for name, each in functions.items()})
    report = to_tflite(
        model,
        path / "m.tflite",
        quantization="int8",
        calibration_data=x,
        min_agreement=0,
        **options,
    )
    return model, TFLiteModel(report.path), report


def as_the_file_sees(runner, x):
    ((scale, zero_point),) = (each["quantization"] for each in runner._inputs.values())
    return ((np.round(x / scale) + zero_point).clip(-128, 127) - zero_point) * scale


@pytest.mark.parametrize(("dim", "longest"), [(8, 3), (16, 60), slow(2, 0.2), slow(40, 3)])
def test_vectors_of_every_length(rng, tmp_path, dim, longest):
    usual = random_capsules(rng, (50, 6, dim), longest * rng.uniform(0.5, 1, (50, 6, 1)))
    lengths = {"length": kc.ops.length, "score": lambda x: kc.ops.length(kc.ops.squash(x))}
    model, runner, report = exported(OF_VECTORS | lengths, usual.astype("float32"), tmp_path)
    assert set(report.ops) <= PORTABLE

    # From a thousandth of the usual length to a hundred times it.
    x = random_capsules(rng, (300, 6, dim), longest * np.geomspace(1e-3, 100, 300)[:, None, None])
    found, expected = runner.predict(x), model.predict(as_the_file_sees(runner, x), verbose=0)
    for name, details in runner._outputs.items():
        scale, zero_point = details["quantization"]
        within_range = expected[name].clip(scale * (-128 - zero_point), scale * (127 - zero_point))
        levels = np.abs(found[name] - within_range) / scale
        assert levels.mean() < 1.5, name
        assert levels.max() < 12, name
    for name in OF_VECTORS:
        assert np.linalg.norm(found[name], axis=-1).max() < 1.15, name
        assert not found[name][0].any(), name


def test_functions_of_one_number_are_rounded_once(rng, tmp_path):
    functions = {
        "softplus": lambda x: ops.log(1 + ops.exp(x)),
        "bell": lambda x: 1 / (1 + x * x),
        "root": lambda x: ops.sqrt(ops.abs(x)),
        "wave": lambda x: ops.sin(2 * x),
        "power": lambda x: ops.power(ops.abs(x), 1.7),
    }
    x = rng.uniform(-4, 4, (100, 10)).astype("float32")
    model, runner, report = exported(functions, x, tmp_path)
    assert set(report.ops) == {"CONV_2D", "RESHAPE"}
    found, expected = runner.predict(x), model.predict(as_the_file_sees(runner, x), verbose=0)
    for name, details in runner._outputs.items():
        assert_close(found[name], expected[name], atol=2 * details["quantization"][0])


def test_a_quotient_with_a_divisor_of_any_size(rng, tmp_path):
    x = (rng.uniform(size=(200, 8)) * np.geomspace(0.05, 1, 200)[:, None]).astype("float32")
    functions = {"shares": lambda x: x / (ops.sum(x, 1, keepdims=True) + 1e-7)}
    model, runner, report = exported(functions, x, tmp_path)
    assert set(report.ops) <= PORTABLE
    expected = model.predict(as_the_file_sees(runner, x), verbose=0)["shares"]
    assert_close(runner.predict(x), expected, atol=0.015)


def test_masks_stay_exactly_zero_or_one(rng, tmp_path):
    x = rng.integers(-3, 4, (60, 4, 6)).astype("float32")
    masks = {
        "above": lambda x: x > 0,
        "above_a_value": lambda x: x > 1,
        "not_padding": lambda x: ops.not_equal(x, -1),
        "both": lambda x: ops.logical_and(x > -2.5, ops.logical_not(ops.flip(x, 2) > 0.5)),
        "any": lambda x: ops.tile(ops.any(x > 2.5, 2, keepdims=True), (1, 1, 6)),
    }
    functions = {key: lambda x, f=f: ops.cast(f(x), "float32") for key, f in masks.items()}
    functions["chosen"] = lambda x: ops.where(masks["any"](x), x, -x)
    model, runner, report = exported(functions, x, tmp_path)
    assert not {"GREATER", "SELECT", "SELECT_V2", "CAST", "TILE"} & set(report.ops)
    found, expected = runner.predict(x), model.predict(x, verbose=0)
    assert_close(found.pop("chosen"), expected.pop("chosen"), atol=0.03)
    assert_close(found, expected, atol=1e-6)


def test_a_relu_after_a_normalisation_survives_a_wider_range(rng, tmp_path):
    def joined(x):
        return ops.concatenate([layers.ReLU()(layers.UnitNormalization()(x)), x], 1)

    x = rng.normal(size=(40, 8)).astype("float32")
    _, runner, report = exported({"joined": joined}, x, tmp_path)
    assert runner.predict(x)[:, :8].min() == 0
    assert report.max_error < 0.05


def test_a_variance_that_rounds_to_zero_misses_the_pole(rng, tmp_path):
    x = rng.normal(size=(48, 60, 16)) * np.exp(0.7 * rng.normal(size=(48, 60, 1)))
    *_, report = exported({"y": layers.LayerNormalization()}, x.astype("float32"), tmp_path)
    # At the pole, the error would be about twice the spread.
    assert report.relative_error < 0.5


@pytest.mark.parametrize("steps", [9, 150])
def test_padding_that_calibration_never_saw(rng, tmp_path, steps):
    model = keras.Sequential(
        [
            keras.Input((steps,), dtype="int32"),
            layers.Embedding(9, 8, keras.initializers.RandomNormal(0, 1), mask_zero=True),
            kc.layers.PrimaryCapsule1D(2, 4, 3, strides=3, padding="same"),
        ]
    )
    tokens, places = rng.integers(1, 9, (40, steps), "int32"), np.arange(steps)
    # Calibration has only short sentences that start at the first step.
    options = {"quantization": "int8", "calibration_data": tokens * (places < 8)}
    runner = TFLiteModel(to_tflite(model, tmp_path / "m.tflite", min_agreement=0, **options).path)
    starts, stops = np.sort(rng.integers(steps + 1, size=(2, 40, 1)), 0)
    x = tokens * (starts <= places) * (places < stops) * (rng.random(tokens.shape) > 0.2)
    found, expected = runner.predict(x), model.predict(x, verbose=0)
    assert not found[expected == 0].any()
    assert np.abs(found - expected).mean() < 0.005
    assert_close(found, expected, atol=0.15)


def test_a_faint_channel_survives_until_its_batch_normalisation(rng, tmp_path):
    convolution, normalization = layers.Conv1D(2, 1, activation="relu"), layers.BatchNormalization()
    x = rng.uniform(size=(40, 5, 1)).astype("float32")
    model = keras.Sequential([keras.Input((5, 1)), convolution, normalization])
    convolution.set_weights([np.array([[[100, 0.1]]]), np.zeros(2)])
    normalization.set_weights([np.array([1, -1]), np.zeros(2), np.zeros(2), np.array([1e4, 0.01])])
    report = to_tflite(model, tmp_path / "m.tflite", quantization="int8", calibration_data=x)
    # Rounded ahead of the normalisation, the second channel would be off by 1.
    assert report.max_error < 0.02


def test_knots_go_where_the_function_bends():
    arguments = np.arange(100.0)
    values = np.maximum(arguments - 30, 0)[None]
    knots, fitted = fit_knots(arguments, values, np.ones_like(values), 16)
    assert knots.tolist() == [0, 30, 99]
    assert_close(fitted, np.array([[0, 0, 69]]))


@pytest.mark.parametrize("dim", [384, slow(128), slow(784)])
def test_the_many_small_components_of_a_long_vector_count(dim, rng, tmp_path):
    x = rng.standard_t(4, (60, 20, dim)).clip(-40, 40).astype("float32")
    model = keras.Sequential([keras.Input(x.shape[1:]), kc.layers.CapsuleActivation()])
    report = to_tflite(
        model, tmp_path / "m.tflite", quantization="int8", calibration_data=x, min_agreement=0
    )
    ratios = TFLiteModel(report.path).predict(x) / np.linalg.norm(x, axis=-1)
    assert np.median(ratios) == pytest.approx(1, abs=0.06)
