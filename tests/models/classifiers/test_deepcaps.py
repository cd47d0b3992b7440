import keras
import numpy as np
import pytest

import keras_capsules as kc
from keras_capsules.models import deepcaps
from tests.support import assert_close, count_trainable, outputs_and_gradients, slow

NARROW = {"filters": 8, "cell_capsules": 4, "cell_dims": (4, 4), "capsule_dim": 8}


@pytest.mark.parametrize(
    ("shape", "children", "decoder", "whole"),
    [
        ((28, 28, 1), 640, 58_417, 8_500_337),
        ((32, 32, 3), 640, 66_627, 8_510_851),
        ((64, 64, 3), 2560, 67_571, 13_426_995),
    ],
)
def test_weight_counts(shape, children, decoder, whole):
    model = deepcaps(shape, 10)
    cells = [model.encoder.get_layer(f"cell_{number}") for number in range(1, 5)]
    assert list(map(count_trainable, cells)) == [589_824, 2_064_384, 2_359_296, 1_788_160]
    assert model.encoder.get_layer("class_capsules").kernel.shape == (children, 10, 8, 32)
    assert (count_trainable(model.decoder), count_trainable(model)) == (decoder, whole)
    assert model.count_params() - whole == 288
    assert model.decoder.output_shape == (None, *shape)
    assert model.reconstruction_weight == pytest.approx(0.4 / np.prod(shape))


@pytest.mark.parametrize(
    "widths", [{}, {"filters": 32, "cell_capsules": 8}, {"filters": 8, "cell_capsules": 2}], ids=str
)
@pytest.mark.parametrize("side", [8, 28])
def test_the_signal_reaches_the_third_cell_and_the_gradient_the_stem(rng, widths, side):
    encoder = deepcaps((side, side, 1), 10, decoder=False, **widths).encoder
    x = rng.random((2, side, side, 1), "float32")
    third = keras.Model(encoder.input, encoder.get_layer("cell_3").output)(x, training=True)
    assert np.linalg.norm(third, axis=-1).mean() > 0.1
    capsules, gradients = outputs_and_gradients(
        lambda x: encoder(x, training=True), x, encoder.trainable_weights
    )
    # The loss behind these gradients is a mean over all outputs.
    assert min(np.abs(each).max() for each in gradients) * np.size(capsules) > 1e-6


@pytest.mark.parametrize("shape", [(8, 8, 1), (9, 30, 3), slow((100, 17, 2))])
def test_other_image_sizes(rng, shape):
    x = rng.random((2, *shape), "float32")
    assert deepcaps(shape, 3, **NARROW).reconstruct(x).shape == x.shape


def test_the_decoder_cannot_tell_the_class(rng):
    model = deepcaps((8, 8, 1), 3, **NARROW)
    assert count_trainable(model.decoder) == count_trainable(
        deepcaps((8, 8, 1), 50, **NARROW).decoder
    )
    capsules = rng.standard_normal((1, 3, 8)).astype("float32")
    assert_close(model.masking([capsules, np.array([0])]), capsules[:, 0])
    assert_close(model.masking([capsules[:, ::-1], np.array([2])]), capsules[:, 0])

    x = rng.random((2, 8, 8, 1), "float32")
    longest = model.encode(x)[np.arange(2), np.argmax(model(x), -1)]
    assert_close(model.reconstruct(x), model.decoder(longest))


@pytest.mark.parametrize("kind", ["squared_error", "binary_crossentropy"])
def test_loss_is_the_margin_plus_the_mean_pixel_error(rng, kind, tmp_path):
    model = deepcaps((8, 8, 1), 3, **NARROW, reconstruction_loss=kind)
    model.save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    model.compile()
    x, y = rng.random((4, 8, 8, 1), "float32"), np.arange(4) % 3
    drawn = model.reconstruct(x, y)
    if kind == "squared_error":
        errors = (drawn - x) ** 2
    else:
        errors = -x * np.log(drawn) - (1 - x) * np.log(1 - drawn)
    expected = kc.losses.MarginLoss()(y, model(x)) + 0.4 * errors.mean()
    assert model.evaluate(x, y, verbose=0) == pytest.approx(float(expected), rel=1e-4)


def test_cross_entropy_needs_pixels_from_0_to_1():
    model = deepcaps((8, 8, 1), 3, **NARROW)
    options = {"class_independent": True, "reconstruction_loss": "binary_crossentropy"}
    parts = (model.encoder, model.decoder)
    assert kc.models.CapsuleClassifier(*parts, **options).pixel_range == (0, 1)
    with pytest.raises(ValueError, match=r"`pixel_range` must be \(0, 1\)"):
        kc.models.CapsuleClassifier(*parts, **options, pixel_range=(-1, 1))
    with pytest.raises(ValueError, match="class_independent=True"):
        kc.models.CapsuleClassifier(*parts)


@pytest.mark.release
def test_second_phase_is_saved_with_its_margins(digits, tmp_path):
    model = deepcaps((8, 8, 1), 10, **NARROW)
    x, y = digits.x_train[:16], digits.y_train[:16]
    model.compile("adam")
    first = model.evaluate(x, y, verbose=0)
    model.compile("adam", kc.losses.MarginLoss.hard())
    second = model.evaluate(x, y, verbose=0)
    assert second > first
    model.train_on_batch(x, y)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.evaluate(x, y, verbose=0) == pytest.approx(model.evaluate(x, y, verbose=0))


@pytest.mark.parametrize(
    "options",
    [
        {"cell_dims": (4, 8)},
        {"cell_dims": 8},
        {"cell_capsules": (4, 4, 4)},
        {"reconstruction_loss": "mse"},
    ],
    ids=str,
)
def test_bad_options(options):
    with pytest.raises(ValueError, match=f"`{next(iter(options))}` must be"):
        deepcaps((8, 8, 1), 3, **{**NARROW, **options})
