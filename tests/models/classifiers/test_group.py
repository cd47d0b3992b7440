import keras
import numpy as np
import pytest

import keras_capsules as kc
from keras_capsules.models import group_capsnet
from tests.groups.samples import quarter_turn, strokes
from tests.support import (
    assert_close,
    assert_finite_and_learning,
    count_trainable,
    needs_float64,
    outputs_and_gradients,
    slow,
    to_numpy,
)

TINY = {"filters": 4, "conv_capsules": (3,), "hidden_units": 4, "decoder_units": (8,)}


def images(kind, rng, count, side):
    noise = rng.uniform(size=(count, side, side, 1)).astype("float32")
    return strokes(rng, count, side) if kind == "strokes" else noise


def test_published_sizes():
    model = group_capsnet((28, 28, 1), 10)
    parts = [kc.layers.GroupConvCapsule2D, kc.layers.PoseAlignedConv2D, keras.layers.Dense]
    counts = [
        sum(count_trainable(each) for each in model.encoder.layers if isinstance(each, kind))
        for kind in parts
    ]
    assert counts == [144_970, 160_560, 4_634]
    assert model.encoder.get_layer("primary_capsules").output["pose"].shape[1:3] == (32, 32)
    assert model.decoder.input_shape == (None, 64 + 10 + 20)


@pytest.mark.parametrize("kind", ["strokes", "noise"])
@pytest.mark.parametrize(
    ("policy", "percentile", "atol"),
    [pytest.param("float64", 100, 1e-8, marks=needs_float64), ("float32", 99, 2e-3)],
)
def test_a_quarter_turn_keeps_the_scores_and_turns_the_poses(rng, kind, policy, percentile, atol):
    keras.config.set_dtype_policy(policy)
    model = group_capsnet((28, 28, 1), 10, decoder=False, filters=8, conv_capsules=(8, 8, 16, 16))
    x = images(kind, rng, 8, 28)
    before, after = (to_numpy(model.encoder(each)) for each in (x, quarter_turn(x)))
    expected = quarter_turn({name: before[name] for name in ("pose", "activation")})
    logits = [np.log(each["scores"]) for each in (before, after)]
    assert np.percentile(abs(logits[0] - logits[1]), percentile) < atol
    for name, values in expected.items():
        assert np.percentile(abs(after[name] - values), percentile) < atol
    assert_close(np.linalg.norm(before["pose"], axis=-1), np.ones((8, 10)))
    # So the test is not passed by ignoring the image.
    assert np.std(logits[0], 0).min() > 2e-3
    assert np.std(before["pose"], 0).min() > 0.1


@pytest.mark.parametrize("shape", [(10, 6, 3), (2, 2, 1)], ids=str)
@needs_float64
def test_any_even_size_is_padded_equally(rng, shape):
    keras.config.set_dtype_policy("float64")
    options = {**TINY, "conv_capsules": (3, 3), "per_channel": True, "decoder": False}
    upright = group_capsnet(shape, 4, **options)
    turned = group_capsnet((shape[1], shape[0], shape[2]), 4, **options)
    turned.set_weights(upright.get_weights())
    x = rng.uniform(size=(2, *shape))
    assert_close(turned(quarter_turn(x)), upright(x), atol=1e-9)


@pytest.mark.release
def test_blank_constant_and_dot_images_have_finite_gradients_and_no_angle():
    model = group_capsnet((8, 8, 1), 3, **{**TINY, "conv_capsules": (3, 3)})
    x = np.zeros((4, 8, 8, 1), "float32")
    x[1], x[2, 3:5, 3:5], x[3, 1, 2] = 0.7, 1, 1
    results = outputs_and_gradients(model.encoder, x, model.encoder.trainable_weights)
    assert_finite_and_learning(results)
    assert list(np.isnan(model.predict_angles(x)).mean(1)) == [1, 1, 1, 0]
    assert_close(model(quarter_turn(x)), model(x))


@pytest.fixture(scope="module")
def trained(digits):
    keras.utils.set_random_seed(0)
    model = group_capsnet(
        (8, 8, 1), 10, filters=(16, 32, 32), conv_capsules=(4, 4), decoder_units=(32,)
    )
    model.compile(keras.optimizers.Adam(0.005), metrics=["accuracy"])
    model.fit(digits.x_train, digits.y_train, epochs=6, verbose=0)
    return model


@pytest.mark.release
def test_plain_fit_learns_upright_digits_and_so_turned_ones(trained, digits):
    assert trained.history.history["margin"][-1] == pytest.approx(0.9)
    _, accuracy = trained.evaluate(quarter_turn(digits.x_test), digits.y_test, verbose=0)
    assert accuracy > 0.7
    assert trained.reconstruct(digits.x_test[:2]).shape == (2, 8, 8, 1)


@pytest.mark.release
def test_angles_grow_clockwise(trained, digits):
    x = digits.x_test[:20]
    turn = trained.predict_angles(quarter_turn(x), degrees=True) - np.degrees(
        trained.predict_angles(x)
    )
    assert np.percentile(abs(turn % 360 - 270), 95) < 0.1


@pytest.mark.release
def test_the_tflite_file_keeps_the_invariance(trained, digits, tmp_path):
    x = digits.x_test[:40]
    report = kc.export.to_tflite(trained.encoder, tmp_path / "model.tflite", verification_data=x)
    before, after = map(kc.export.TFLiteModel(report.path).predict, (x, quarter_turn(x)))
    assert_close(before["scores"], trained(x), atol=1e-3)
    assert_close(after["scores"], before["scores"], atol=1e-3)
    assert_close(after["pose"], quarter_turn(before)["pose"], atol=1e-3)


@pytest.mark.release
def test_an_integer_file_agrees(trained, digits, tmp_path):
    data = {"calibration_data": digits.x_train[:100], "verification_data": digits.x_test}
    report = kc.export.to_tflite(trained, tmp_path / "m.tflite", quantization="int16x8", **data)
    assert report.agreement >= 0.99
    assert not report.float_ops


@pytest.mark.release
def test_a_saved_model_resumes_with_its_margin(trained, digits, tmp_path):
    trained.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    data = digits.x_test[:32], digits.y_test[:32]
    assert_close(loaded.evaluate(*data, verbose=0), trained.evaluate(*data, verbose=0))
    assert loaded.fit(*data, verbose=0).history["margin"] == [pytest.approx(0.9)]


@pytest.mark.parametrize("one_hot", [False, slow(True)])
def test_the_loss_is_the_sum_of_the_papers_three(rng, one_hot):
    model = group_capsnet((4, 4, 1), 3, **TINY, capsule_loss=kc.losses.SpreadLoss(0.6))
    x, y = images("noise", rng, 6, 4), np.arange(6) % 3
    model.compile()
    expected = (
        -np.log(np.asarray(model(x))[range(6), y]).mean()
        + kc.losses.SpreadLoss(0.6)(y, model.encode(x)["activation"])
        + 0.01 * abs(model.reconstruct(x) - x).sum() / 6
    )
    assert_close(model.evaluate(x, np.eye(3)[y] if one_hot else y, verbose=0), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_shape": (27, 28, 1)}, "even in height and width.*quarter turn"),
        ({"filters": (4, 4)}, "`filters` must be .* 5 of them"),
        ({"capsule_loss": "hinge"}, "`capsule_loss` must be"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        group_capsnet(**{"input_shape": (28, 28, 1), "num_classes": 3, **options})
