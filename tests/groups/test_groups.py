import numpy as np
import pytest
from hypothesis import given, strategies
from scipy.spatial.transform import Rotation

from keras_capsules.groups import SO2, SO3, GeneralLinear, Product, Translation
from tests.groups.samples import GROUPS, assert_same_elements, elements
from tests.support import assert_close, assert_finite_and_learning, outputs_and_gradients

each_group = pytest.mark.parametrize("group", GROUPS, ids=repr)
each_seed = given(rng=strategies.integers(0, 2**32 - 1).map(np.random.default_rng))


@each_group
def test_the_group_laws(group, rng):
    p, q, r = elements(group, rng, 3, 20)
    identity = np.broadcast_to(group.from_parameters(np.zeros(group.num_parameters)), p.shape)
    assert_close(group.compose(group.compose(p, q), r), group.compose(p, group.compose(q, r)))
    assert_close([group.compose(p, identity), group.compose(identity, p)], [p, p])
    assert_close(group.compose(p, group.inverse(p)), identity)
    assert_close(group.project(p), p)


@each_group
@each_seed
def test_distance_ignores_a_common_element(group, rng):
    g, p, q = elements(group, rng, 3, 20)
    assert_close(group.distance(group.compose(g, p), group.compose(g, q)), group.distance(p, q))
    assert np.min(group.distance(p, q)) > 0
    assert_close(group.similarity(p, p), np.ones(20))
    assert 0 <= np.min(group.similarity(p, q)) < np.max(group.similarity(p, q)) < 1


@each_group
@each_seed
def test_the_mean_is_an_element_that_moves_with_the_others_in_any_order(group, rng):
    g, p, weights = elements(group, rng, 5), elements(group, rng, 5, 7), rng.uniform(size=(5, 7))
    mean, order = group.mean(p, weights), rng.permutation(7)
    assert_close(group.project(mean), mean)
    assert_close(group.mean(group.compose(g[:, None], p), weights), group.compose(g, mean))
    assert_close(group.mean(p[:, order], weights[:, order]), mean)
    assert_close(group.mean(p, 1000 * weights), mean)
    assert_close(group.mean(p, np.eye(7)[2]), p[:, 2])


@each_group
@pytest.mark.parametrize("weight", [0, 1e-20, 1])
def test_degenerate_means_and_distances_have_finite_gradients(group, weight):
    def run(x):
        p = group.from_parameters(x[0])
        return group.distance(group.mean(p, x[1]), p[:, 0])

    # The second sample is an ordinary one, whose gradient the first must not spoil.
    parameters = np.zeros((2, 3, group.num_parameters), "float32")
    parameters[1] = np.random.default_rng(0).normal(size=parameters.shape[1:])
    weights = np.array([[weight] * 3, [0.2, 0.5, 1]], "float32")
    assert_finite_and_learning(outputs_and_gradients(run, [parameters, weights]))


def test_angles_are_not_averaged_and_opposites_leave_no_pose():
    poses = SO2().from_parameters(np.radians([[[179], [-179]], [[30], [210]]]))
    assert_close(SO2().mean(poses, [1, 1]), np.array([[-1, 0], [0, 0]]))


def test_so3_agrees_with_scipy_whatever_the_signs(rng):
    def quaternions(rotation):
        return np.roll(rotation.as_quat(), 1, -1)

    group, parameters, weights = SO3(), rng.normal(size=(2, 9, 3)), rng.uniform(size=9)
    (p, q), (first, second) = (
        group.from_parameters(parameters),
        map(Rotation.from_rotvec, parameters),
    )
    assert_same_elements(group, p, quaternions(first))
    assert_same_elements(group, group.compose(p, q), quaternions(first * second))
    flipped = np.asarray(p) * rng.choice([-1, 1], (9, 1))
    assert_same_elements(group, group.mean(flipped, weights), quaternions(first.mean(weights)))


def test_a_product_works_factor_by_factor():
    group = Product("so2", Translation(1))
    assert_close(group.compose([0, 1, 2], [0, 1, 3]), np.array([-1, 0, 5]))
    assert float(group.distance([0, 1, 2], [0, -1, 5])) == pytest.approx(1 + 3)
    assert float(group.similarity([0, 1, 2], [1, 0, 5])) == pytest.approx(0.5 * 0.25)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: SO3().compose([1, 0], [1, 0]), r"SO3\(\) expects elements of shape \(\.\.\., 4\)"),
        (lambda: SO2().from_parameters([1, 2]), r"expects parameters of shape \(\.\.\., 1\)"),
        (lambda: SO2().mean(np.ones((3, 2)), [1, 1]), r"Received: \(3, 2\) and \(2,\)"),
        (lambda: Translation(0), "`dim` must be a positive integer"),
        (lambda: GeneralLinear(2.5), "`n` must be a positive integer"),
        (lambda: GeneralLinear(2).inverse(np.eye(2)), r"of shape \(\.\.\., 4\)"),
        (lambda: Product([SO2(), SO3()]), "as separate arguments"),
        (lambda: Product(SO2, SO3), "an instance of `kc.groups.Group`"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
