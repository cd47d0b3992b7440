"""What the quantizer does for deep convolutional networks."""

import keras
import numpy as np
import pytest
from keras import layers

from keras_capsules.export import TFLiteModel, to_tflite
from tests.support import to_numpy

pytestmark = pytest.mark.filterwarnings("ignore:The TFLite file has poor agreement")


def errors(model, x, path, quantization="int8"):
    options = {"quantization": quantization, "calibration_data": x, "min_agreement": 0}
    report = to_tflite(model, path / "m.tflite", **options)
    return TFLiteModel(report.path).predict(x) - to_numpy(model(x))


@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.Conv2D(4, (3, 2), strides=(2, 1), padding="same"),
        lambda: layers.Conv2D(4, 2, dilation_rate=2, groups=2),
        lambda: layers.DepthwiseConv2D(3, strides=2, padding="same", depth_multiplier=2),
    ],
    ids=["strided", "grouped", "depthwise"],
)
def test_rounded_weights_leave_each_channels_mean(make, rng, tmp_path):
    """One large weight sets the scale, and all the others round to zero."""
    model = keras.Sequential([keras.Input((6, 5, 8)), make()])
    kernel = np.full(model.weights[0].shape, 0.003)
    kernel[0, 0, slice(None) if "depthwise" in model.layers[0].name else 0] = 1
    model.set_weights([kernel, np.ones(model.weights[1].shape)])
    x = (rng.random((20, 6, 5, 8)) + np.arange(6)[:, None, None] + np.arange(8)).astype("float32")
    assert np.abs(errors(model, x, tmp_path, "int16x8").mean((0, 1, 2))).max() < 1e-3


def test_one_outlier_does_not_set_the_scale_of_a_large_map(rng, tmp_path):
    """The second convolution's output is not clipped, since it leaves the model."""
    stack = [layers.Conv2D(8, 1, activation="relu"), layers.Conv2D(8, 1, activation="relu")]
    model = keras.Sequential([keras.Input((64, 64, 8)), *stack])
    model.set_weights([np.eye(8)[None, None], np.zeros(8)] * 2)
    x = rng.exponential(1, (30, 64, 64, 8)).astype("float32")
    options = {"quantization": "int8", "calibration_data": x, "min_agreement": 0}
    report = to_tflite(model, tmp_path / "m.tflite", **options)
    largest = TFLiteModel(report.path).predict(x).max()
    assert 0.5 * x.max() < largest < 0.95 * x.max()
