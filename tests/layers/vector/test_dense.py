import keras
import numpy as np
import pytest

import keras_capsules as kc
from tests.support import assert_close, random_capsules, to_numpy


@pytest.mark.parametrize(
    ("options", "shapes"),
    [
        ({}, [(12, 3, 4, 5)]),
        ({"use_bias": True}, [(12, 3, 4, 5), (3, 5)]),
        ({"share_weights": True}, [(3, 4, 5)]),
    ],
)
def test_weights(options, shapes):
    layer = kc.CapsuleLayer(3, 5, **options)
    layer.build([None, 2, 3, 2, 4])
    assert [each.shape for each in layer.weights] == shapes


def test_grid_is_flattened_in_row_major_order(rng):
    layer, x = kc.CapsuleLayer(3, 5), random_capsules(rng, (2, 2, 3, 2, 4))
    assert_close(layer(x), layer(x.reshape(2, 12, 4)), atol=0)
    assert layer.route(x).couplings.shape == (2, 12, 3)


def test_shared_weights_take_any_number_of_children(rng):
    layer = kc.CapsuleLayer(3, 5, share_weights=True)
    model = keras.Sequential([keras.Input((None, None, 2, 4)), layer])
    for grid in [(1, 1), (3, 2), (4, 5)]:
        x = random_capsules(rng, (2, *grid, 2, 4))
        assert_close(model.predict(x, verbose=0), layer(x))


def test_regularizers_and_constraints_apply(rng):
    layer = kc.CapsuleLayer(
        2, 3, kernel_regularizer=keras.regularizers.L2(0.5), kernel_constraint="non_neg"
    )
    model = keras.Sequential([keras.Input((4, 2)), layer, kc.layers.CapsuleActivation()])
    assert float(sum(model.losses)) == pytest.approx(0.5 * np.sum(layer.kernel.numpy() ** 2))
    model.compile("sgd", kc.losses.MarginLoss())
    model.train_on_batch(random_capsules(rng, (2, 4, 2)), np.array([0, 1]))
    assert layer.kernel.numpy().min() == 0


@pytest.mark.parametrize(
    "make",
    [
        lambda: kc.CapsuleLayer(3, 4),
        lambda: kc.layers.PrimaryCapsule2D(2, 4, 3),
        kc.layers.Squash,
        kc.layers.CapsuleActivation,
    ],
)
def test_input_beyond_the_range_of_float16_stays_finite(rng, make):
    keras.config.set_dtype_policy("mixed_float16")
    assert np.isfinite(to_numpy(make()(random_capsules(rng, (2, 4, 4, 8), 1e9)))).all()


def test_route_is_wide_under_mixed_precision(rng):
    layer = kc.CapsuleLayer(3, 4, dtype="mixed_float16")
    x = random_capsules(rng, (2, 5, 4))
    assert (layer(x).dtype, layer.route(x).couplings.dtype) == ("float16", "float32")


def test_unknown_number_of_children_names_the_fix():
    with pytest.raises(ValueError, match=r"\(None, None, 8\).*share_weights=True"):
        kc.CapsuleLayer(3, 4)(keras.Input((None, 8)))


@pytest.mark.parametrize("shape", [(2, 6, 4), (2, 10, 4), (2, 5, 3), (2, 20)])
def test_input_that_no_longer_fits_the_kernel(shape):
    layer = kc.CapsuleLayer(3, 4)
    layer.build((None, 5, 4))
    with pytest.raises(ValueError, match="built for 5 input capsules of 4 components"):
        layer(np.ones(shape))


@pytest.mark.parametrize(
    ("sizes", "name"),
    [((0, 4), "num_capsules"), ((3, 4.0), "capsule_dim"), ((True, 4), "num_capsules")],
)
def test_bad_sizes(sizes, name):
    with pytest.raises(ValueError, match=f"`{name}` must be a positive integer"):
        kc.CapsuleLayer(*sizes)


def test_numpy_sizes_are_saved_as_plain_integers():
    config = kc.CapsuleLayer(np.int64(3), np.int32(4)).get_config()
    assert type(config["num_capsules"]) is type(config["capsule_dim"]) is int


def test_misspelt_option_is_refused():
    with pytest.raises(ValueError, match="routings"):
        kc.CapsuleLayer(3, 4, routings=3)


def test_the_older_layers_count_of_passes_gets_its_replacement():
    with pytest.raises(ValueError, match=r"routing=kc.routing.DynamicRouting\(5\)"):
        kc.CapsuleLayer(10, 16, routings=5)
