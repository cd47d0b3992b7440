import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_capsules.layers import DeepCapsCell, DeepCapsConv
from keras_capsules.routing import DynamicRouting
from tests import reference
from tests.routing.test_dynamic import VOTES
from tests.support import assert_close, random_capsules, randomize, tf

sizes = st.integers(1, 4)


def test_check_values():
    votes = np.array([VOTES, 2 * VOTES[:, ::-1]])
    lengths = np.array([[0.057979, 0.021427], [0.295406, 0.910577]])
    # Each input capsule holds its own votes, which the kernel hands on.
    layer = DeepCapsConv(2, 2, 1, use_bias=False)
    layer.build((None, 1, 2, 3, 4))
    layer.kernel.assign(np.eye(4).reshape(4, 2, 2).transpose(1, 0, 2)[None, None])
    poses = layer(votes.reshape(1, 1, 2, 3, 4))
    assert_close(np.linalg.norm(poses[0, 0], axis=-1), lengths, atol=2e-6)
    assert_close(np.linalg.norm(reference.deepcaps_routing(votes, 3)[0], axis=-1), lengths)


@given(
    shape=st.tuples(*[sizes] * 5),
    sizes=st.tuples(sizes, sizes, sizes),
    strides=st.integers(1, 2),
    iterations=sizes,
    leaky=st.booleans(),
)
def test_matches_reference(shape, sizes, strides, iterations, leaky):
    rng = np.random.default_rng(0)
    layer = DeepCapsConv(*sizes, strides=strides, routing=DynamicRouting(iterations, leaky=leaky))
    x = random_capsules(rng, shape)
    result = randomize(layer, shape, rng).route(x)
    for index, sample in enumerate(x):
        votes = reference.conv_votes(sample, layer)
        poses, couplings = reference.deepcaps_routing(
            votes.reshape(-1, *votes.shape[2:]), iterations, bias=layer.bias.numpy(), leaky=leaky
        )
        assert_close(np.reshape(result.poses[index], poses.shape), poses, atol=1e-4)
        assert_close(np.reshape(result.couplings[index], couplings.shape), couplings, atol=1e-4)


@pytest.mark.parametrize("routing", ["dynamic", "self_attention"])
def test_couplings_sum_to_one_over_the_grid_and_the_types(rng, routing):
    couplings = DeepCapsConv(4, 3, routing=routing).route(random_capsules(rng, (2, 3, 5, 6, 2)))
    assert_close(np.sum(couplings.couplings, (1, 2, 4)), np.ones((2, 6)))


def test_input_types_are_interchangeable(rng):
    layer, x = DeepCapsConv(4, 3), random_capsules(rng, (2, 3, 5, 6, 2))
    assert_close(layer(x[:, :, :, rng.permutation(6)]), layer(x))
    assert_close(layer.bias, np.full((4, 3), 0.1))


def test_one_capsule_reaches_only_its_neighbours():
    x = np.zeros((1, 6, 7, 3, 2), "float32")
    x[0, 2, 4, 1] = 1
    reached = np.any(DeepCapsConv(2, 2, use_bias=False)(x)[0] != 0, axis=(-1, -2))
    assert np.argwhere(reached).tolist() == [[y, x] for y in (1, 2, 3) for x in (3, 4, 5)]


@pytest.mark.parametrize("leaky", [False, True])
def test_one_graph_serves_every_grid_size(rng, leaky):
    cell = DeepCapsCell(3, 4, skip_routing=DynamicRouting(leaky=leaky))
    assert cell(keras.Input((None, None, 2, 3))).shape == (None, None, None, 3, 4)
    traced = tf.function(cell, [tf.TensorSpec((None, None, None, 2, 3))], autograph=False)
    for grid in [(3, 4), (6, 1)]:
        x = random_capsules(rng, (2, *grid, 2, 3))
        assert_close(traced(x), cell(x))


@pytest.mark.parametrize("option", [{"share_weights": False}, {"initial_gain": 2}])
def test_options_that_would_have_no_effect(option):
    with pytest.raises(ValueError, match=f"`{next(iter(option))}`.*ConvCapsule2D"):
        DeepCapsConv(2, 2, **option)


@pytest.mark.parametrize("skip_routing", [None, "dynamic"])
def test_cell_adds_its_branch_and_its_skip_without_squashing(rng, skip_routing):
    def conv(capsules, layer):
        assert layer.bias is None
        return reference.primary_capsules(capsules.reshape(*capsules.shape[:2], -1), layer)

    cell, x = DeepCapsCell(3, 4, skip_routing=skip_routing), random_capsules(rng, (1, 5, 6, 2, 3))
    actual = randomize(cell, x.shape, rng)(x)[0]
    entered = conv(x[0], cell.entry)
    skip = conv(entered, cell.skip) if skip_routing is None else cell.skip(entered[None])[0]
    assert_close(actual, conv(conv(entered, cell.branch[0]), cell.branch[1]) + skip, atol=1e-4)
    assert actual.shape == (3, 3, 3, 4)
    assert np.linalg.norm(actual, axis=-1).max() > 1


def test_cell_reads_a_feature_map_as_capsules_of_one_component(rng):
    cell, x = DeepCapsCell(3, 4), rng.standard_normal((2, 5, 6, 7))
    assert_close(cell(x), cell(x[..., None]), atol=0)


@pytest.mark.parametrize(("dim", "stddev"), [(4, 0.0510), (8, 0.0361)])
def test_cell_kernels_start_at_the_authors_scale(dim, stddev):
    cell = DeepCapsCell(32, dim)
    cell.build((None, 4, 4, 32, dim))
    assert [np.std(each) for each in cell.get_weights()] == pytest.approx([stddev] * 4, rel=0.01)


@pytest.mark.parametrize(
    "initializer",
    [
        None,
        "he_normal",
        keras.initializers.HeNormal,
        lambda shape, dtype: keras.random.normal(shape),
    ],
)
def test_cell_kernels_differ(initializer):
    cell = DeepCapsCell(2, 2, kernel_initializer=initializer, kernel_regularizer="l2")
    cell(np.ones((1, 4, 4, 2, 2)))
    assert len({each.tobytes() for each in cell.get_weights()}) == len(cell.losses) == 4


@pytest.mark.parametrize("kernel_size", [1, 3, 5])
def test_cell_keeps_lengths_with_any_window(rng, kernel_size):
    outputs = DeepCapsCell(8, 8, kernel_size)(random_capsules(rng, (1, 40, 40, 8, 8), 0.7))
    assert 0.5 < np.linalg.norm(outputs, axis=-1).mean() < 0.8


def test_cell_names_its_own_routing_argument():
    with pytest.raises(ValueError, match="`skip_routing` must be 'dynamic'"):
        DeepCapsCell(2, 2, skip_routing=True)


@pytest.mark.parametrize("shape", [(6, 4), (4, 4, None), (4, 4, 4, 2, 2)])
def test_cell_with_the_wrong_input(shape):
    with pytest.raises(ValueError, match="DeepCapsCell expects vector capsules"):
        DeepCapsCell(2, 2)(keras.Input(shape))
