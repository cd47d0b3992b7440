import keras
import numpy as np
import pytest
from scipy import special

import keras_capsules as kc
from keras_capsules.routing import VariationalBayesRouting
from keras_capsules.routing._variational_bayes import _digamma
from tests.reference_routings import variational_bayes
from tests.routing.spies import LAYERS, routed_rows, with_fixed_votes
from tests.support import (
    assert_close,
    assert_finite_and_learning,
    joined,
    outputs_and_gradients,
    random_capsules,
    random_matrices,
    to_numpy,
)

VOTES = np.array([[(1, 0), (0, 1)], [(1.2, 0.2), (0, -1)], [(0, 1), (1, 0)]])
ACTIVATIONS = np.array([1, 0.8, 0.5])


def test_check_values():
    """A new batch normalisation changes nothing outside training."""
    means = np.array([(0.580359, 0.143258), (0.149757, 0.013257)])
    logits, first = np.array([-1.207001, -0.692494]), np.array([0.810758, 0.789902, 0.521857])
    *expected, couplings = variational_bayes(VOTES, ACTIVATIONS, 3)
    assert_close([*expected, couplings[:, 0]], [means, logits, first], atol=1e-6)

    layer, x = with_fixed_votes("variational_bayes", VOTES, ACTIVATIONS)
    result = layer.route(x)
    assert_close(result.couplings[0, :, 0], first)
    assert_close(result.activations[0], special.expit(logits))
    assert_close(kc.ops.directions(result.poses[0]), kc.ops.directions(means))


@pytest.mark.parametrize("iterations", [1, 3])
@pytest.mark.parametrize("name", LAYERS)
def test_matches_reference(name, iterations, rng):
    _, rows = routed_rows(name, VariationalBayesRouting(iterations), rng)
    for row in rows:
        means, logits, couplings = variational_bayes(
            row["votes"], row["child_activations"], iterations
        )
        found = [row["poses"], row["activations"], row["couplings"]]
        assert_close(found, [means, special.expit(logits), couplings], atol=2e-4)


def test_overlapping_windows_compete(rng):
    layer = kc.layers.MatrixConvCapsule2D(3, (1, 2), routing="variational_bayes")
    left, right = to_numpy(layer.route(random_matrices(rng, (1, 1, 3, 1))).couplings)[0, 0]
    assert_close(np.array([left[0].sum(), left[1].sum() + right[0].sum()]), np.ones(2))


def test_the_digamma_function():
    x = np.geomspace(1, 1e4, 200, dtype="float32")
    assert_close(_digamma(x), special.digamma(x), atol=1e-5)


@pytest.mark.parametrize(("scale", "activation"), [(1000, 1), (1, 0), (0, 1)])
def test_extreme_inputs_stay_finite(scale, activation, rng):
    layer = kc.layers.MatrixCapsuleLayer(3, routing="variational_bayes")
    extreme = random_matrices(rng, (2, 5), scale)
    extreme["activation"] *= activation
    x = joined(extreme, random_matrices(rng, (2, 5)))
    assert_close(to_numpy(layer.route(x).couplings).sum(-1), np.ones((4, 5)))
    assert_finite_and_learning(outputs_and_gradients(layer, x, layer.trainable_weights))


def test_training_normalises_each_type_of_parent(rng):
    layer = kc.layers.MatrixCapsuleLayer(3, routing="variational_bayes")
    # The prior shrinks the means of small poses until their variance is near epsilon.
    outputs = to_numpy(layer(random_matrices(rng, (32, 5), 100), training=True))
    for each in (outputs["pose"], special.logit(outputs["activation"])[..., None]):
        assert_close([each.mean((0, 2)), each.std((0, 2))], [np.zeros(3), np.ones(3)], atol=0.02)


def test_affine_logits_start_rare_and_learn(rng):
    routing = VariationalBayesRouting(2, affine_logits=True)
    layer = kc.layers.MatrixCapsuleLayer(3, routing=routing)
    x = random_matrices(rng, (32, 5), 10)
    layer(x)
    normalization = layer.routing.logit_normalization
    normalization.gamma.assign(np.full(3, 2.0))
    normalization.beta.assign(np.arange(3.0))
    logits = special.logit(to_numpy(layer(x, training=True)["activation"]))
    assert_close(logits.mean(0), np.arange(3.0) - np.log(3), atol=0.01)
    assert_close(logits.std(0), np.full(3, 2.0), atol=0.04)
    assert len(normalization.trainable_weights) == 2


def test_statistics_are_saved_and_go_on_learning(rng, tmp_path):
    model = keras.Sequential(
        [keras.Input((6, 4)), kc.CapsuleLayer(3, 4, routing="variational_bayes")]
    )
    x = random_capsules(rng, (8, 6, 4))
    new = to_numpy(model(x))
    model(x, training=True)
    assert np.abs(to_numpy(model(x)) - new).max() > 1e-3
    assert_close(model(x[:1]), model(x)[:1])

    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_close(loaded(x), model(x), atol=0)
    assert_close(loaded(x, training=True), model(x, training=True))
    assert_close(loaded(x), model(x))


@pytest.mark.parametrize("kind", [kc.layers.ConvCapsule1D, kc.layers.ConvCapsule1DTranspose])
def test_padding_is_left_out_of_the_statistics(kind, rng):
    x, mask = random_capsules(rng, (4, 9, 2, 3)), np.tile(np.arange(9) < 5, (4, 1))
    short, padded = (kind(3, 4, 3, padding="same", routing="variational_bayes") for _ in "12")
    short(x), padded(x)
    padded.set_weights(short.get_weights())
    assert_close(padded(x, mask=mask, training=True)[:, :5], short(x[:, :5], training=True), 1e-4)
    assert_close(padded.get_weights(), short.get_weights())
