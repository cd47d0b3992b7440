import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import keras_capsules as kc
from keras_capsules.routing import DynamicRouting
from tests import reference
from tests.support import assert_close, outputs_and_gradients, random_capsules, randomize, tf

# Three children's votes for two parents.
VOTES = np.array([[(1, 0), (0, 1)], [(1, 0), (0, -1)], [(0, 1), (1, 0)]], "float32")

sizes = st.integers(1, 6)


def route_fixed_votes(routing):
    layer = kc.CapsuleLayer(2, 2, routing=routing)
    layer.build((None, 3, 1))
    layer.kernel.assign(VOTES[:, :, None, :])
    return layer.route(np.ones((1, 3, 1), "float32"))


@pytest.mark.parametrize(
    ("iterations", "leaky", "poses", "first_coupling"),
    [
        (1, False, [(0.496904, 0.248452), (0.200000, 0)], 0.500000),
        (2, False, [(0.595414, 0.245217), (0.192269, 0)], 0.621731),
        (3, False, [(0.675469, 0.236935), (0.183882, 0)], 0.748818),
        (1, True, [(0.319438, 0.159719), (0.100000, 0)], 1 / 3),
        (2, True, [(0.404912, 0.177729), (0.102047, 0)], None),
        (3, True, [(0.506051, 0.192612), (0.102315, 0)], None),
    ],
)
def test_check_values(iterations, leaky, poses, first_coupling):
    result = route_fixed_votes(DynamicRouting(iterations, leaky=leaky))
    assert_close(result.poses[0], np.array(poses), atol=2e-6)
    assert_close(reference.dynamic_routing(VOTES, iterations, leaky=leaky)[0], np.array(poses))
    if first_coupling:
        assert float(result.couplings[0, 0, 0]) == pytest.approx(first_coupling, abs=2e-6)


@given(
    shape=st.tuples(sizes, sizes, sizes),
    parents=sizes,
    dim=sizes,
    iterations=st.integers(1, 4),
    leaky=st.booleans(),
    share_weights=st.booleans(),
    use_bias=st.booleans(),
)
def test_matches_reference(shape, parents, dim, iterations, leaky, share_weights, use_bias):
    rng = np.random.default_rng(0)
    layer = kc.CapsuleLayer(
        parents,
        dim,
        routing=DynamicRouting(iterations, leaky=leaky),
        share_weights=share_weights,
        use_bias=use_bias,
    )
    randomize(layer, shape, rng)
    x = random_capsules(rng, shape, length=0.8)
    result = layer.route(x)
    bias = layer.bias.numpy() if use_bias else None
    for index, sample in enumerate(x):
        votes = reference.votes(sample, layer.kernel.numpy())
        poses, couplings = reference.dynamic_routing(votes, iterations, bias=bias, leaky=leaky)
        assert_close(result.poses[index], poses, atol=1e-4)
        assert_close(result.couplings[index], couplings, atol=1e-4)
        assert_close(result.activations[index], np.linalg.norm(poses, axis=-1), atol=4e-4)
    assert_close(layer(x), result.poses, atol=1e-6)


@given(children=sizes, parents=sizes, scale=st.sampled_from([0, 1e-3, 1, 1e3, 1e20]))
def test_couplings_sum_to_one_and_lengths_stay_below_one(children, parents, scale):
    x = random_capsules(np.random.default_rng(0), (2, children, 4), scale)
    result = kc.CapsuleLayer(parents, 5).route(x)
    assert_close(np.sum(result.couplings, -1), np.ones((2, children)))
    assert np.max(result.activations) <= 1 + 1e-6


@given(order=st.permutations(range(6)))
def test_shared_weights_ignore_the_order_of_children(order):
    x = random_capsules(np.random.default_rng(0), (2, 6, 4))
    layer = kc.CapsuleLayer(3, 5, share_weights=True)
    assert_close(layer(x[:, order]), layer(x))


@pytest.mark.parametrize("child_dim", [3, 6])
@pytest.mark.parametrize("share_weights", [False, True])
def test_gradients_match_finite_differences(rng, child_dim, share_weights):
    layer = kc.CapsuleLayer(3, 4, share_weights=share_weights, dtype="float64")
    x = tf.constant(random_capsules(rng, (2, 5, child_dim)), "float64")
    layer(x)
    exact, numeric = tf.test.compute_gradient(layer, [x], delta=1e-6)
    assert_close(exact[0], numeric[0], atol=1e-7)


def test_stop_gradient_treats_couplings_as_constants(rng):
    x = random_capsules(rng, (2, 5, 4), length=0.9)
    full = kc.CapsuleLayer(3, 4)
    stopped = kc.CapsuleLayer(3, 4, routing=DynamicRouting(stop_gradient=True))
    couplings = full.route(x).couplings
    stopped.build(x.shape)
    stopped.set_weights(full.get_weights())

    def with_fixed_couplings(x):
        return kc.ops.squash(tf.einsum("bij,bid,ijde->bje", couplings, x, full.kernel))

    outputs, gradients = outputs_and_gradients(stopped, x)
    assert_close((outputs, gradients), outputs_and_gradients(with_fixed_couplings, x))
    assert np.abs(outputs_and_gradients(full, x)[1][0] - gradients[0]).max() > 1e-3


def test_leak_has_no_weights():
    layer = kc.CapsuleLayer(3, 4, routing=DynamicRouting(leaky=True))
    layer.build((None, 5, 2))
    assert layer.count_params() == 5 * 3 * 2 * 4


@pytest.mark.parametrize(
    "arguments", [{"iterations": 0}, {"iterations": 2.5}, {"leaky": "no"}, {"stop_gradient": 1}]
)
def test_bad_arguments(arguments):
    ((name, value),) = arguments.items()
    with pytest.raises(ValueError, match=f"`{name}` must be .*Received: {name}={value!r}"):
        DynamicRouting(**arguments)


@pytest.mark.parametrize(
    ("agreement", "expected"),
    [
        ("dot", [(0.702601, 0.264308), (0.260776, 0.059961)]),
        ("cosine", [(0.759407, 0.140417), (0.429466, 0.096098)]),
    ],
)
def test_check_values_of_the_segmentation_papers(agreement, expected):
    x = np.ones((1, 3, 1), "float32")
    layer = kc.CapsuleLayer(2, 2, routing=DynamicRouting(agreement=agreement), use_bias=True)
    layer.build(x.shape)
    layer.set_weights([VOTES[:, :, None], np.full((2, 2), 0.1)])
    assert_close(layer(x), np.array([expected]))
    assert_close(layer.route(x).poses, np.array([expected]))
