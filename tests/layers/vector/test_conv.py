import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import keras_capsules as kc
from keras_capsules import layers
from keras_capsules._common.forms import use_form
from tests import reference
from tests.support import (
    BACKEND,
    assert_close,
    outputs_and_gradients,
    random_capsules,
    randomize,
    tf,
)

CONVS = {1: layers.ConvCapsule1D, 2: layers.ConvCapsule2D, 3: layers.ConvCapsule3D}
PRIMARIES = {1: layers.PrimaryCapsule1D, 2: layers.PrimaryCapsule2D, 3: layers.PrimaryCapsule3D}

ranks = pytest.mark.parametrize("rank", [1, 2, 3])


@st.composite
def geometries(draw, rank):
    """A grid, and the arguments of a window that fits it."""

    def sides(low, high):
        return draw(st.tuples(*[st.integers(low, high)] * rank))

    paddings = ["same", "valid", "causal"] if rank == 1 else ["same", "valid"]
    window = {
        "kernel_size": sides(1, 5 - rank),
        "padding": draw(st.sampled_from(paddings)),
        draw(st.sampled_from(["strides", "dilation_rate"])): sides(1, 3),
    }
    least = CONVS[rank](1, 1, **window)._window.min_input_size
    return tuple(np.add(least, sides(0, 6 - rank)).tolist()), window


@ranks
@given(data=st.data())
def test_primary_matches_reference(rank, data):
    rng = np.random.default_rng(0)
    grid, window = data.draw(geometries(rank))
    x = rng.standard_normal((2, *grid, 3)).astype("float32")
    layer = PRIMARIES[rank](2, 3, **window)
    actual = layer(x)
    assert_close(actual, np.array([reference.primary_capsules(each, layer) for each in x]))
    with use_form(file="float"):
        assert_close(layer(x), actual)
    assert layer.compute_output_shape(x.shape) == layer(x).shape


def test_a_3d_window_shorter_than_its_stride_starts_at_the_first_slice(rng):
    x = rng.standard_normal((1, 3, 1, 1, 3)).astype("float32")
    layer = PRIMARIES[3](2, 3, 1, strides=(3, 1, 1), padding="same")
    assert_close(layer(x), layer(x[:, :1]))


@ranks
@settings(max_examples=4 if BACKEND == "jax" else 40)
@given(data=st.data(), share_weights=st.booleans(), attention=st.booleans())
def test_conv_matches_reference(rank, data, share_weights, attention):
    rng = np.random.default_rng(0)
    grid, window = data.draw(geometries(rank))
    x = random_capsules(rng, (2, *grid, 3, 2))
    routing = "self_attention" if attention else "dynamic"
    layer = CONVS[rank](4, 5, **window, routing=routing, share_weights=share_weights, use_bias=True)
    result = randomize(layer, x.shape, rng).route(x)
    assert_close(layer(x), result.poses)
    assert layer.compute_output_shape(x.shape) == result.poses.shape
    assert_close(result.activations, kc.ops.length(result.poses))

    bias = layer.bias.numpy()
    votes = np.array([reference.conv_votes(each, layer) for each in x])
    for position in np.ndindex(*votes.shape[:-3]):
        if attention:
            prior = layer.routing.prior.numpy()
            expected = reference.self_attention_routing(votes[position], prior=prior, bias=bias)
        else:
            expected = reference.dynamic_routing(votes[position], 3, bias=bias)
        assert_close((result.poses[position], result.couplings[position]), expected, atol=2e-4)


@pytest.mark.parametrize("rank", [2, 3])
@pytest.mark.parametrize("side", [5, 6, 7])
def test_same_padding_falls_where_keras_puts_it(rng, rank, side):
    window = {"kernel_size": 4, "strides": 3, "padding": "same"}
    x = random_capsules(rng, (2, *[side] * rank, 1, 3))
    conv, primary = CONVS[rank](1, 4, **window), PRIMARIES[rank](1, 4, **window, use_bias=False)
    actual = conv(x)
    primary.build(x[..., 0, :].shape)
    primary.kernel.assign(conv.kernel.numpy().reshape(primary.kernel.shape))
    assert_close(actual, primary(x[..., 0, :]))


@pytest.mark.release
@ranks
@pytest.mark.parametrize(
    "window",
    [
        {},
        {"strides": 2},
        {"strides": 2, "padding": "same"},
        {"dilation_rate": 2, "padding": "same"},
    ],
    ids=str,
)
def test_one_graph_serves_every_grid_size(rng, rank, window):
    shape = (*[None] * rank, 2)
    model = keras.Sequential(
        [keras.Input(shape), PRIMARIES[rank](2, 3, 2, **window), CONVS[rank](3, 4, 3, **window)]
    )
    assert model.output_shape == (None, *[None] * rank, 3, 4)

    def step(x):
        return outputs_and_gradients(model, x, model.trainable_weights)

    traced = tf.function(step, [tf.TensorSpec((None, *shape))], autograph=False)
    for grid in [(7, 8, 9), (10, 7, 6)]:
        x = rng.standard_normal((2, *grid[:rank], 2)).astype("float32")
        assert_close(traced(x), step(x), atol=1e-4)


@pytest.mark.parametrize("share_weights", [False, True])
@pytest.mark.parametrize("window", [{"padding": "same"}, {"strides": 2}], ids=str)
def test_gradients_match_finite_differences(rng, share_weights, window):
    layer = layers.ConvCapsule2D(2, 3, 2, **window, share_weights=share_weights, dtype="float64")
    x = tf.constant(random_capsules(rng, (1, 3, 4, 2, 2)), "float64")
    layer.build(x.shape)
    exact, numerical = tf.test.compute_gradient(layer, [x], delta=1e-5)
    assert_close(exact[0], numerical[0], atol=1e-6)


@pytest.mark.release
@pytest.mark.parametrize("side", [1, 2])
@pytest.mark.parametrize("kernel_sizes", [(1, 3), (3, 1)])
def test_too_small_a_grid_fails_in_a_graph_too(side, kernel_sizes):
    model = keras.Sequential(
        [
            keras.Input((None, None, 1)),
            layers.PrimaryCapsule2D(2, 4, kernel_sizes[0]),
            layers.ConvCapsule2D(2, 4, kernel_sizes[1]),
            kc.CapsuleLayer(3, 4, share_weights=True),
        ]
    )
    signature = [tf.TensorSpec(model.input_shape)]
    traced = tf.function(model, signature, autograph=False)
    with pytest.raises(
        tf.errors.OpError, match="input_must_be_at_least_3x3" if side == 2 else None
    ):
        traced(np.ones((5, 4, side, 1), "float32"))
    x = np.ones((5, 4, 3, 1), "float32")
    assert_close(tf.function(model, signature, autograph=False, jit_compile=True)(x), model(x))


def test_kernel_shapes():
    x = keras.Input((5, 5, 6, 4))
    own, shared = (layers.ConvCapsule2D(7, 8, (3, 2), share_weights=each) for each in (False, True))
    own(x), shared(x)
    assert (own.kernel.shape, shared.kernel.shape) == ((3, 2, 6, 7, 4, 8), (3, 2, 7, 4, 8))
    assert shared(np.ones((1, 5, 5, 9, 4))).shape == (1, 3, 4, 7, 8)


@pytest.mark.parametrize(
    ("layer", "shape", "message"),
    [
        (layers.ConvCapsule2D, (6, 6, 8), r"height, width, capsules, dim.*PrimaryCapsule2D"),
        (layers.ConvCapsule1D, (6, 8), r"steps, capsules, dim.*PrimaryCapsule1D"),
        (layers.ConvCapsule3D, (6, 6, 4, 8), r"depth, height, width.*PrimaryCapsule3D"),
        (layers.ConvCapsule2D, (6, 6, None, 8), "known capsules"),
        (layers.ConvCapsule2D, (6, 2, 4, 8), r"at least 3x3.*6x2.*same"),
        (layers.PrimaryCapsule1D, (6,), r"\(batch, steps, channels\)"),
        (layers.PrimaryCapsule3D, (6, 6, 6), r"\(batch, depth, height, width, channels\)"),
    ],
)
def test_wrong_input_shape(layer, shape, message):
    with pytest.raises(ValueError, match=message):
        layer(2, 2, 3)(keras.Input(shape))


def test_dict_of_capsules_is_refused():
    capsules = {"pose": keras.Input((4, 4, 2, 16)), "activation": keras.Input((4, 4, 2))}
    with pytest.raises(ValueError, match=r"ConvCapsule2D expects vector capsules.*CapsulePose"):
        layers.ConvCapsule2D(2, 2, 3)(capsules)


@pytest.mark.parametrize("shape", [(1, 4, 4, 6, 2), (1, 4, 4, 3, 2), (1, 4, 4, 6, 4)])
def test_other_capsules_than_it_was_built_for(shape):
    layer = layers.ConvCapsule2D(2, 2, 3)
    layer.build((None, 4, 4, 3, 4))
    with pytest.raises(ValueError, match="built for 3 input capsules of 4 components"):
        layer(np.ones(shape))


def test_causal_padding_is_for_sequences_alone():
    with pytest.raises(ValueError, match="`padding` must be one of 'valid', 'same'\\."):
        layers.ConvCapsule2D(2, 2, 3, padding="causal")
