import keras
import numpy as np
import pytest
from scipy.special import expit

import keras_capsules as kc
from keras_capsules import layers
from keras_capsules.routing import DynamicRouting, EMRouting
from tests import reference, reference_em
from tests.support import (
    assert_close,
    needs_float64,
    outputs_and_gradients,
    random_matrices,
    tf,
    to_numpy,
)

# In float64, since three passes magnify rounding.
EXACT = {
    "dtype": "float64",
    "kernel_initializer": keras.initializers.RandomNormal(stddev=0.5),
    "routing": EMRouting(beta_u_initializer="glorot_uniform"),
}

WINDOWS = [
    ((5, 4), {"kernel_size": 3}),
    ((7, 6), {"kernel_size": 3, "strides": 2}),
    ((5, 6), {"kernel_size": (3, 4), "strides": (2, 3), "padding": "same"}),
    ((4, 3), {"kernel_size": (2, 3), "padding": "same"}),
    ((6, 5), {"kernel_size": (3, 2), "dilation_rate": (2, 3), "padding": "same"}),
    ((7, 5), {"kernel_size": (2, 3), "strides": (3, 1)}),
    ((5, 4), {"kernel_size": 2, "strides": 2}),
    ((3, 5, 4), {"kernel_size": (2, 3, 2), "strides": (1, 2, 1), "padding": "same"}),
]


def conv_layer(grid, **options):
    return getattr(layers, f"MatrixConvCapsule{len(grid)}D")(3, **options)


def sample(capsules, index):
    return {name: each[index] for name, each in capsules.items()}


def totals_by_child(layer, x):
    """Each input capsule's couplings, summed over all its windows, and their number."""
    *grid, types = x["activation"].shape[1:]
    outputs, taps = reference.window_taps(grid, layer)
    couplings = np.reshape(
        np.asarray(layer.route(x).couplings)[-1], (*outputs, *layer.kernel_size, types, -1)
    )
    totals, windows = np.zeros((2, *grid, types))
    for position, offset, source in taps:
        totals[source] += couplings[position][offset].sum(-1)
        windows[source] += 1
    assert totals.sum() == pytest.approx(couplings.sum(), rel=1e-5)
    return totals, windows


@pytest.mark.parametrize("capsule_pooling", [False, True])
@pytest.mark.parametrize(("grid", "window"), WINDOWS, ids=str)
@needs_float64
def test_convolution_matches_the_loops(rng, grid, window, capsule_pooling):
    x = to_numpy(random_matrices(rng, (2, *grid, 2)))
    layer = conv_layer(grid, **window, **EXACT, capsule_pooling=capsule_pooling)
    found = sample(layer(x), 1)
    expected = reference_em.matrix_conv(x["pose"][1], x["activation"][1], layer)
    assert_close(found, expected, atol=1e-5)


@pytest.mark.parametrize(("grid", "window"), WINDOWS, ids=str)
@pytest.mark.parametrize(
    ("routing", "scale"),
    [(EMRouting(1), 1), (EMRouting(2), 1), (EMRouting(3), 1000), (DynamicRouting(2), 1)],
)
def test_couplings_sum_to_one_over_all_windows(rng, grid, window, routing, scale):
    x = random_matrices(rng, (2, *grid, 2), scale)
    totals, windows = totals_by_child(conv_layer(grid, **window, routing=routing), x)
    assert_close(totals, np.minimum(windows, 1))


@pytest.mark.parametrize(
    ("strides", "coverage"),
    [(1, [1, 2, 3, 2, 1]), (2, [1, 1, 2, 1, 2, 1, 1]), (2, [1, 1, 2, 1, 1, 0])],
)
@pytest.mark.parametrize("leaky", [False, True])
def test_first_couplings_follow_the_coverage(rng, strides, coverage, leaky):
    x = random_matrices(rng, (1, 1, len(coverage), 1))
    routing = DynamicRouting(1, leaky=leaky)
    layer = layers.MatrixConvCapsule2D(4, (1, 3), strides=strides, routing=routing)
    found = layer.route(x).couplings[0, 0, :, :, 0]
    windows = np.lib.stride_tricks.sliding_window_view(coverage, 3)[::strides]
    assert_close(found, 1 / (4 * windows + leaky))


def test_a_leak_competes_once_for_each_child(rng):
    x = random_matrices(rng, (1, 3, 4, 2), scale=0)
    totals, windows = totals_by_child(
        layers.MatrixConvCapsule2D(3, 2, routing=DynamicRouting(2, leaky=True)), x
    )
    assert_close(totals, 3 * windows / (3 * windows + 1))


@pytest.mark.parametrize("grid", [(), (3,), (2, 3), (2, 3, 4)], ids=str)
@pytest.mark.parametrize("coordinate_addition", [False, True])
@needs_float64
def test_class_layer_matches_the_loops(rng, grid, coordinate_addition):
    x = to_numpy(random_matrices(rng, (2, *grid, 4)))
    layer = layers.MatrixCapsuleLayer(3, **EXACT, coordinate_addition=coordinate_addition)
    found = sample(layer(x), 1)
    assert_close(found, reference_em.matrix_dense(x["pose"][1], x["activation"][1], layer))


def test_a_vote_is_pose_times_kernel():
    shear = np.eye(4) + np.eye(4, k=1)
    layer = layers.MatrixCapsuleLayer(1, kernel_initializer=keras.initializers.Constant(shear))
    x = {"pose": np.diag([1.0, 2, 3, 4]).reshape(1, 1, 16), "activation": np.ones((1, 1))}
    expected = np.array([[1, 1, 0, 0], [0, 2, 2, 0], [0, 0, 3, 3], [0, 0, 0, 4]])
    assert_close(layer(x)["pose"], expected.reshape(1, 1, 16))


def test_coordinates_enter_the_last_column_of_class_votes_alone(rng):
    x = random_matrices(rng, (1, 2, 5, 1))
    x["activation"][:] = 0
    x["activation"][0, 1, 3] = 1
    expected = np.zeros((1, 1, 16))
    expected[..., 3], expected[..., 7] = 3.5 / 5, 1.5 / 2
    assert_close(layers.MatrixCapsuleLayer(1, kernel_initializer="zeros")(x)["pose"], expected)
    assert not np.any(layers.MatrixConvCapsule2D(1, 2, kernel_initializer="zeros")(x)["pose"])


@pytest.mark.parametrize("routing", ["em", "dynamic", "self_attention"])
def test_an_inactive_child_changes_nothing(rng, routing):
    x, layer = random_matrices(rng, (1, 3, 4, 2)), layers.MatrixConvCapsule2D(3, 2, routing=routing)
    x["activation"][0, 1, 2, 1] = 0
    before = layer(x)
    x["pose"][0, 1, 2, 1] += 5
    assert_close(layer(x), before, atol=0)


def test_pooling_is_an_average_and_then_routing_at_one_position(rng):
    x = random_matrices(rng, (2, 3, 3, 4))
    pooled = layers.MatrixConvCapsule2D(3, 3, capsule_pooling=True, routing=EMRouting(2))
    plain = layers.MatrixConvCapsule2D(3, 1, routing=EMRouting(2))
    means = {name: each.mean(axis=(1, 2), keepdims=True) for name, each in x.items()}
    expected = plain(means)
    pooled(x)
    pooled.set_weights([plain.kernel[0, 0], *plain.routing.get_weights()])
    assert_close(pooled(x), expected, atol=1e-4)


def test_primary_capsules_are_linear_poses_and_sigmoid_activations(rng):
    x = rng.standard_normal((2, 3, 4, 5)).astype("float32")
    layer = layers.PrimaryMatrixCapsule2D(3, bias_initializer="normal")
    found = layer(x)
    sums = x @ layer.kernel.numpy()[0, 0] + layer.bias.numpy()
    poses = sums[..., :48].reshape(2, 3, 4, 3, 16)
    assert_close(found, {"pose": poses, "activation": expit(sums[..., 48:])})


def stack(input_shape, routing="em"):
    rank = len(input_shape) - 1
    model = keras.Sequential([keras.Input(input_shape)])
    model.add(getattr(layers, f"PrimaryMatrixCapsule{rank}D")(2, 2))
    model.add(layers.CapsuleDropout(0.1))
    model.add(
        conv_layer(input_shape[:-1], kernel_size=3, strides=2, padding="same", routing=routing)
    )
    model.add(layers.MatrixCapsuleLayer(4, routing=routing))
    model.add(layers.CapsuleActivation())
    return model


@pytest.mark.release
@pytest.mark.parametrize("shape", [(6, 5, 2), (4, 5, 4, 1)], ids=str)
def test_sequential_trains_saves_and_converts(rng, shape, tmp_path):
    model, x = stack(shape, EMRouting(2)), rng.uniform(size=(6, *shape)).astype("float32")
    before = model.get_weights()
    model.compile(keras.optimizers.Adam(0.01), kc.losses.SpreadLoss(0.9))
    model.fit(x, np.arange(6) % 4, batch_size=4, verbose=0)
    assert all((one != other).any() for one, other in zip(before, model.get_weights(), strict=True))

    model.save(tmp_path / "model.keras")
    assert_close(keras.saving.load_model(tmp_path / "model.keras")(x), model(x), atol=0)
    report = kc.export.to_tflite(model, tmp_path / "model.tflite", verification_data=x)
    assert report.max_error < 1e-4
    model.export(tmp_path / "saved_model", verbose=False)
    served = tf.saved_model.load(tmp_path / "saved_model")
    assert_close(served.serve(x), model(x), atol=1e-4)


def test_a_grid_of_unknown_size(rng):
    model = stack((None, None, 2), EMRouting(2))

    def step(x):
        return outputs_and_gradients(model, x, model.trainable_weights)

    graph = tf.function(step, [tf.TensorSpec((None, None, None, 2))], autograph=False)
    for grid in [(6, 5), (3, 9)]:
        x = rng.uniform(size=(2, *grid, 2)).astype("float32")
        assert_close(graph(x), step(x), atol=1e-4)


def test_poses_and_activations_last_through_a_deep_stack(rng):
    x = layers.PrimaryMatrixCapsule2D(4)(rng.uniform(size=(2, 5, 5, 8)).astype("float32"))
    size = np.std(x["pose"])
    for _ in range(10):
        x = layers.MatrixConvCapsule2D(4, 3, padding="same")(x)
        assert size / 4 < np.std(x["pose"]) < size * 4
        assert 0.05 < np.mean(x["activation"]) < 0.95


def symbolic(*shape, dim=16):
    return {"pose": keras.Input((*shape, dim)), "activation": keras.Input(shape)}


@pytest.mark.parametrize(
    ("vector", "matrix", "grid"),
    [
        (lambda: kc.CapsuleLayer(2, 4), lambda: layers.MatrixCapsuleLayer(2), ()),
        (lambda: layers.ConvCapsule2D(2, 4, 1), lambda: layers.MatrixConvCapsule2D(2, 1), (2, 2)),
        (
            lambda: layers.ConvCapsule3D(2, 4, 1),
            lambda: layers.MatrixConvCapsule3D(2, 1),
            (1, 2, 2),
        ),
    ],
)
def test_the_wrong_kind_of_capsules_is_told_the_layer_to_use(rng, vector, matrix, grid):
    real = random_matrices(rng, (1, *grid, 3))
    for is_built in (False, True):
        one, other = vector(), matrix()
        if is_built:
            one(real["pose"]), other(real)
        for x in (real, symbolic(*grid, 3)):
            with pytest.raises(ValueError, match=f"use `kc.layers.{type(other).__name__}`"):
                one(x)
            with pytest.raises(ValueError, match=rf"use `kc.layers.{type(one).__name__}\("):
                other(x["pose"])


@pytest.mark.parametrize("make", [layers.DeepCapsConv, layers.DeepCapsCell])
def test_deepcaps_layers_name_the_matrix_layer(make):
    with pytest.raises(ValueError, match=r"use `kc.layers.MatrixConvCapsule2D`"):
        make(2, 4)(symbolic(4, 4, 3))


@pytest.mark.parametrize("x", [lambda: symbolic(4, 4, 3), lambda: keras.Input((4, 4, 3, 8))])
def test_primary_layers_refuse_capsules(x):
    for layer in (layers.PrimaryMatrixCapsule2D(2), layers.PrimaryCapsule2D(2, 4, 1)):
        with pytest.raises(ValueError, match="`MatrixConvCapsule2D` if they are matrices"):
            layer(x())


def test_squash_asks_for_the_poses():
    with pytest.raises(ValueError, match=r"'pose'\]\. To go on with the poses alone"):
        layers.Squash()(symbolic(3))


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (
            lambda: symbolic(4, 4, 3, dim=2),
            r"\(batch, \*grid, capsules, 16\).* \(None, 4, 4, 3, 2\)",
        ),
        (lambda: symbolic(4, 3), r"\(batch, height, width, capsules, 16\).*PrimaryMatrixCapsule2D"),
        (lambda: symbolic(4, 2, 3), "at least 3x3. Received: 4x2"),
        (lambda: {"pose": keras.Input((4, 4, 3, 16))}, "and an 'activation' of shape"),
        (lambda: keras.Input((4, 4, 8)), "feature map .*PrimaryMatrixCapsule2D"),
        (lambda: [*symbolic(4, 4, 3).values()], "as a dict .* Received: a list"),
        (lambda: {**symbolic(4, 4, 3), "pose": keras.Input((4, 4, 3, 4, 4))}, "flattened to 16"),
    ],
)
def test_bad_input(x, message):
    with pytest.raises(ValueError, match=message):
        layers.MatrixConvCapsule2D(2, 3)(x())


def test_the_number_of_types_is_fixed(rng):
    layer = layers.MatrixCapsuleLayer(2)
    layer(random_matrices(rng, (1, 4, 2)))
    with pytest.raises(ValueError, match=r"built for 2 types .* \(1, 2, 4, 16\)"):
        layer(random_matrices(rng, (1, 2, 4)))
