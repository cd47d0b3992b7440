import keras
import numpy as np
import pytest
from hypothesis import given, settings, strategies
from scipy.linalg import expm
from scipy.special import expit
from scipy.stats import ortho_group

import keras_capsules as kc
from keras_capsules.groups import GeneralLinear
from keras_capsules.layers import GroupCapsuleLayer
from tests.conformance.table import CASES
from tests.support import (
    assert_close,
    assert_finite_and_learning,
    needs_float64,
    outputs_and_gradients,
    to_numpy,
)


def flat(matrices):
    return matrices.reshape(*matrices.shape[:-2], -1)


def stretched(rng, n, condition):
    """A matrix of that condition number. Half of them mirror."""
    left, right = (ortho_group.rvs(n, random_state=rng) for _ in range(2))
    return left @ np.diag(np.geomspace(1, condition, n)) @ right


@pytest.mark.parametrize("n", [1, 2, 4])
def test_agrees_with_numpy_and_scipy(rng, n):
    group, parameters = GeneralLinear(n), rng.normal(0, 0.3, (2, 6, n, n))
    p, q = expm(parameters)
    assert_close(group.from_parameters(flat(parameters)), flat(np.stack([p, q])), atol=2e-3)
    assert_close(group.compose(flat(p), flat(q)), flat(p @ q))
    assert_close(group.inverse(flat(p)), flat(np.linalg.inv(p)), atol=1e-4)
    expected = np.linalg.norm(np.linalg.solve(p, q) - np.eye(n), axis=(1, 2))
    assert_close(group.distance(flat(p), flat(q)), expected, atol=1e-3)


@pytest.mark.parametrize("scale", [1e-5, 1, 1e8])
def test_inverts_at_any_scale_and_without_a_leading_pivot(rng, scale):
    matrices = scale * np.stack([stretched(rng, 3, 1000), np.eye(3)[::-1]]).astype("float32")
    inverses = to_numpy(GeneralLinear(3).inverse(flat(matrices))).reshape(2, 3, 3)
    assert_close(matrices @ inverses, np.tile(np.eye(3), (2, 1, 1)), atol=1e-3)


@settings(max_examples=12)
@given(
    seed=strategies.integers(0, 2**31 - 1),
    n=strategies.integers(2, 4),
    condition=strategies.floats(1, 30),
    scale=strategies.floats(0.01, 100),
)
@needs_float64
def test_routing_follows_any_stretch_shear_or_mirroring(seed, n, condition, scale):
    keras.utils.set_random_seed(seed)
    rng, small = np.random.default_rng(seed), keras.initializers.RandomNormal(stddev=0.2)
    layer = GroupCapsuleLayer(
        3, group=GeneralLinear(n), iterations=2, kernel_initializer=small, dtype="float64"
    )
    poses, g = expm(rng.normal(0, 0.3, (4, 6, n, n))), scale * stretched(rng, n, condition)
    poses[:, 0, 0] = 0
    activations = rng.uniform(size=(4, 6))
    before, after = (
        to_numpy(layer({"pose": flat(each), "activation": activations}))
        for each in (poses, g @ poses)
    )
    assert np.std(before["activation"]) > 1e-3
    assert_close(after["activation"], before["activation"], atol=1e-9)
    moved_back = np.linalg.solve(g, after["pose"].reshape(4, 3, n, n))
    assert_close(flat(moved_back), before["pose"], atol=1e-9)


SINGULAR = {
    "zeros": np.zeros((2, 3, 3)),
    "one_line": np.outer([1, 2, 3], [0.3, 0.7, 0.1])[None].repeat(2, 0),
    "one_plane": np.arange(9.0).reshape(1, 3, 3).repeat(2, 0) / 7,
    "opposites": np.stack([np.eye(3), -np.eye(3)]),
    "mirror_images": np.stack([np.eye(3), np.diag([1, 1, -1])]),
    "tiny": 1e-30 * np.eye(3)[None].repeat(2, 0),
}


@pytest.mark.parametrize("name", SINGULAR)
def test_a_singular_mean_is_no_pose_and_gives_no_nan(rng, name):
    group, mean = GeneralLinear(3), flat(SINGULAR[name].mean(0)).astype("float32")
    assert_close(group.inverse(mean), np.zeros(9), atol=0)
    assert float(group.similarity(mean, mean)) == 0
    assert float(group.distance(mean, mean)) == pytest.approx(1e4)

    # The second sample is an ordinary one, whose gradient the first must not spoil.
    poses = flat(np.stack([SINGULAR[name], expm(rng.normal(0, 0.3, (2, 3, 3)))]))
    x = {"pose": poses.astype("float32"), "activation": np.ones((2, 2), "float32")}
    layer = GroupCapsuleLayer(1, group=group, kernel_initializer="zeros")
    found = to_numpy(layer(x))
    assert_close(found["pose"][0], np.zeros((1, 9)), atol=0)
    assert found["activation"][0, 0] == expit(0) < found["activation"][1, 0]
    assert_finite_and_learning(outputs_and_gradients(layer, x, layer.trainable_weights))


@pytest.mark.release
@pytest.mark.filterwarnings("ignore:The TFLite file has poor agreement")
@pytest.mark.parametrize(("quantization", "bound"), [("int8", 0.03), ("int16x8", 0.002)])
def test_integer_files_follow_keras_on_regular_poses(rng, tmp_path, quantization, bound):
    model = next(each for each in CASES if each.variant == "general_linear").model()
    x = {
        "pose": flat(expm(rng.normal(0, 0.3, (50, 5, 2, 2)))).astype("float32"),
        "activation": rng.uniform(size=(50, 5)).astype("float32"),
    }
    report = kc.export.to_tflite(
        model, tmp_path / "a.tflite", quantization=quantization, calibration_data=x, min_agreement=0
    )
    assert report.mean_error < bound
    assert not report.float_ops
