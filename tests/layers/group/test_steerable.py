import keras
import numpy as np
import pytest
from hypothesis import given, settings, strategies
from scipy import ndimage
from scipy.special import expit

import keras_capsules as kc
from keras_capsules.layers import SteerableCapsule2D
from tests import reference_groups
from tests.groups.samples import planar_capsules, quarter_turn
from tests.reference_groups import as_complex, as_pairs
from tests.support import assert_close, needs_float64, outputs_and_gradients, tf, to_numpy


@pytest.mark.parametrize(("size", "iterations"), [(2, 0), (5, 0), (5, 2), (8, 1)])
def test_the_convolution_sums_each_childs_own_vote(rng, size, iterations):
    layer = SteerableCapsule2D(2, size, padding="valid", iterations=iterations)
    x = planar_capsules(rng, 1, size, size + 1, 3)
    found = to_numpy(layer(x))
    for column, parent in np.ndindex(2, 2):
        window = np.s_[0, :, column : column + size]
        z, evidence = reference_groups.steerable_capsule(
            as_complex(x["pose"][window]),
            x["activation"][window],
            layer.kernel.numpy()[..., parent],
            iterations,
        )
        gate = expit((abs(z) + evidence) / np.sqrt(1 + layer.normalization.epsilon))
        assert_close(found["pose"][0, 0, column, parent], as_pairs(np.array(z / abs(z))), 1e-4)
        assert_close(found["activation"][0, 0, column, parent], 2 * abs(z) * gate)


@settings(max_examples=15)
@given(
    seed=strategies.integers(0, 2**31 - 1),
    grid=strategies.tuples(*[strategies.integers(7, 10)] * 2),
    window=strategies.sampled_from([(3, "same"), (7, "same"), (2, "valid"), (4, "valid")]),
    strides=strategies.integers(1, 2),
    iterations=strategies.integers(0, 2),
    is_image=strategies.booleans(),
    training=strategies.booleans(),
)
@needs_float64
def test_a_quarter_turn_is_exact_at_any_size(
    seed, grid, window, strides, iterations, is_image, training
):
    keras.utils.set_random_seed(seed)
    rng, (size, padding) = np.random.default_rng(seed), window
    layer = SteerableCapsule2D(
        3, size, strides=strides, padding=padding, iterations=iterations, dtype="float64"
    )
    x = rng.uniform(size=(2, *grid, 3)) if is_image else planar_capsules(rng, 2, *grid, 2)
    before = to_numpy(layer(x, training=training))
    assert before["pose"].std(0).mean() > 0.05
    assert_close(layer(quarter_turn(x), training=training), quarter_turn(before), atol=1e-9)


def blobs(rng, side, degrees):
    """Smooth spots, drawn turned about the centre, so that nothing is resampled."""
    steps = np.arange(side) - (side - 1) / 2
    centres = (rng.normal(0, side / 10, (16, 5, 2)) @ [1, 1j]) * np.exp(1j * np.radians(degrees))
    offsets = (steps + 1j * steps[:, None])[..., None] - centres[:, None, None]
    return np.exp(-(abs(offsets) ** 2) / 8).sum(-1, keepdims=True).astype("float32")


def pose_errors(model, side, degrees):
    before, after = (
        as_complex(model(blobs(np.random.default_rng(0), side, each))["pose"])
        for each in (0, degrees)
    )
    return abs(np.angle(after / before / np.exp(1j * np.radians(degrees)), deg=True))


@pytest.mark.parametrize("degrees", [17, 45])
@pytest.mark.parametrize(("side", "iterations"), [(32, 0), (27, 1)])
def test_untrained_poses_follow_any_angle(side, iterations, degrees):
    keras.utils.set_random_seed(0)
    model = kc.models.steerable_capsnet((side, side, 1), 8, iterations=iterations)
    # The median runs from 5 to 8.4 degrees with the initial weights, which differ by backend.
    assert np.median(pose_errors(model.encoder, side, degrees)) < 12


def test_square_windows_fail_that_test():
    keras.utils.set_random_seed(0)
    model = kc.models.group_capsnet((32, 32, 1), 8, conv_capsules=(4, 4, 4), decoder=False)
    assert np.median(pose_errors(model.encoder, 32, 45)) > 20


def test_a_flat_region_has_no_pose_and_no_activation():
    """A constant activation there would give rounding errors a vote."""
    found = to_numpy(SteerableCapsule2D(4)(np.full((1, 13, 13, 3), 0.7)))
    assert not found["pose"][0, 4:-4, 4:-4].any()
    assert not found["activation"][0, 4:-4, 4:-4].any()
    assert found["activation"][0, 0].all()


def test_brightness_counts_beside_the_gradient(rng):
    layer, x = SteerableCapsule2D(4), ndimage.gaussian_filter(rng.normal(size=(1, 13, 13, 1)), 1)
    darker, lighter = (to_numpy(layer(each))["activation"][0, 6, 6] for each in (x, x + 1))
    assert abs(lighter / darker - 1).max() > 0.05


@pytest.mark.parametrize("iterations", [0, 2])
def test_route_gives_the_outputs_and_an_outlier_counts_least(iterations):
    ones = keras.initializers.Ones()
    layer = SteerableCapsule2D(1, 3, iterations=iterations, kernel_initializer=ones)
    poses = np.array([[1, 0], [1, 0], [-1, 0]], "float32")
    x = {"pose": np.tile(poses, (1, 3, 3, 1, 1)), "activation": np.ones((1, 3, 3, 3), "float32")}
    routed = layer.route(x)
    assert_close({"pose": routed.poses, "activation": routed.activations}, layer(x))
    first, second, outlier = to_numpy(routed.couplings)[0, 1, 1, :, 0]
    assert_close([second, outlier], [first, 0 * first if iterations else first], atol=1e-4)


def test_mixes_with_the_other_group_layers(rng, tmp_path):
    model = keras.Sequential([keras.Input((8, 8, 3))])
    model.add(kc.layers.PrimaryGroupCapsule2D())
    model.add(SteerableCapsule2D(4, 3))
    model.add(kc.layers.GroupConvCapsule2D(4))
    model.add(SteerableCapsule2D(4, 3, strides=2))
    model.add(kc.layers.GroupCapsuleLayer(3))
    model.save(tmp_path / "model.keras")
    x = rng.uniform(size=(4, 8, 8, 3)).astype("float32")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_close(loaded(quarter_turn(x)), quarter_turn(model(x)), atol=2e-3)


@pytest.mark.release
def test_a_grid_of_unknown_size_is_halved_about_its_centre(rng):
    image = keras.Input((None, None, 2))
    model = keras.Model(image, SteerableCapsule2D(3, 3, strides=2)(image))

    def step(x):
        return outputs_and_gradients(model, x, model.trainable_weights)

    graph = tf.function(step, [tf.TensorSpec((None, None, None, 2))], autograph=False)
    x = rng.uniform(size=(2, 7, 6, 2)).astype("float32")
    assert_close(graph(x), step(x), atol=1e-4)


def used_on(first, second):
    layer = SteerableCapsule2D(2)
    layer(first)
    layer(second)


def symbolic(*shape, dim=2):
    return {"pose": keras.Input((*shape, dim)), "activation": keras.Input(shape)}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: SteerableCapsule2D(2, 4), "`kernel_size` must be odd"),
        (lambda: SteerableCapsule2D(2, 1), "`kernel_size` must be at least 2"),
        (lambda: SteerableCapsule2D(2, (3, 5)), "`kernel_size` must be the same along both"),
        (lambda: SteerableCapsule2D(2, strides=3), "`strides` must be 1 or 2"),
        (lambda: SteerableCapsule2D(2, strides=(1, 2)), "`strides` must be the same along both"),
        (lambda: SteerableCapsule2D(2, iterations=-1), "`iterations` must be a whole number"),
        (lambda: SteerableCapsule2D(2, activation="relu"), "`activation` must be one of 'gate'"),
        (lambda: SteerableCapsule2D(2)(keras.Input((4, 4))), "last axis of size 1"),
        (lambda: SteerableCapsule2D(2)(keras.Input((4, 4, 3, 8))), "a dict of SO"),
        (lambda: SteerableCapsule2D(2)(symbolic(4)), r"\(batch, height, width, capsules, 2\)"),
        (lambda: SteerableCapsule2D(2)(symbolic(4, 4, 1, dim=16)), "MatrixCapsuleLayer"),
        (
            lambda: SteerableCapsule2D(2, 5, strides=2, padding="valid")(symbolic(8, 8, 1)),
            "After halving, SteerableCapsule2D .* at least 5x5. Received: 4x4",
        ),
        (
            lambda: used_on(keras.Input((4, 4, 3)), symbolic(4, 4, 3)),
            "built for images with 3 channels. Received: 3 types of capsule",
        ),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
