import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_capsules import layers
from keras_capsules._common.forms import use_form
from tests import reference
from tests.support import BACKEND, assert_close, random_capsules, randomize, to_numpy

TRANSPOSED = {rank: getattr(layers, f"ConvCapsule{rank}DTranspose") for rank in (1, 2, 3)}


@st.composite
def transposed_geometries(draw, rank):
    def sides(low, high):
        return draw(st.tuples(*[st.integers(low, high)] * rank))

    name, steps = draw(st.sampled_from(["strides", "dilation_rate"])), sides(1, 3 - rank // 2)
    least = steps if name == "strides" else 1
    window = {
        "kernel_size": tuple(np.add(least, sides(0, 4 - rank)).tolist()),
        "padding": draw(st.sampled_from(["same", "valid"])),
        name: steps,
    }
    return sides(1, 5 - rank), window


@pytest.mark.parametrize("rank", [1, 2, 3])
@settings(max_examples=3 if BACKEND == "jax" else 15)
@given(data=st.data(), share_weights=st.booleans())
def test_matches_reference(rank, data, share_weights):
    rng = np.random.default_rng(0)
    grid, window = data.draw(transposed_geometries(rank))
    x = random_capsules(rng, (2, *grid, 2, 3))
    layer = TRANSPOSED[rank](3, 2, share_weights=share_weights, use_bias=True, **window)
    result, bias = randomize(layer, x.shape, rng).route(x), layer.bias.numpy()
    assert layer.compute_output_shape(x.shape) == tuple(result.poses.shape)
    for sample, poses, couplings in zip(
        x, *to_numpy([result.poses, result.couplings]), strict=True
    ):
        votes = reference.conv_votes(sample, layer, transposed=True)
        for at in np.ndindex(votes.shape[:rank]):
            expected = reference.dynamic_routing(votes[at], 3, bias=bias)
            assert_close((poses[at], couplings[at]), expected, atol=2e-4)
    assert_close(layer(x), result.poses, atol=1e-4)
    with use_form(file="int8"):
        assert_close(layer(x), result.poses, atol=1e-4)


@pytest.mark.parametrize("padding", ["same", "valid"])
@pytest.mark.parametrize(("kernel_size", "strides"), [(4, 2), (3, 2), ((5, 2), (3, 2)), (2, 1)])
def test_a_lone_vote_is_that_of_keras(kernel_size, strides, padding, rng):
    x = random_capsules(rng, (2, 3, 4, 1, 3))
    window = {"kernel_size": kernel_size, "strides": strides, "padding": padding}
    layer = randomize(layers.ConvCapsule2DTranspose(1, 5, **window), x.shape, rng)
    stock = keras.layers.Conv2DTranspose(5, use_bias=False, **window)
    stock.build(x[..., 0, :].shape)
    stock.set_weights([layer.kernel.numpy()[:, :, 0, 0].swapaxes(2, 3)])
    votes = to_numpy(stock(x[..., 0, :]))
    assert_close(layer(x)[..., 0, :], np.apply_along_axis(reference.squash, -1, votes))


def test_the_grid_may_be_unknown(rng):
    layer = layers.ConvCapsule2DTranspose(2, 4, 3, strides=2)
    model = keras.Sequential([keras.Input((None, None, 2, 3)), layer])
    for grid in [(2, 3), (4, 1), (3, 3)]:
        x = random_capsules(rng, (2, *grid, 2, 3))
        assert_close(model.predict_on_batch(x), layer(x))


@pytest.mark.parametrize(("padding", "more"), [("same", 0), ("valid", 2)])
def test_masked_steps_change_nothing_and_stay_masked(padding, more, rng):
    x = random_capsules(rng, (1, 7, 2, 3))
    mask = np.array([[0, 0, 1, 1, 1, 0, 0]], bool)
    layer = layers.ConvCapsule1DTranspose(2, 4, 4, strides=2, padding=padding, use_bias=True)
    randomize(layer, x.shape, rng)
    expected = np.pad(to_numpy(layer(x[:, 2:5])), [(0, 0), (4, 4), (0, 0), (0, 0)])
    assert_close(layer(x, mask=mask), expected)
    assert_close(layer.route(x, mask).poses, expected)
    assert np.flatnonzero(to_numpy(layer.compute_mask(x, mask))[0, :, 0]).tolist() == [
        *range(4, 10 + more)
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"strides": 3}, "at least the strides"), ({"padding": "causal"}, "`padding` must be one of")],
)
def test_bad_windows(options, message):
    with pytest.raises(ValueError, match=message):
        layers.ConvCapsule1DTranspose(2, 4, 2, **options)
