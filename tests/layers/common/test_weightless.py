import keras
import numpy as np
import pytest

import keras_capsules as kc
from keras_capsules import layers
from tests.support import assert_close, random_capsules

CLASSES = np.array([[[0.1, 0.2], [0.6, 0.3], [0.0, 0.4]]], "float32")


@keras.saving.register_keras_serializable("tests")
class ToDict(keras.layers.Layer):
    def call(self, x):
        return {"pose": x[..., 1:], "activation": keras.ops.sigmoid(x[..., 0])}


def test_activation_and_pose(rng):
    poses, activations = random_capsules(rng, (2, 3, 4), 0.7), rng.random((2, 3))
    posed = {"pose": poses, "activation": activations}
    assert_close(layers.CapsuleActivation()(poses), np.full((2, 3), 0.7))
    assert_close(layers.CapsuleActivation()(posed), activations)
    assert_close(layers.CapsulePose()(poses), poses)
    assert_close(layers.CapsulePose()(posed), poses)


def test_flatten_keeps_poses_with_their_activations(rng):
    poses = rng.random((2, 3, 2, 5, 4))
    flat = layers.FlattenCapsules()({"pose": poses, "activation": poses[..., 0]})
    assert_close(flat["pose"], poses.reshape(2, 30, 4))
    assert_close(flat["activation"], flat["pose"][..., 0])


def test_a_dict_passes_through_sequential_and_saves_and_converts(rng, tmp_path):
    """Keras does not promise this, and every matrix capsule model depends on it."""
    chain = [ToDict(), layers.CapsuleDropout(0.5), layers.FlattenCapsules()]
    model = keras.Sequential([keras.Input((2, 3, 5)), *chain, layers.CapsuleActivation()])
    x = rng.standard_normal((4, 2, 3, 5))
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    path = kc.export.to_tflite(loaded, tmp_path / "model.tflite").path
    expected = 1 / (1 + np.exp(-x[..., 0].reshape(4, 6)))
    assert_close(kc.export.TFLiteModel(path).predict(x), expected)


@pytest.mark.parametrize("axis", [0, 3, -3])
def test_squash_refuses_the_batch_axis_and_missing_ones(axis):
    with pytest.raises(ValueError, match="other than the batch"):
        layers.Squash(axis=axis)(keras.Input((3, 4)))


@pytest.mark.parametrize(
    ("labels", "kept"),
    [
        (None, [0, 1, 0]),
        ([2], [0, 0, 1]),
        ([[0]], [1, 0, 0]),
        ([[0, 0, 1]], [0, 0, 1]),
        ([[True, False, True]], [1, 0, 1]),
    ],
)
def test_mask(labels, kept):
    inputs = CLASSES if labels is None else [CLASSES, np.array(labels)]
    expected = (CLASSES * np.array(kept)[:, None]).reshape(1, 6)
    assert_close(layers.CapsuleMask()(inputs), expected, atol=1e-7)


def test_mask_follows_the_activation_of_a_dict():
    masked = layers.CapsuleMask()({"pose": CLASSES, "activation": np.array([[0.9, 0.2, 0.1]])})
    assert_close(masked, np.array([[0.1, 0.2, 0, 0, 0, 0]]))


def test_mask_keeps_one_capsule_in_a_tie():
    assert np.count_nonzero(layers.CapsuleMask()(np.ones((1, 3, 2)))) == 2


def test_mask_reads_large_float_labels_exactly_under_mixed_precision():
    mask = layers.CapsuleMask(dtype="mixed_bfloat16")
    masked = mask([np.ones((1, 400, 1), "float32"), np.array([301.0], "float32")])
    assert np.flatnonzero(np.asarray(masked)).tolist() == [301]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([CLASSES, np.array([3])], "from 0 to 2. Received: 3"),
        ([CLASSES, np.ones((1, 4))], r"shape \(batch, 3\)"),
        ([CLASSES] * 3, "a list of 3 inputs"),
        (np.ones((1, 2, 3, 4)), "one capsule for each class"),
    ],
)
def test_mask_refuses(inputs, message):
    with pytest.raises(ValueError, match=message):
        layers.CapsuleMask()(inputs)


def test_dropout_drops_whole_capsules_and_keeps_the_mean(rng):
    x = rng.uniform(1, 2, (40, 5, 20, 4)).astype("float32")
    layer = layers.CapsuleDropout(0.25, seed=1)
    factors = np.array(layer(x, training=True)) / x
    assert np.ptp(factors, axis=-1).max() < 1e-6
    assert np.unique(factors.round(3)) == pytest.approx([0, 1.333])
    assert np.mean(factors == 0) == pytest.approx(0.25, abs=0.02)
    assert np.any((factors[0] == 0) != (factors[1] == 0))
    assert_close(layer(x), x, atol=0)


def test_dropout_differs_by_call_and_repeats_by_seed():
    x = np.ones((4, 16, 2))
    layer = layers.CapsuleDropout(0.5, seed=1)
    first, second = layer(x, training=True), layer(x, training=True)
    assert np.any(first != second)
    assert_close(layers.CapsuleDropout(0.5, seed=1)(x, training=True), first, atol=0)


def test_dropout_of_a_dict_zeroes_activations_alone(rng):
    posed = {"pose": rng.random((8, 16, 4)), "activation": np.full((8, 16), 0.75)}
    dropped = layers.CapsuleDropout(0.5)(posed, training=True)
    assert np.unique(dropped["activation"]).tolist() == [0, 0.75]
    assert_close(dropped["pose"], posed["pose"])


@pytest.mark.parametrize("rate", [-0.1, 1, 20, "0.5", float("nan")])
def test_bad_dropout_rate(rate):
    with pytest.raises(ValueError, match="`rate` must be"):
        layers.CapsuleDropout(rate)
