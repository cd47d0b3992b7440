import keras
import numpy as np
import pytest

import keras_capsules as kc
from keras_capsules.layers import GroupConvCapsule2D, PoseAlignedConv2D, PrimaryGroupCapsule2D
from tests import reference_groups
from tests.groups.samples import planar_capsules, quarter_turn, strokes
from tests.reference_groups import as_complex, as_pairs
from tests.support import assert_close, outputs_and_gradients, tf


def scramble(layer, rng):
    layer.set_weights([rng.normal(0, 0.5, each.shape) for each in layer.weights])


@pytest.mark.parametrize("per_channel", [False, True])
def test_primary_capsules_are_sobel_gradients(rng, per_channel):
    image = rng.uniform(size=(5, 7, 3))
    image[:3, :3] = 0
    found = PrimaryGroupCapsule2D(per_channel=per_channel)(image[None])
    channels = np.moveaxis(image, 2, 0) if per_channel else [image.mean(2)]
    poses, activations = np.moveaxis([*map(reference_groups.primary, channels)], 0, 3)
    assert_close(found, {"pose": as_pairs(poses)[None], "activation": activations.real[None]})


def test_primary_capsules_turn_without_any_rounding(rng):
    layer, x = PrimaryGroupCapsule2D(), strokes(rng, 4, 20)
    assert_close(layer(quarter_turn(x)), quarter_turn(layer(x)), atol=1e-6)


@pytest.mark.parametrize(
    ("grid", "options"),
    [
        ((4, 6), {}),
        ((5, 7), {"kernel_size": 3, "strides": 2, "iterations": 2}),
        ((3, 4), {"kernel_size": 3, "strides": 1, "padding": "same"}),
        ((4, 4), {"kernel_size": 4, "hidden_activation": "relu", "use_bias": True}),
    ],
    ids=str,
)
def test_capsule_convolution_matches_the_loops_and_turns(rng, grid, options):
    layer, x = GroupConvCapsule2D(3, hidden_units=5, **options), planar_capsules(rng, 1, *grid, 2)
    layer(x)
    scramble(layer, rng)
    weights = {each.name: each.numpy() for each in layer.weights}

    def angles_of(cells):
        hidden = cells @ weights["hidden_kernel"] + weights.get("hidden_bias", 0)
        hidden = np.maximum(hidden, 0) if layer.use_bias else hidden
        return hidden @ weights["kernel"] + weights.get("bias", 0)

    margins = [(layer.padding == "same",) * 2] * 2 + [(0, 0)]
    poses, activations = reference_groups.conv_capsules(
        np.pad(as_complex(x["pose"][0]), np.array(margins, int)),
        np.pad(x["activation"][0], np.array(margins, int)),
        angles_of,
        layer.kernel_size,
        layer.strides,
        iterations=layer.iterations,
        alpha=weights["alpha"],
        beta=weights["beta"],
    )
    assert_close(layer(x), {"pose": as_pairs(poses)[None], "activation": activations[None]}, 1e-4)
    assert_close(layer(quarter_turn(x)), quarter_turn(layer(x)), atol=1e-4)


@pytest.mark.parametrize(
    ("channels", "types", "filters", "side", "points"),
    [(1, 1, 6, 3, 5), (3, 2, 2, 3, 5), (2, 2, 4, 5, 4), (1, 2, 10, 5, 3), (2, 1, 2, 3, 2)],
)
def test_aligned_convolution_matches_the_loops_and_turns(
    rng, channels, types, filters, side, points
):
    layer = PoseAlignedConv2D(filters, side, control_points=points, activation="relu")
    features, parts = rng.normal(size=(1, 4, 5, channels)), planar_capsules(rng, 1, 4, 5, types)
    parts["activation"] += 0.5
    layer([features, parts])
    scramble(layer, rng)
    kernel, bias = layer.get_weights()
    sums = reference_groups.pose_aligned_conv(
        features[0], as_complex(parts["pose"][0]), kernel, side
    )
    expected = np.maximum(sums + bias, 0) * parts["activation"].repeat(filters // types, 3)
    assert_close(layer([features, parts]), expected, atol=1e-4)
    assert_close(layer([quarter_turn(features), quarter_turn(parts)]), quarter_turn(expected), 1e-4)


def sequential(*shape):
    model = keras.Sequential([keras.Input(shape)])
    model.add(PrimaryGroupCapsule2D(per_channel=True))
    model.add(GroupConvCapsule2D(4))
    model.add(kc.layers.CapsuleDropout(0.1))
    model.add(kc.layers.GroupCapsuleLayer(3))
    model.add(kc.layers.CapsuleActivation())
    return model


@pytest.mark.release
def test_sequential_trains_saves_and_ignores_quarter_turns(rng, tmp_path):
    model, x = sequential(6, 6, 3), rng.uniform(size=(6, 6, 6, 3)).astype("float32")
    before = model.get_weights()
    model.compile(keras.optimizers.Adam(0.01), kc.losses.SpreadLoss(0.9))
    model.fit(x, np.arange(6) % 3, batch_size=4, verbose=0)
    assert all((one != other).any() for one, other in zip(before, model.get_weights(), strict=True))
    model.save(tmp_path / "model.keras")
    assert_close(keras.saving.load_model(tmp_path / "model.keras")(quarter_turn(x)), model(x))


@pytest.mark.release
def test_a_grid_of_unknown_size_is_checked_when_it_is_known(rng):
    image = keras.Input((None, None, 2))
    edges = PrimaryGroupCapsule2D()(image)
    outputs = [PoseAlignedConv2D(2)([image, edges]), GroupConvCapsule2D(3)(edges)]
    model = keras.Model(image, [*outputs, kc.layers.GroupCapsuleLayer(2)(outputs[1])])

    def step(x):
        return outputs_and_gradients(model, x, model.trainable_weights)

    graph = tf.function(step, [tf.TensorSpec((None, None, None, 2))], autograph=False)
    x = rng.uniform(size=(2, 4, 6, 2)).astype("float32")
    assert_close(graph(x), step(x), atol=1e-4)
    with pytest.raises(tf.errors.InvalidArgumentError, match="must_treat_opposite_edges_alike"):
        graph(x[:, :3])


def test_unlike_grids_of_unknown_size_are_refused(rng):
    inputs = [np.ones((1, 4, 6, 1), "float32"), planar_capsules(rng, 1, 6, 4, 1)]
    specs = keras.tree.map_structure(lambda x: tf.TensorSpec((1, None, None, *x.shape[3:])), inputs)
    with pytest.raises(tf.errors.InvalidArgumentError, match="must_share_one_grid"):
        tf.function(PoseAlignedConv2D(2), [specs], autograph=False)(inputs)


def symbolic(*shape):
    return {"pose": keras.Input((*shape, 2)), "activation": keras.Input(shape)}


@pytest.mark.parametrize(
    ("side", "options", "larger"),
    [(7, {}, 8), (8, {"kernel_size": 3, "strides": 2, "padding": "same"}, 9)],
)
def test_a_lopsided_grid_is_refused(side, options, larger):
    with pytest.raises(
        ValueError, match=f"opposite edges.* a side of {larger} would do. Never pad one"
    ):
        GroupConvCapsule2D(2, **options)(symbolic(side, side, 1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: GroupConvCapsule2D(2, (2, 3)), "`kernel_size` must be the same along both"),
        (lambda: GroupConvCapsule2D(2, strides=1, padding="same"), "`kernel_size` must be odd"),
        (lambda: GroupConvCapsule2D(2, 1), "`kernel_size` must be at least 2"),
        (lambda: GroupConvCapsule2D(2)(symbolic(4)), r"\(batch, height, width, capsules, 2\)"),
        (lambda: GroupConvCapsule2D(2)(keras.Input((4, 4, 3))), "PrimaryGroupCapsule2D"),
        (lambda: PrimaryGroupCapsule2D()(keras.Input((4, 4))), "last axis of size 1"),
        (lambda: PrimaryGroupCapsule2D()(symbolic(4, 4, 1)), "expects images"),
        (lambda: PoseAlignedConv2D(2, 4), "`kernel_size` must be odd"),
        (lambda: PoseAlignedConv2D(2)(keras.Input((4, 4, 1))), "needs a functional model"),
        (lambda: PoseAlignedConv2D(2)(symbolic(4, 4, 1)), "needs a functional model"),
        (lambda: PoseAlignedConv2D(2)([symbolic(4, 4, 1), keras.Input((4, 4, 1))]), "the list"),
        (lambda: PoseAlignedConv2D(2)([keras.Input((8, 8, 1)), symbolic(4, 4, 1)]), "Pool the"),
        (lambda: PoseAlignedConv2D(3)([keras.Input((4, 4, 1)), symbolic(4, 4, 2)]), "multiple of"),
        (lambda: kc.layers.MatrixCapsuleLayer(2)(symbolic(4)), "GroupCapsuleLayer"),
        (lambda: kc.CapsuleLayer(2, 4)(symbolic(4)), "GroupCapsuleLayer"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
