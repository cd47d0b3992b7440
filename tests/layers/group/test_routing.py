import keras
import numpy as np
import pytest
from hypothesis import given, settings, strategies

import keras_capsules as kc
from keras_capsules.groups import SO2, SO3, Translation
from keras_capsules.layers import GroupCapsuleLayer
from tests import reference_groups
from tests.conformance.table import posed
from tests.groups.samples import GROUPS, elements, planar_capsules, within_reach
from tests.reference_groups import as_complex, as_pairs
from tests.support import assert_close, needs_float64, outputs_and_gradients, tf, to_numpy

each_group = pytest.mark.parametrize("group", GROUPS, ids=repr)


class PlainSO2(SO2):
    """Takes the path that every other group takes."""


class SwappedSO3(SO3):
    def compose(self, first, second):
        return super().compose(second, first)


def capsules(group, rng, *shape):
    return {"pose": elements(group, rng, *shape), "activation": rng.uniform(size=shape)}


def equivariance_errors(layer, group, rng):
    x, g = capsules(group, rng, 8, 6), elements(group, rng, 8, 1)
    before, after = layer(x), layer({**x, "pose": group.compose(g, x["pose"])})
    assert np.std(before["activation"]) > 1e-3
    expected = {**before, "pose": group.compose(g, before["pose"])}
    return [np.abs(after[name] - expected[name]).max() for name in ("pose", "activation")]


@each_group
@settings(max_examples=8)
@given(seed=strategies.integers(0, 2**31 - 1), iterations=strategies.integers(1, 3))
@needs_float64
def test_poses_move_with_the_input_and_activations_stay(group, seed, iterations):
    keras.utils.set_random_seed(seed)
    layer = GroupCapsuleLayer(5, group=group, iterations=iterations, dtype="float64")
    assert max(equivariance_errors(layer, group, np.random.default_rng(seed))) < 1e-8


@needs_float64
def test_so3_exposes_a_swapped_product(rng):
    layer = GroupCapsuleLayer(5, group=SwappedSO3(), dtype="float64")
    assert equivariance_errors(layer, SO3(), rng)[0] > 0.5


@each_group
@needs_float64
def test_positions_may_come_in_any_order(group, rng):
    layer, x = GroupCapsuleLayer(3, group=group, dtype="float64"), capsules(group, rng, 2, 6, 2)
    order = rng.permutation(6)
    assert_close(layer({name: each[:, order] for name, each in x.items()}), layer(x), atol=1e-8)


@pytest.mark.parametrize("group", [SO2(), PlainSO2()], ids=repr)
@pytest.mark.parametrize("iterations", [1, 3])
def test_matches_the_loops(rng, group, iterations):
    layer, x = GroupCapsuleLayer(3, group=group, iterations=iterations), planar_capsules(rng, 2, 7)
    x["activation"][1] = 0
    layer(x)
    layer.set_weights([layer.kernel.numpy(), np.array(2.0), np.array(0.3)])
    routed = layer.route(x)
    for sample, parent in np.ndindex(2, 3):
        votes = as_complex(x["pose"][sample]) * np.exp(1j * layer.kernel.numpy()[:, parent, 0])
        pose, activation, weights = reference_groups.route(
            votes, x["activation"][sample], iterations, 2.0, 0.3
        )
        assert_close(routed.poses[sample, parent], as_pairs(np.array(pose)))
        assert_close(routed.activations[sample, parent], activation)
        assert_close(routed.couplings[sample, :, parent], weights)


def test_the_fast_planar_form_has_the_plain_gradients(rng):
    x, results = planar_capsules(rng, 3, 7), []
    for group in (SO2(), PlainSO2()):
        initializer = keras.initializers.RandomNormal(stddev=1, seed=1)
        layer = GroupCapsuleLayer(3, group=group, iterations=2, kernel_initializer=initializer)
        layer(x)
        results.append(outputs_and_gradients(layer, x, layer.trainable_weights))
    assert_close(*results)


@each_group
def test_agreement_raises_the_activation_and_an_outlier_counts_least(group, rng):
    layer = GroupCapsuleLayer(1, group=group, kernel_initializer="zeros")
    poses = np.stack([elements(group, rng, 8, spread=each) for each in (0.05, 2)])
    poses[0, 3] = group.from_parameters(np.full(group.num_parameters, within_reach(group, 1.5)))
    routed = layer.route({"pose": poses, "activation": np.ones((2, 8))})
    assert routed.activations[0, 0] > routed.activations[1, 0]
    assert np.argmin(routed.couplings[0, :, 0]) == 3


@each_group
def test_an_inactive_child_changes_nothing(group, rng):
    layer, x = GroupCapsuleLayer(3, group=group), capsules(group, rng, 2, 5)
    x["activation"][:, 0] = 0
    before = to_numpy(layer(x))
    x["pose"] = np.concatenate([elements(group, rng, 2, 1), x["pose"][:, 1:]], 1)
    assert_close(layer(x), before)


@pytest.mark.release
@each_group
def test_learns_to_tell_shapes_however_they_are_moved(group, rng):
    shapes, labels = elements(group, rng, 3, 6, spread=1), rng.integers(3, size=64)
    moved = np.asarray(group.compose(elements(group, rng, 64, 1), shapes[labels]))
    inputs = posed(6, dim=group.dim)
    inputs = {name: each.symbolic(name) for name, each in inputs.items()}
    scores = kc.layers.CapsuleActivation()(GroupCapsuleLayer(3, group=group)(inputs))
    model = keras.Model(inputs, scores)
    model.compile(keras.optimizers.Adam(0.05), kc.losses.SpreadLoss(0.5), steps_per_execution=100)
    unmoved = {"pose": shapes, "activation": np.ones((3, 6))}
    steps = tf.data.Dataset.from_tensors((unmoved, np.arange(3))).repeat(200)
    model.fit(steps, shuffle=False, verbose=0)
    found = model({"pose": moved, "activation": np.ones((64, 6))})
    assert list(np.argmax(found, 1)) == list(labels)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (keras.Input((5, 2)), "use `kc.CapsuleLayer`"),
        ({"pose": keras.Input((5, 16)), "activation": keras.Input((5,))}, "MatrixCapsuleLayer"),
        ({"pose": keras.Input((5, 4)), "activation": keras.Input((5,))}, "Pass the `group`"),
    ],
)
def test_other_capsules_are_told_the_layer_to_use(x, message):
    with pytest.raises(ValueError, match=message):
        GroupCapsuleLayer(3, group=Translation(2))(x)


@pytest.mark.parametrize(
    "between", [lambda: kc.layers.CapsuleDropout(0.5), kc.layers.FlattenCapsules]
)
def test_weightless_layers_keep_poses_exact_under_mixed_precision(rng, between):
    keras.config.set_dtype_policy("mixed_bfloat16")
    x = planar_capsules(rng, 2, 5)
    assert_close(between()(x), x, atol=0)


def test_one_input_type_gets_a_warning(rng):
    with pytest.warns(UserWarning, match="all its activations will be equal"):
        found = GroupCapsuleLayer(3)(planar_capsules(rng, 2, 4, 4, 1))["activation"]
    assert np.ptp(found, 1).max() < 1e-6


def test_mistakes_in_a_group_of_ones_own_are_named():
    class KeepsAnAxis(SO2):
        def distance(self, first, second):
            return super().distance(first, second)[..., None]

    class Forgetful(SO2):
        def __init__(self, sharpness=1.0):
            self.sharpness = sharpness

    with pytest.raises(ValueError, match=r"`KeepsAnAxis.distance` must give shape \(2, 3\)"):
        GroupCapsuleLayer(3, group=KeepsAnAxis())
    with pytest.raises(NotImplementedError, match=r"\['sharpness'\].*`get_config`"):
        GroupCapsuleLayer(3, group=Forgetful(2.0)).get_config()


def test_bad_group():
    with pytest.raises(ValueError, match="`group` must be 'so2', 'so3' or an instance"):
        GroupCapsuleLayer(3, group="se2")
