"""The Set Transformer, the object decoder and the sparsity terms."""

import numpy as np
import pytest

import keras_capsules as kc
from keras_capsules.layers._stacked.affine import affine_map, compose
from keras_capsules.models._stacked.sparsity import posterior_entropies, prior_sparsity
from tests import reference_stacked as reference
from tests.layers.stacked.samples import perturbed, sample
from tests.support import assert_close


def transformer(rng, mode):
    layer = kc.layers.SetTransformer(
        3, 5, num_layers=2, num_heads=2, hidden_dim=7, presence_attention=mode
    )
    layer.build([(None, None, 4), (None, None)])
    return perturbed(layer, rng)


@pytest.mark.parametrize("mode", ["log", "reference"])
def test_set_transformer_matches_the_loop_in_any_order(rng, mode):
    layer, x = transformer(rng, mode), [rng.normal(size=(2, 6, 4)), rng.uniform(size=(2, 6))]
    assert_close(layer(x)[1], reference.set_transformer(layer, *sample(x, 1)))
    assert_close(layer([each[:, ::-1] for each in x]), layer(x))


def test_only_log_attention_sees_the_second_most_present_member(rng):
    members, presences = rng.normal(size=(1, 3, 4)), np.array([[0.9, 0.8, 0.1]])
    changed = members + np.array([0, 1, 0])[:, None]
    log, only_first = transformer(rng, "log"), transformer(rng, "reference")
    assert np.abs(log([members, presences]) - log([changed, presences])).max() > 1e-3
    assert_close(only_first([members, presences]), only_first([changed, presences]), atol=0)


def test_modes_agree_on_hard_presences_and_ignore_padding(rng):
    log, other = transformer(rng, "log"), transformer(rng, "reference")
    other.set_weights(log.get_weights())
    members = rng.normal(size=(1, 3, 4))
    padded = [np.hstack([members, np.full((1, 2, 4), np.nan)]), np.array([[1.0, 1, 1, 0, 0]])]
    for layer in (log, other):
        assert_close(layer(padded), log([members, np.ones((1, 3))]))


@pytest.mark.parametrize(
    "shapes", [[(2, 6, 4)], [(2, 6, 4), (2, 5)], [(2, 6, 3), (2, 6)], [(2, 6, 4), (2, 6, 1)]]
)
def test_set_transformer_refuses_mismatched_shapes(rng, shapes):
    inputs = [np.ones(each) for each in shapes]
    with pytest.raises(ValueError, match=r"expects \[members, presences\]"):
        transformer(rng, "log")(inputs if len(inputs) > 1 else inputs[0])


def test_pose_of_zeros():
    assert_close(affine_map(np.zeros(6, "float32")), np.array([0.51, 0, 0, 0, 0.51, 0]))


def test_moving_an_object_moves_its_votes_alike(rng):
    motion = np.array([0.6, -0.8, 0.3, 0.8, 0.6, -0.2])
    pose, relation = rng.normal(size=(2, 6))
    vote = np.vstack([np.reshape(compose(pose, relation), (2, 3)), [0, 0, 1]])
    assert_close(compose(compose(motion, pose), relation), (motion.reshape(2, 3) @ vote).ravel())


@pytest.mark.parametrize("transformation", ["affine", "similarity"])
def test_object_decoder_matches_the_loop(rng, transformation):
    layer = kc.layers.ObjectCapsuleDecoder(
        4, transformation=transformation, hidden_units=6, min_vote_scale=0.03
    )
    x = rng.normal(size=(2, 3, 5))
    layer.build(x.shape)
    found = sample(perturbed(layer, rng, 0.1)(x), 1)
    for index in range(3):
        assert_close(sample(found, index), reference.decode_object(layer, index, x[1, index]), 1e-4)


def test_each_object_has_its_own_networks():
    poses = np.asarray(kc.layers.ObjectCapsuleDecoder(4)(np.ones((1, 3, 8)))["pose"])[0]
    assert np.abs(poses - np.roll(poses, 1, 0)).max(1).min() > 0.01


def test_noise_reaches_only_the_logits_and_only_in_training():
    layer, x = kc.layers.ObjectCapsuleDecoder(4), np.ones((500, 3, 8))
    quiet, noisy = layer(x), layer(x, training=True)
    assert_close(layer(x), quiet, atol=0)
    assert_close(noisy["votes"], quiet["votes"], atol=0)
    noise = np.asarray(noisy["logit"] - quiet["logit"])
    assert (noise.min(), noise.max()) == pytest.approx((-2, 2), abs=0.05)


def test_sparsity_is_best_with_an_object_for_each_class():
    def terms(presences):
        both = {**prior_sparsity(presences, 1, 4), **posterior_entropies(presences)}
        return [float(np.mean(each)) for each in both.values()]

    assert terms(np.eye(4)) == pytest.approx([0, 0, 0, np.log(4)], abs=1e-6)
    assert terms(np.eye(4)[[0] * 4]) == pytest.approx([0, (9 + 3) / 4, 0, 0], abs=1e-6)
    for batch in (3, 128):
        assert terms(np.full((batch, 4), 0.25))[:2] == [0, 0]
