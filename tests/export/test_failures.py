import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_capsules.export import ExportError, ExportWarning, to_tflite

X = np.random.default_rng(0).random((40, 4, 3), "float32")


def model_of(function):
    inputs = keras.Input((4, 3))
    return keras.Model(inputs, keras.layers.Flatten()(function(inputs)))


@pytest.fixture
def model():
    return model_of(keras.layers.Dense(2))


@pytest.fixture
def path(tmp_path):
    """A path with an earlier file, which the test must leave as it was."""
    path = tmp_path / "model.tflite"
    path.write_bytes(b"earlier")
    yield path
    assert path.read_bytes() == b"earlier"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("quantization", ["int8", "int16x8"])
def test_float_op_is_named(path, quantization):
    with pytest.raises(ExportError, match="SIN"):
        to_tflite(model_of(keras.ops.sin), path, quantization=quantization, calibration_data=X)


def test_op_without_a_builtin_is_named(path):
    with pytest.raises(ExportError, match="no TFLite builtin: Erfinv"):
        to_tflite(model_of(keras.layers.Lambda(tf.math.erfinv)), path)


def test_file_that_converts_but_does_not_run(path):
    model = model_of(lambda x: x / (1e-3 + 1000 * x * x))
    with pytest.raises(ExportError, match=r"(?s)fails in LiteRT.*DIV"):
        to_tflite(model, path, quantization="int8", calibration_data=X)


def test_model_that_gives_nan(model, path):
    model.set_weights([np.nan * each for each in model.get_weights()])
    with pytest.raises(ExportError, match="Keras model itself gives NaN"):
        to_tflite(model, path)


def test_failure_restores_mixed_precision(path):
    keras.config.set_dtype_policy("mixed_float16")
    model = model_of(keras.layers.Lambda(tf.math.erfinv))
    with pytest.raises(ExportError):
        to_tflite(model, path)
    assert model.layers[-1].compute_dtype == "float16"


def test_half_precision_weights(path):
    with pytest.raises(ExportError, match=r"needs float32 weights.*'float16'"):
        to_tflite(model_of(keras.layers.Dense(2, dtype="float16")), path)


@pytest.mark.parametrize("quantization", ["int8", "int16x8"])
@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, r"given when quantization=.*x_train\[:200\]"),
        (X[:0], "at least one sample"),
        ((each for each in []), "at least one sample"),
        (X[0], r"shape \(samples, 4, 3\)\. Received: shape \(4, 3\).*x\[None\]"),
        (X.reshape(40, 12), r"shape \(samples, 4, 3\)\. Received: shape \(40, 12\)"),
        ((X, np.zeros(40)), "without labels"),
        (np.where(np.arange(40)[:, None, None] == 7, np.nan, X), "NaN or infinity in sample 7"),
        ("images.npy", "an array of numbers"),
        ({"image": X}, "an array for each of the model's inputs"),
    ],
)
def test_bad_calibration_data(model, path, quantization, data, message):
    with pytest.raises(ValueError, match=f"`calibration_data` must .*{message}"):
        to_tflite(model, path, quantization=quantization, calibration_data=data)


@pytest.mark.parametrize(
    "options", [{"quantization": "int4"}, {"batch_size": 0}, {"min_agreement": 99}]
)
def test_bad_options(model, path, options):
    with pytest.raises(ValueError, match=f"`{next(iter(options))}` must be"):
        to_tflite(model, path, **options)


@pytest.mark.parametrize("model", ["model.keras", keras.Sequential([keras.layers.Dense(2)])])
def test_not_a_built_model(model, path):
    with pytest.raises(ValueError, match="`model` must be"):
        to_tflite(model, path)


def test_path_that_cannot_be_written(model, path):
    with pytest.raises(OSError, match="must name a file"):
        to_tflite(model, path.parent)
    with pytest.raises(OSError, match="Cannot write"):
        to_tflite(model, path / "model.tflite")


def test_poor_agreement_warns_and_still_writes(model, tmp_path):
    with pytest.warns(ExportWarning, match="poor agreement") as caught:
        report = to_tflite(
            model,
            tmp_path / "model.tflite",
            quantization="int8",
            calibration_data=X / 100,
            verification_data=X,
        )
    assert report.agreement < 0.9
    assert report.path.exists()
    assert caught.pop(ExportWarning).filename == __file__


@pytest.mark.filterwarnings("error::keras_capsules.export.ExportWarning")
def test_large_error_without_classes_warns_and_as_an_error_writes_nothing(path):
    model = keras.Sequential([keras.Input((4, 3)), keras.layers.Dense(2)])
    with pytest.raises(ExportWarning):
        to_tflite(model, path, quantization="int8", calibration_data=X / 100, verification_data=X)


def test_raw_pixels_for_a_float_input_get_a_warning(model, tmp_path):
    pixels = (255 * X).astype("uint8")
    with pytest.warns(ExportWarning, match="`calibration_data` holds raw uint8.*x / 255"):
        to_tflite(model, tmp_path / "model.tflite", calibration_data=pixels)


def test_fractions_for_an_integer_input(path):
    model = keras.Sequential([keras.Input((4, 3), dtype="uint8"), keras.layers.Rescaling(0.1)])
    with pytest.raises(ValueError, match="whole numbers that fit the model's uint8 input"):
        to_tflite(model, path, verification_data=X)
