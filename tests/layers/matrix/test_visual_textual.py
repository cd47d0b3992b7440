import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logit

import keras_capsules as kc
from keras_capsules.layers import VisualTextualRouting
from keras_capsules.routing import EMRouting
from tests import reference_em
from tests.support import (
    assert_close,
    assert_finite_and_learning,
    joined,
    outputs_and_gradients,
    random_matrices,
    to_numpy,
)


def pair(rng, grid=(3, 2)):
    return [random_matrices(rng, (2, *grid, 3)), random_matrices(rng, (2, 4))]


def trained_like(layer, x, rng):
    layer(x)
    layer.set_weights([0.3 * rng.standard_normal(each.shape) for each in layer.weights])
    return layer


def standardized(iterations=1, **options):
    schedule = (0.5, 0.6, 0.7)[:iterations]
    return EMRouting(iterations, inverse_temperature=schedule, standardize_cost=True, **options)


@pytest.mark.parametrize("grid", [(), (3,), (3, 2), (2, 1, 2)])
@pytest.mark.parametrize("routing", [None, "em", standardized(2)], ids=["default", "em", "two"])
def test_matches_the_float64_loops(rng, grid, routing):
    x = pair(rng, grid)
    layer = trained_like(VisualTextualRouting(5, routing=routing), x, rng)
    second = keras.tree.map_structure(lambda each: each[1], [layer(x), *x])
    assert_close(second[0], reference_em.visual_textual(*second[1:], layer), atol=2e-3)


def test_the_default_routing_is_that_of_videocapsulenet():
    routing = VisualTextualRouting(3).routing
    assert (routing.inverse_temperature, routing.standardize_cost) == ((0.5, 0.6, 0.7), True)


def test_a_schedule_that_spells_out_the_default_changes_nothing(rng):
    x = random_matrices(rng, (2, 3, 4))
    schedule = [0.01 * (1 - 0.95**step) for step in (1, 2, 3)]
    plain = kc.layers.MatrixCapsuleLayer(3)
    spelled = kc.layers.MatrixCapsuleLayer(3, routing=EMRouting(inverse_temperature=schedule))
    plain(x), spelled(x)
    spelled.kernel.assign(plain.kernel)
    assert_close(spelled(x), plain(x))


@given(st.integers(0, 1000), st.integers(3, 8))
def test_standardised_costs_have_mean_0_and_variance_1_over_the_outputs(seed, outputs):
    result = VisualTextualRouting(outputs).route(pair(np.random.default_rng(seed)))
    z = logit(to_numpy(result.activations)) / 0.7
    assert_close(z.mean(-1), np.zeros((2, 3, 2)), atol=1e-3)
    assert_close(z.var(-1), np.ones((2, 3, 2)), atol=1e-3)
    assert_close(np.sum(result.couplings, -1), np.ones((2, 3, 2, 3 + 4)))


def test_a_silent_sentence_leaves_the_routing_of_the_video_alone(rng):
    video, sentence = pair(rng)
    layer = trained_like(VisualTextualRouting(4), [video, sentence], rng)
    alone = kc.layers.MatrixConvCapsule2D(4, 1, routing=layer.routing)
    alone(video)
    alone.kernel.assign(layer.kernel.numpy()[None, None])
    alone.routing.set_weights(layer.routing.get_weights())
    silent = {**sentence, "activation": 0 * sentence["activation"]}
    assert_close(layer([video, silent]), alone(video), atol=1e-3)
    assert np.abs(layer([video, sentence])["pose"] - alone(video)["pose"]).max() > 0.1


def test_a_position_affects_only_itself(rng):
    x = pair(rng)
    layer = VisualTextualRouting(4)
    before = layer(x)["pose"]
    x[0]["pose"][1, 2, 0] += 1
    changed = np.abs(layer(x)["pose"] - before).max((3, 4)) > 1e-6
    assert np.argwhere(changed).tolist() == [[1, 2, 0]]


def test_the_output_on_which_video_and_sentence_agree_is_the_most_active(rng):
    pose = np.eye(4, dtype="float32").reshape(1, 1, 16)
    x = [{"pose": pose, "activation": np.ones((1, 1), "float32")}] * 2
    layer = trained_like(VisualTextualRouting(4, routing=standardized()), x, rng)
    layer.routing.set_weights([np.zeros(4), np.ones(4)])
    agreeing = layer.sentence_kernel.numpy()
    agreeing[:, 2] = layer.kernel.numpy()[:, 2]
    layer.sentence_kernel.assign(agreeing)
    assert np.argmax(layer(x)["activation"]) == 2


@pytest.mark.parametrize("activation", [0, 1])
def test_identical_votes_give_finite_gradients(rng, activation):
    x = keras.tree.map_structure(np.ones_like, pair(rng))
    x = [{**each, "activation": activation * each["activation"]} for each in x]
    x = joined(x, pair(rng))
    layer = VisualTextualRouting(3, kernel_initializer="ones")
    layer(x)
    results = outputs_and_gradients(layer, x, layer.trainable_weights)
    assert_finite_and_learning(results)


def test_the_fast_gradient_holds_with_a_standardised_cost(rng):
    x = pair(rng)
    fast = trained_like(VisualTextualRouting(4, routing=standardized(3)), x, rng)
    plain = VisualTextualRouting(4, routing=standardized(3, fast_gradient=False))
    plain(x)
    plain.set_weights(fast.get_weights())
    assert_close(*(outputs_and_gradients(each, x, each.weights) for each in (fast, plain)), 2e-3)


def test_the_grid_may_be_of_unknown_size(rng):
    def symbolic(*shape):
        return {"pose": keras.Input((*shape, 16)), "activation": keras.Input(shape)}

    inputs = [symbolic(None, None, 3), symbolic(4)]
    layer = VisualTextualRouting(5)
    model = keras.Model(inputs, layer(inputs))
    for x in (pair(rng, (2, 3)), pair(rng, (4, 1)), pair(rng, (1, 5))):
        assert_close(model.predict_on_batch(x), layer(x), atol=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda video, sentence: video, r"the list \[video, sentence\]"),
        (lambda video, sentence: [video["pose"], sentence], r"the list \[video, sentence\]"),
        (lambda video, sentence: [sentence, video], "the sentence second"),
        (
            lambda video, sentence: [video, {name: sentence[name][:1] for name in sentence}],
            "2 videos and 1 sentences",
        ),
    ],
)
def test_wrong_inputs_are_named(rng, change, message):
    with pytest.raises(ValueError, match=message):
        VisualTextualRouting(3)(change(*pair(rng)))


def test_wrong_settings_are_named(rng):
    with pytest.raises(ValueError, match="`num_capsules` of at least 3"):
        VisualTextualRouting(2)(pair(rng))
    with pytest.raises(ValueError, match="one for each of the 3 `iterations`"):
        EMRouting(inverse_temperature=(0.5, 0.6))
    with pytest.raises(ValueError, match="above 0"):
        EMRouting(2, inverse_temperature=(0.5, 0))
