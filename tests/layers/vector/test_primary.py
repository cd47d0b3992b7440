import keras
import numpy as np
import pytest

from keras_capsules.layers import PrimaryCapsule2D
from tests import reference
from tests.support import assert_close


@pytest.mark.parametrize(
    "window",
    [
        {"kernel_size": 3},
        {"kernel_size": (2, 3), "strides": (2, 3)},
        {"kernel_size": 4, "strides": 2, "padding": "same"},
        {"kernel_size": 2, "dilation_rate": (3, 2)},
    ],
)
def test_is_a_linear_convolution_then_squash(rng, window):
    x = rng.standard_normal((2, 9, 8, 3)).astype("float32")
    layer, conv = PrimaryCapsule2D(2, 4, **window), keras.layers.Conv2D(8, **window)
    outputs = layer(x)
    conv.build(x.shape)
    conv.set_weights(layer.get_weights())
    features = np.array(conv(x))
    grouped = features.reshape(*features.shape[:-1], 2, 4)
    assert_close(outputs, np.apply_along_axis(reference.squash, -1, grouped))
    assert layer.compute_output_shape(x.shape) == grouped.shape
    assert np.min(outputs) < 0


def test_one_feature_reaches_one_component_of_one_capsule():
    layer = PrimaryCapsule2D(2, 3, 1, use_bias=False)
    layer.build((None, 4, 5, 6))
    layer.kernel.assign(np.eye(6)[None, None])
    x = np.zeros((1, 4, 5, 6))
    x[0, 2, 3, 4] = 1
    assert np.argwhere(layer(x)).tolist() == [[0, 2, 3, 1, 1]]


def test_unknown_grid(rng):
    layer = PrimaryCapsule2D(2, 4, 3, strides=2)
    model = keras.Sequential([keras.Input((None, None, 1)), layer])
    assert model.output_shape == (None, None, None, 2, 4)
    for grid in [(5, 9), (8, 3), (7, 7)]:
        x = rng.random((2, *grid, 1))
        assert_close(model.predict(x, verbose=0), layer(x))


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((4, 9, 1), r"at least 5x5\. Received: 4x9.*padding=\"same\""),
        ((9, 9), r"feature map of shape \(batch, height, width, channels\)"),
        ((9, 9, 2, 4), r"feature map of shape \(batch, height, width, channels\)"),
    ],
)
def test_bad_input(shape, message):
    with pytest.raises(ValueError, match=message):
        PrimaryCapsule2D(2, 4, 3, dilation_rate=2)(keras.Input(shape))


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"kernel_size": (3, 3, 3)}, "kernel_size"),
        ({"strides": 0}, "strides"),
        ({"padding": "causal"}, "padding"),
        ({"strides": 2, "dilation_rate": 2}, "strides"),
    ],
)
def test_bad_window(options, name):
    with pytest.raises(ValueError, match=f"`{name}` must be"):
        PrimaryCapsule2D(2, 4, **{"kernel_size": 3, **options})
