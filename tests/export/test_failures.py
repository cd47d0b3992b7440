import keras
import numpy as np
import pytest

import keras_capsules as kc
from keras_capsules.export import ExportError, ExportWarning, to_tflite
from tests.support import tf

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
    model = model_of(lambda x: keras.ops.cumsum(x, 1))
    with pytest.raises(ExportError, match="no integer form: CUMSUM"):
        to_tflite(model, path, quantization=quantization, calibration_data=X)


def test_op_without_a_builtin_is_named(path):
    with pytest.raises(ExportError, match="no TFLite builtin: Erfinv"):
        to_tflite(model_of(keras.layers.Lambda(tf.math.erfinv)), path)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x / (x - 0.5), "DIV by a number that may be negative"),
        (lambda x: keras.layers.Embedding(2, 2)(x), "CAST.*float `Input` that should be int32"),
        (lambda x: keras.layers.GRU(2)(x), "loop, a branch.*unroll=True"),
        (lambda x: keras.ops.tanh(keras.ops.where(x > 0.5, x, np.inf) * x[:, :1]), "infinity"),
    ],
    ids=["division", "float_tokens", "loop", "infinity"],
)
def test_what_integers_cannot_do(path, function, message):
    with pytest.raises(ExportError, match=message):
        to_tflite(model_of(function), path, quantization="int8", calibration_data=X)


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
        (None, r"given when `quantization=.*x_train\[:200\]"),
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
    "options",
    [
        {"quantization": "int4"},
        {"batch_size": 0},
        {"min_agreement": 99},
        {"float_routing": True},
        {"class_names": "ab"},
        {"class_names": ["too", "few"]},
        {"input_scale": 0},
        {"input_offset": float("nan")},
    ],
)
def test_bad_options(model, path, options):
    with pytest.raises(ValueError, match=f"`{next(iter(options))}` must "):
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
    with pytest.warns(ExportWarning, match="poor agreement|another scale") as caught:
        report = to_tflite(
            model,
            tmp_path / "model.tflite",
            quantization="int8",
            calibration_data=X / 100,
            verification_data=X,
        )
    assert report.agreement < 0.9
    assert report.path.exists()
    assert [each.filename for each in caught] == [__file__] * 2


@pytest.mark.filterwarnings("error::keras_capsules.export.ExportWarning")
def test_large_error_without_classes_warns_and_as_an_error_writes_nothing(path):
    model = keras.Sequential([keras.Input((4, 3)), keras.layers.Dense(2)])
    with pytest.raises(ExportWarning, match="poor agreement"):
        to_tflite(model, path, quantization="int8", calibration_data=X / 5, verification_data=X)


@pytest.mark.parametrize(
    ("factor", "sign"), [(255, "gets 2.. times"), (1 / 255, "gets 0.00"), (0, "nothing but zeros")]
)
def test_calibration_data_on_another_scale_than_training(trained_model, digits, path, factor, sign):
    data = digits.x_train[:50] * factor
    with pytest.raises(ExportWarning, match=f"`calibration_data` .* another scale.*{sign}"):
        to_tflite(trained_model, path, quantization="int8", calibration_data=data)


def test_without_batch_statistics_the_pixel_range_tells(path):
    model = kc.models.capsnet((17, 17, 1), 3, filters=4, primary_capsules=2)
    data = np.full((2, 17, 17, 1), 200.0)
    with pytest.raises(ExportWarning, match=r"reaches 200.*`pixel_range`"):
        to_tflite(model, path, quantization="int8", calibration_data=data)


def test_a_small_output_is_judged_by_itself(path):
    inputs = keras.Input((4, 3))
    scores = keras.layers.Dense(2000, "sigmoid", bias_initializer=keras.initializers.Constant(-7))(
        inputs
    )
    model = keras.Model(inputs, {"large": 100 * inputs, "scores": scores})
    with pytest.raises(ExportWarning, match="'scores' is off by"):
        to_tflite(model, path, quantization="int8", calibration_data=X)


def test_export_inside_quantization_aware(model, path):
    with kc.export.quantization_aware(model), pytest.raises(ExportError, match="after the block"):
        to_tflite(model, path)


def test_raw_pixels_for_a_float_input_get_a_warning(model, tmp_path):
    pixels = (255 * X).astype("uint8")
    with pytest.warns(ExportWarning, match="`calibration_data` holds raw uint8.*x / 255"):
        to_tflite(model, tmp_path / "model.tflite", calibration_data=pixels)


def test_fractions_for_an_integer_input(path):
    model = keras.Sequential([keras.Input((4, 3), dtype="uint8"), keras.layers.Rescaling(0.1)])
    with pytest.raises(ValueError, match="whole numbers that fit the model's uint8 input"):
        to_tflite(model, path, verification_data=X)
