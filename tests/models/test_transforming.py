import keras
import numpy as np
import pytest
from scipy.special import expit

import keras_capsules as kc
from keras_capsules.layers._transforming import TransformPoses
from keras_capsules.models import TransformingAutoencoder
from tests.support import assert_close, tf, to_numpy

SHAPES = {"shift": (2,), "matrix": (3, 3)}


def tiny(rng, transformation="shift"):
    """Returns a model with no zero bias, its inputs, and its two weighted layers."""
    sizes = {"num_capsules": 3, "recognition_units": 4, "generation_units": 5}
    model = TransformingAutoencoder((3, 2, 2), transformation=transformation, **sizes)
    model.set_weights([rng.normal(size=each.shape) for each in model.weights])
    x = [rng.uniform(size=(2, 3, 2, 2)), rng.normal(size=(2, *SHAPES[transformation]))]
    return model, x, model.encoder.layers[-1], model.decoder


@pytest.mark.parametrize(("transformation", "count"), [("shift", 709_474), ("matrix", 1_590_034)])
def test_published_sizes(transformation, count):
    assert (
        TransformingAutoencoder((28, 28, 1), transformation=transformation).count_params() == count
    )


@pytest.mark.parametrize("transformation", SHAPES)
def test_matches_a_loop_over_the_capsules(rng, transformation):
    model, x, recognition, generation = tiny(rng, transformation)
    w_r, b_r, w_q, b_q = recognition.get_weights()
    w_g, b_g, w_o, b_o = generation.get_weights()
    expected = np.tile(b_o.astype("float64"), (2, 1))
    for sample, n in np.ndindex(2, 3):
        *pose, logit = expit(x[0][sample].ravel() @ w_r[:, n] + b_r[n]) @ w_q[n] + b_q[n]
        by = x[1][sample]
        moved = pose + by if transformation == "shift" else (by @ np.reshape(pose, (3, 3))).ravel()
        expected[sample] += expit(logit) * expit(moved @ w_g[n] + b_g[n]) @ w_o[n]
    assert_close(model(x), expit(expected).reshape(2, 3, 2, 2))
    assert_close(model({"image": x[0], "transformation": x[1]}), model(x), atol=0)


def test_poses_are_linear_and_presences_do_not_compete(rng):
    model, x, recognition, _ = tiny(rng)
    recognition.kernel.assign(np.zeros(recognition.kernel.shape))
    recognition.bias.assign(np.tile([-7.0, 9, 100], (3, 1)))
    expected = {"pose": np.tile([-7, 9], (2, 3, 1)), "activation": np.ones((2, 3))}
    assert_close(model.encode(x[0]), expected)


def test_the_shift_is_added_to_the_pose_and_enters_nowhere_else(rng):
    model, (images, shifts), recognition, _ = tiny(rng)
    before, extra = to_numpy(model([images, shifts])), np.array([0.5, -2])
    assert np.abs(model([images, shifts - extra]) - before).max() > 0.01
    recognition.bias.assign_add(np.tile([*extra, 0], (3, 1)))
    assert_close(model([images, shifts - extra]), before)


def test_the_matrix_multiplies_from_the_left_and_agrees_with_a_shift():
    capsules = {"pose": np.diag([2.0, 1, 1]).reshape(1, 1, 9), "activation": np.ones((1, 1))}
    shift = np.array([[[1.0, 0, 3], [0, 1, -1], [0, 0, 1]]])
    moved = TransformPoses()([capsules, shift])["pose"]
    assert_close(moved[0, 0], np.array([2, 0, 3, 0, 1, -1, 0, 0, 1]))


def test_an_absent_capsule_draws_nothing_and_no_capsule_shares_weights(rng):
    model, x, recognition, generation = tiny(rng)
    first = np.eye(3)[0, :, None]
    recognition.bias.assign_add(first * [0, 0, -100])
    drawn, capsules = to_numpy([model(x), model.encode(x[0])])
    generation.kernel.assign_add(first[..., None] * rng.normal(size=generation.kernel.shape))
    recognition.hidden_kernel.assign_add(first * rng.normal(size=recognition.hidden_kernel.shape))
    assert_close(model(x), drawn)
    assert list(abs(model.encode(x[0])["pose"] - capsules["pose"]).max((0, 2)) > 0) == [1, 0, 0]


@pytest.mark.parametrize("count", [4, 40])
def test_each_capsule_starts_at_the_scale_of_a_dense_layer(count):
    sizes = {"num_capsules": count, "recognition_units": 30, "generation_units": 50}
    model = TransformingAutoencoder((8, 8, 1), transformation="matrix", **sizes)
    found = [each.std() for each in model.get_weights()[::2]]
    fans = np.array([64 + 30, 30 + 10, 9 + 50, 50 + 64])
    np.testing.assert_allclose(found, np.sqrt(2 / fans), rtol=0.06)


@pytest.mark.parametrize("transformation", SHAPES)
def test_consistency_compares_the_moved_poses_with_the_targets(rng, transformation):
    model, (images, by), *_ = tiny(rng, transformation)
    model.compile()
    targets, weights = rng.uniform(size=images.shape), np.array([1.0, 3])
    plain = to_numpy(model.compute_loss([images, by], targets, model([images, by]), weights))
    poses, found = (model.encode(each)["pose"] for each in (images, targets))
    if transformation == "shift":
        errors = np.square(poses + by[:, None] - found).sum(2)
    else:
        moved = (by[:, None] @ poses.reshape(2, 3, 3, 3)).reshape(2, 3, 9)
        errors = np.square(moved - found).sum(2) / (moved**2 + found**2).mean(2)

    model.consistency_weight = 7
    # The copy is not what the last call gave, so the model has to run again.
    for drawn in (to_numpy(model([images, by])), model([images, by])):
        loss = model.compute_loss([images, by], targets, drawn, weights)
        assert_close(loss, plain + 7 * (weights * errors.mean(1)).mean(), atol=1e-3)


@pytest.mark.release
def test_with_consistency_the_poses_move_as_far_as_the_image(digits):
    images = np.pad(digits.x_train, [(0, 0), (2, 2), (2, 2), (0, 0)])
    pairs, slopes = kc.datasets.shifted_pairs(images.repeat(4, 0)), {}
    for weight in (0, 5):
        model = TransformingAutoencoder((12, 12, 1), consistency_weight=weight)
        model.compile(keras.optimizers.Adam(0.01))
        model.fit(pairs.x, pairs.y, batch_size=64, epochs=10, verbose=0)
        moves = (model.encode(pairs.y)["pose"] - model.encode(pairs.images)["pose"]).mean(1)
        slopes[weight] = np.polyfit(pairs.transformations.ravel(), moves.ravel(), 1)[0]
    assert slopes[0] < 0.7
    assert 0.85 < slopes[5] < 1.15


@pytest.mark.release
def test_trains_resumes_and_exports_its_encoder(digits, tmp_path):
    model, pairs = TransformingAutoencoder((8, 8, 1)), kc.datasets.shifted_pairs(digits.x_train)
    model.compile(keras.optimizers.Adam(0.01))
    model.fit(pairs.x, pairs.targets, epochs=10, verbose=0)
    error = np.square(model(pairs.x) - pairs.targets).sum((1, 2, 3)).mean()
    assert error < np.square(pairs.images - pairs.targets).sum((1, 2, 3)).mean() / 2

    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.evaluate(pairs.x, pairs.targets, verbose=0) == pytest.approx(error, rel=1e-4)
    assert loaded.optimizer.iterations.numpy() == model.optimizer.iterations.numpy()

    report = kc.export.to_tflite(loaded.encoder, tmp_path / "model.tflite")
    x = digits.x_test[:4]
    assert_close(kc.export.TFLiteModel(report.path).predict(x), model.encode(x), atol=1e-4)


def test_bad_input(rng):
    model, (images, shifts), *_ = tiny(rng)
    model.compile()
    for x in (images, [images, np.ones((2, 3, 3))], [shifts, images], {"a": images, "b": shifts}):
        with pytest.raises(ValueError, match=r"shapes \[\(3, 2, 2\), \(2,\)\] for transformation"):
            model(x)
    with pytest.raises(ValueError, match="x / 255"):
        model.fit([images, shifts], 255 * images, verbose=0)
    with pytest.raises(ValueError, match=r"Each target must be an image .*\(3, 2, 2\)"):
        model.fit([images, shifts], np.array([0, 1]), verbose=0)
    for name, value in {"transformation": "a", "num_capsules": 0, "consistency_weight": -1}.items():
        with pytest.raises(ValueError, match=f"`{name}` must be"):
            TransformingAutoencoder((4, 4, 1), **{name: value})


def test_targets_are_needed_and_checked_in_datasets():
    pairs = kc.datasets.shifted_pairs(np.ones((4, 6, 6, 1)))
    model = kc.models.TransformingAutoencoder((6, 6, 1), num_capsules=2)
    model.compile()
    with pytest.raises(ValueError, match="transformed images as `y`"):
        model.fit(pairs.x)
    with pytest.raises(ValueError, match="x / 255"):
        model.fit(tf.data.Dataset.from_tensors((tuple(pairs.x), 255 * pairs.targets)))
