"""Rewriting a graph keeps its function."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_capsules as kc
from keras_capsules.export import TFLiteModel, to_tflite
from tests.support import WORST_INT8_ERROR, assert_close, slow


def test_3d_convolutions_become_2d_ones(rng, tmp_path):
    inputs = keras.Input((4, 5, 3, 2))
    bias = {"bias_initializer": "random_normal"}
    convolutions = [
        layers.Conv3D(3, (2, 3, 2), (2, 1, 1), "same", activation="relu", **bias),
        layers.Conv3D(2, 2, dilation_rate=(2, 2, 1)),
        layers.Conv3DTranspose(3, 3, 2, "same", activation="relu", **bias),
        layers.Conv3DTranspose(2, (4, 2, 3), (3, 1, 2), "valid"),
        layers.Conv3DTranspose(2, (1, 3, 3), (2, 1, 1), "same", use_bias=False),
        layers.Conv3DTranspose(2, (2, 1, 1), (3, 1, 1), "valid"),
        layers.MaxPooling3D((3, 2, 1), (1, 2, 2)),
        layers.AveragePooling3D(3, 2, "same"),
    ]
    model = keras.Model(inputs, [each(inputs) for each in convolutions])
    x, path = rng.normal(size=(9, 4, 5, 3, 2)), tmp_path / "model.tflite"
    report = to_tflite(model, path, verification_data=x, batch_size=2)
    assert report.max_error < 1e-5
    assert [name for name in report.ops if "3D" in name] == []
    assert to_tflite(model, path, quantization="int8", calibration_data=x).mean_error < 0.02
    assert not any("convolution_op" in vars(each) for each in convolutions)


@pytest.mark.parametrize("batch_size", [1, 3])
def test_five_axes_become_four(rng, tmp_path, batch_size):
    inputs = keras.Input((120,))
    x = ops.reshape(inputs, (-1, 2, 3, 4, 5))
    results = [
        x * ops.max(x, 4, keepdims=True) + np.arange(5, dtype="float32"),
        ops.sum(ops.tanh(x), (2, 3)),
        ops.softmax(x),
        ops.transpose(x, (0, 3, 1, 2, 4)),
        ops.concatenate([x, x[:, :, 1:]], 2),
        x[:, :, :, -3::2],
        x[:, :, -5::2],
        ops.pad(x, [(0, 0), (1, 0), (0, 0), (0, 0), (0, 0)], constant_values=2),
    ]
    model = keras.Model(inputs, [layers.Flatten()(each) for each in results])
    data = rng.normal(size=(4, 120))
    report = to_tflite(model, tmp_path / "m.tflite", verification_data=data, batch_size=batch_size)
    assert report.max_error < 1e-5
    assert report.highest_rank <= 4


@pytest.mark.parametrize("quantization", ["int8", slow(None)])
@pytest.mark.filterwarnings("ignore:The TFLite file has poor agreement")  # It is untrained.
def test_convolutional_capsules_stay_within_rank_4(rng, tmp_path, quantization):
    model = keras.Sequential(
        [
            keras.Input((8, 8, 1)),
            kc.layers.PrimaryCapsule2D(2, 4, 3),
            kc.layers.ConvCapsule2D(2, 4, 3, strides=2, padding="same"),
            kc.layers.DeepCapsCell(2, 4),
            kc.CapsuleLayer(3, 4),
        ]
    )
    x = 4 * rng.normal(size=(9, 8, 8, 1))
    report = to_tflite(model, tmp_path / "m.tflite", quantization=quantization, calibration_data=x)
    assert report.highest_rank == 4
    assert "rank 4 at most" in str(report)


def test_an_input_with_five_axes_is_reported(tmp_path):
    model = keras.Sequential([keras.Input((2, 2, 2, 2)), layers.Flatten()])
    assert to_tflite(model, tmp_path / "model.tflite").highest_rank == 5


def test_loops_survive_in_float_files(tmp_path):
    model = keras.Sequential([keras.Input((4, 3)), layers.GRU(2)])
    report = to_tflite(model, tmp_path / "model.tflite")
    assert "WHILE" in report.ops
    assert report.max_error < 1e-5


@pytest.mark.parametrize(("quantization", "atol"), [(None, 1e-5), ("int8", WORST_INT8_ERROR)])
def test_dynamic_batch(trained_model, digits, tmp_path, quantization, atol):
    options = {"quantization": quantization, "calibration_data": digits.x_train[:200]}
    runner = TFLiteModel(to_tflite(trained_model, tmp_path / "m", batch_size=None, **options).path)
    assert runner._inputs["image"]["shape_signature"].tolist() == [-1, 8, 8, 1]
    for count in (5, 1, 40):
        x = digits.x_test[:count]
        assert_close(runner.predict(x), trained_model(x), atol)
    assert runner.predict(digits.x_test[:0]).shape == (0, 10)


def test_the_users_model_is_never_changed_during_export(tmp_path):
    keras.config.set_dtype_policy("mixed_float16")
    states = []

    class Watcher(keras.Layer):
        def call(self, x):
            states.append([(each.compute_dtype, "call" in vars(each)) for each in watched])
            return x

    watched = [keras.layers.Conv3D(8, 2), keras.layers.Reshape((-1, 4)), kc.CapsuleLayer(3, 4)]
    model = keras.Sequential([keras.Input((3, 3, 3, 1)), *watched, Watcher()])
    x = np.random.default_rng(0).random((20, 3, 3, 3, 1), "float32")
    options = {"quantization": "int8", "calibration_data": x, "float_routing": True}
    states.clear()
    report = kc.export.to_tflite(model, tmp_path / "model.tflite", **options)
    assert ("CONV_2D" in report.ops, report.float_layers) == (True, (watched[2].name,))
    assert len(states) >= 2
    assert all(each == [("float16", False)] * 3 for each in states)


def test_moves_that_an_npu_lacks_are_rewritten_exactly(rng, tmp_path):
    inputs = keras.Input((120,))
    x, flat = ops.reshape(inputs, (-1, 2, 3, 4, 5)), ops.reshape(inputs, (-1, 12, 10))
    results = [
        flat[:, 1:, 1::3],
        flat[:, -2, :-1:2],
        x[:, :, ::2, 1::2, ::2],
        ops.tile(flat[:, :2, :3], (1, 2, 3)),
        layers.Lambda(lambda x: ops.broadcast_to(x[:, :1], (ops.shape(x)[0], 4, 10)), (4, 10))(
            flat
        ),
        ops.concatenate([flat[:, each : each + 1] for each in reversed(range(11))], 1),
    ]
    model = keras.Model(inputs, [layers.Flatten()(each) for each in results])
    # Every tensor then has the same range, so nothing is rounded but the input.
    data = np.concatenate([np.ones((1, 120)), -np.ones((1, 120)), rng.uniform(-1, 1, (9, 120))])
    options = {"quantization": "int8", "calibration_data": data, "min_agreement": 0}
    path = tmp_path / "m.tflite"
    assert to_tflite(model, path, **options).max_error < 0.51 / 127


def test_litert_does_not_overwrite_a_tensor_that_is_read_again(rng, tmp_path):
    """XNNPACK has no 16-bit kernels, so LiteRT's own planner shares out the buffers."""
    inputs = keras.Input((12,))
    kept = ops.tanh(inputs) + np.linspace(0, 1, 12, dtype="float32")
    scaled = ops.reshape(kept, (-1, 3, 4)) * ops.reshape(inputs[:, :3], (-1, 3, 1))
    model = keras.Model(inputs, ops.sum(scaled, (1, 2))[:, None] - kept)
    x = rng.normal(size=(20, 12))
    report = to_tflite(model, tmp_path / "a.tflite", quantization="int16x8", calibration_data=x)
    assert report.max_error < 0.01
