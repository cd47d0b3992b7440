import keras
import numpy as np
import pytest

from keras_capsules.models import efficient_capsnet
from tests.support import assert_close, count_trainable, outputs_and_gradients


def test_mnist_weight_counts():
    model = efficient_capsnet((28, 28, 1), 10)
    assert count_trainable(model.encoder) == 161_824
    assert model.encoder.count_params() == 162_400
    assert model.encoder.get_layer("depthwise").count_params() == 10_496
    assert model.decoder.count_params() == 1_411_344
    assert model.reconstruction_weight == pytest.approx(0.392 / 784)
    kernel = model.encoder.get_layer("class_capsules").kernel
    assert np.std(kernel.numpy()) == pytest.approx(0.0395, rel=0.03)


def test_the_smallnorb_network(tmp_path, rng):
    model = efficient_capsnet(
        (48, 48, 2),
        5,
        decoder=False,
        kernel_sizes=(7, 3, 3, 3),
        strides=(2, 1, 1, 2),
        hidden_activation=keras.layers.LeakyReLU(0.3),
        normalization="instance",
    )
    assert model.count_params() == count_trainable(model) == 151_664
    model.save(tmp_path / "model.keras")
    loaded, x = keras.saving.load_model(tmp_path / "model.keras"), rng.random((2, 48, 48, 2))
    assert_close(loaded(x), model(x), atol=0)
    assert float(loaded.encoder.layers[1].activation(-np.ones(1))[0]) == pytest.approx(-0.3)


def test_one_channel_reaches_one_primary_capsule():
    encoder = efficient_capsnet((28, 28, 1), 10, decoder=False).encoder
    ends = encoder.get_layer("depthwise").input, encoder.get_layer("primary_capsules").output
    features = np.zeros((1, 9, 9, 128), "float32")
    features[..., 21] = 1
    assert np.argwhere(keras.Model(*ends)(features)[0]).tolist() == [[2, 5]]


@pytest.mark.parametrize("shape", [(11, 11, 1), (21, 33, 3)])
def test_the_depthwise_kernel_fits_any_image(rng, shape):
    model = efficient_capsnet(shape, 4, decoder=False)
    assert model.encoder.get_layer("primary_capsules").output.shape == (None, 16, 8)
    _, gradients = outputs_and_gradients(model, rng.random((2, *shape)), model.trainable_weights)
    assert min(np.abs(each).max() for each in gradients) > 0


@pytest.mark.parametrize(
    ("strides", "least"), [((1, 1, 1, 2), 11), ((2, 1, 1, 2), 17), ((2, 2, 2, 2), 33)]
)
def test_too_small_an_input_names_the_least_size(strides, least):
    options = {"filters": (2, 2, 2, 8), "strides": strides, "decoder": False}
    assert efficient_capsnet((least, least, 1), 2, **options).built
    with pytest.raises(ValueError, match=f"at least {least}x{least}"):
        efficient_capsnet((least - 1, least, 1), 2, **options)


@pytest.mark.parametrize(
    "options",
    [{"filters": (8, 8, 8, 12)}, {"filters": ()}, {"strides": (1, 2)}, {"normalization": "layer"}],
    ids=str,
)
def test_bad_options(options):
    with pytest.raises(ValueError, match=f"`{next(iter(options))}` must be"):
        efficient_capsnet((28, 28, 1), 3, **options)
