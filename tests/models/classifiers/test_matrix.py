import keras
import numpy as np
import pytest

import keras_capsules as kc
from keras_capsules.models import matrix_capsnet
from tests.support import assert_close, count_trainable, tf

SMALL = {
    "filters": 64,
    "primary_capsules": 8,
    "conv_capsules": (16, 16),
    "stem_padding": "same",
    "primary_bias": True,
}


def grids(model):
    """The height and width that each routed layer is given."""
    poses = [each.output["pose"] for each in model.encoder.layers if "capsules" in each.name]
    return [each.shape[1:3] for each in poses[:-1]]


@pytest.mark.parametrize(
    ("channels", "options", "weights", "sides"),
    [(2, {}, 316_650, [14, 6, 4]), (1, {}, 315_850, [14, 6, 4]), (1, SMALL, 67_154, [16, 7, 5])],
)
def test_published_sizes(channels, options, weights, sides):
    model = matrix_capsnet((32, 32, channels), 5, **options)
    assert count_trainable(model) == model.count_params() == weights
    assert grids(model) == [(side, side) for side in sides]
    assert model.decoder is None


@pytest.mark.parametrize("options", [{}, SMALL], ids=["paper", "small"])
@pytest.mark.parametrize("iterations", [1, 3])
def test_starts_unsaturated_with_a_gradient_for_every_weight(digits, options, iterations):
    x = tf.image.resize(digits.x_train[:2], (28, 28))
    model = matrix_capsnet((28, 28, 1), 10, routing=kc.routing.EMRouting(iterations), **options)
    with tf.GradientTape() as tape:
        scores = model(x)
        loss = kc.losses.SpreadLoss()(digits.y_train[:2], scores)
    assert 0.02 < np.min(scores) < np.max(scores) < 0.98
    gradients = tape.gradient(loss, model.trainable_weights)
    assert [0 < np.abs(each).max() < np.inf for each in gradients] == [True] * len(gradients)


@pytest.mark.release
@pytest.mark.parametrize("conv_layers", [0, 1])
def test_a_shallow_sequential_starts_unsaturated_and_learns(digits, conv_layers):
    model = keras.Sequential(
        [keras.Input((8, 8, 1)), keras.layers.Conv2D(32, 3, activation="relu")]
    )
    model.add(kc.layers.PrimaryMatrixCapsule2D(4))
    for _ in range(conv_layers):
        model.add(kc.layers.MatrixConvCapsule2D(4, 3, strides=2))
    model.add(kc.layers.MatrixCapsuleLayer(10))
    model.add(kc.layers.CapsuleActivation())
    scores = model(digits.x_test)
    assert 0.1 < np.min(scores) < np.max(scores) < 0.95
    model.compile(keras.optimizers.Adam(0.003), kc.losses.SpreadLoss(0.2), metrics=["accuracy"])
    history = model.fit(digits.x_train, digits.y_train, epochs=4, verbose=0).history
    assert history["accuracy"][-1] > 0.7


@pytest.mark.release
def test_learns_with_the_rising_spread_loss_and_resumes(digits, tmp_path):
    model = matrix_capsnet(
        digits.input_shape,
        10,
        primary_capsules=4,
        conv_capsules=(4,),
        stem_strides=1,
        normalize_input=True,
    )
    model.compile(keras.optimizers.Adam(0.005), metrics=["accuracy"])
    history = model.fit(digits.x_train, digits.y_train, epochs=8, verbose=0).history
    assert history["margin"][0] < 0.3
    assert history["accuracy"][-1] > 0.8

    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.loss.margin.numpy() == pytest.approx(0.9)
    capsules = loaded.encode(digits.x_test[:3])
    assert capsules["pose"].shape == (3, 10, 16)
    assert_close(capsules["activation"], model(digits.x_test[:3]), atol=1e-4)


@pytest.mark.release
def test_trains_a_decoder(digits):
    options = {"primary_capsules": 2, "conv_capsules": (), "routing": kc.routing.EMRouting(1)}
    model = matrix_capsnet(digits.input_shape, 10, decoder=True, decoder_units=(8,), **options)
    x = digits.x_train[:64]
    before = np.square(model.reconstruct(x) - x).mean()
    model.compile(keras.optimizers.Adam(0.03))
    model.fit(x, digits.y_train[:64], epochs=10, verbose=0)
    assert np.square(model.reconstruct(x) - x).mean() < before / 2


@pytest.mark.parametrize(
    ("least", "options"),
    [
        (17, {}),
        (13, {"stem_padding": "same"}),
        (7, {"stem_strides": 1, "conv_capsules": (2,)}),
        (25, {"conv_capsules": (2, 2, 2)}),
    ],
)
def test_smallest_image(least, options):
    model = matrix_capsnet((least, least, 1), 2, **options)
    assert grids(model)[-1] == (1, 1)
    with pytest.raises(ValueError, match=f"`input_shape` must be at least {least}x{least}"):
        matrix_capsnet((least, least - 1, 1), 2, **options)


@pytest.mark.parametrize(
    ("name", "value"),
    [("conv_capsules", (4, 0)), ("stem_padding", "full"), ("primary_bias", "yes"), ("filters", 0)],
)
def test_bad_arguments(name, value):
    with pytest.raises(ValueError, match=f"`{name}` must be"):
        matrix_capsnet((32, 32, 1), 5, **{name: value})
