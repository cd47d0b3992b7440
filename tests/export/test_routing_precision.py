"""Integer files of networks whose routing is delicate."""

import functools
import types

import keras
import numpy as np
import pytest

import keras_capsules as kc
from keras_capsules.export import ExportError, TFLiteModel, to_tflite
from keras_capsules.export._verification.compare import mask_overlap
from tests.groups.samples import strokes
from tests.models.video.samples import segmenter


@pytest.fixture(scope="module")
def model(digits):
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input(digits.input_shape),
            keras.layers.Conv2D(16, 3, strides=2, activation="relu"),
            kc.layers.PrimaryMatrixCapsule2D(4),
            kc.layers.MatrixCapsuleLayer(10, routing=kc.routing.EMRouting(2), name="classes"),
            kc.layers.CapsuleActivation(),
        ]
    )
    model.compile(keras.optimizers.Adam(0.02), kc.losses.SpreadLoss(0.5))
    model.fit(digits.x_train, digits.y_train, epochs=8, verbose=0)
    return model


@pytest.fixture
def data(digits):
    return {"calibration_data": digits.x_train[:200], "verification_data": digits.x_test}


def test_em_routing_on_integers_alone(model, data, tmp_path):
    report = to_tflite(model, tmp_path / "model.tflite", quantization="int16x8", **data)
    assert report.agreement >= 0.99
    assert report.mean_error < 0.003
    assert (report.float_ops, report.float_layers) == ({}, ())


def test_float_routing_keeps_the_convolutions_integer(model, data, tmp_path):
    options = {"quantization": "int8", "float_routing": True, "min_agreement": 0}
    report = to_tflite(model, tmp_path / "model.tflite", **options, **data)
    assert report.mean_error < 0.01
    assert report.float_layers == ("classes",)
    assert {"LOG", "SOFTMAX", "QUANTIZE", "DEQUANTIZE"} <= set(report.float_ops)
    assert "CONV_2D" in report.ops.keys() - report.float_ops.keys()
    assert "in float: classes (" in str(report)


def test_the_strict_mode_writes_no_poor_file(model, data, tmp_path):
    data["calibration_data"] = data["calibration_data"] / 4
    with pytest.raises(ExportError, match=r"(?s)no file was written.*int16x8.*float_routing=True"):
        to_tflite(model, tmp_path / "model.tflite", quantization="int8", **data)
    assert list(tmp_path.iterdir()) == []


def test_empty_background_does_not_count_as_agreement():
    first, second = np.zeros((2, 100))
    assert mask_overlap(first, second) == 1
    first[:3], second[1:4] = 0.9, 0.6
    assert mask_overlap(first, second) == 0.5


@pytest.mark.release
def test_a_segmenter_is_judged_by_its_masks(rng, tmp_path, monkeypatch):
    model = segmenter()
    x = {"video": rng.random((2, 3, 8, 12, 3)), "sentence": model.tokenize(["red", "the ball"])}
    masks = model.predict(x, verbose=0)
    # A twentieth of the marked pixels, those nearest the threshold, fall just below it.
    lost = (masks > 0.5) & (masks < np.quantile(masks[masks > 0.5], 0.05))
    monkeypatch.setattr(TFLiteModel, "predict", lambda *_: np.where(lost, 0.499, masks))
    with pytest.raises(ExportError, match=r"agreement 9[45]\.\d\d%"):
        to_tflite(model, tmp_path / "model.tflite", quantization="int16x8", calibration_data=x)
    assert list(tmp_path.iterdir()) == []


class Indirect(keras.Layer):
    def __init__(self, wrap):
        super().__init__()
        self.capsules = kc.CapsuleLayer(3, 4)
        self.run = wrap(self.capsules)

    def build(self, shape):
        self.capsules.build(shape)

    def call(self, x):
        return self.run(x)


def export_with_float_routing(wrap, rng, path):
    model = keras.Sequential([keras.Input((5, 4)), Indirect(wrap)])
    options = {"quantization": "int8", "float_routing": True, "min_agreement": 0}
    return kc.export.to_tflite(model, path, calibration_data=rng.random((20, 5, 4)), **options)


@pytest.mark.parametrize(
    "wrap",
    [lambda layer: lambda x: layer(x), lambda layer: functools.partial(layer, training=False)],
    ids=["closure", "partial"],
)
def test_float_routing_reaches_a_layer_inside_a_function(wrap, rng, tmp_path):
    assert "SOFTMAX" in export_with_float_routing(wrap, rng, tmp_path / "model.tflite").float_ops


def test_float_routing_says_when_it_cannot_reach_a_layer(rng, tmp_path):
    def hidden(layer):
        holder = types.SimpleNamespace(layer=layer)
        return lambda x: holder.layer(x)

    with pytest.raises(ExportError, match="found no op of the layer 'capsule_layer"):
        export_with_float_routing(hidden, rng, tmp_path / "model.tflite")


@pytest.mark.filterwarnings("ignore:The TFLite file has poor agreement")
def test_poses_on_a_large_grid_keep_their_strong_directions_in_int8(rng, tmp_path):
    """The converter spreads constants over large tensors, and clipping would bend long vectors."""
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((32, 32, 1)), kc.layers.SteerableCapsule2D(6)])
    x = strokes(rng, 16, 32)
    options = {"quantization": "int8", "calibration_data": x, "min_agreement": 0}
    report = to_tflite(model, tmp_path / "model.tflite", **options)
    assert not {"CAST", "GREATER"} & set(report.ops)
    exact, found = (
        each["pose"] * each["activation"][..., None]
        for each in (model.predict(x, verbose=0), TFLiteModel(report.path).predict(x))
    )
    assert np.linalg.norm(found - exact) < 0.05 * np.linalg.norm(exact)
