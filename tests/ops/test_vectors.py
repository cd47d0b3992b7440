import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import keras_capsules as kc
from keras_capsules._common.forms import use_form
from keras_capsules.ops import exponential_squash, length, squash
from tests import reference
from tests.support import assert_close, needs_float64, outputs_and_gradients, to_numpy

vectors = arrays(
    "float32",
    array_shapes(min_dims=2, max_dims=3),
    elements=st.floats(-1e4, 1e4, width=32, allow_subnormal=False),
)


def test_check_values():
    assert_close(squash([3.0, 4.0]), np.array([0.576923, 0.769231]), atol=1e-6)
    assert_close(length([3, 4]), np.array(5.0), atol=1e-6)
    assert_close(exponential_squash([3.0, 4.0]), np.array([0.595957, 0.794610]), atol=1e-6)
    assert_close(exponential_squash([1.0, 0.0]), np.array([0.632121, 0]), atol=1e-6)


@given(vectors)
def test_squash_matches_reference(x):
    expected = np.apply_along_axis(reference.squash, -1, x.astype("float64"))
    assert_close(squash(x), expected, atol=1e-6)
    assert np.linalg.norm(squash(x), axis=-1).max() <= 1 + 1e-6


@given(vectors)
def test_exponential_squash_matches_reference(x):
    expected = np.apply_along_axis(reference.exponential_squash, -1, x.astype("float64"))
    assert_close(exponential_squash(x), expected, atol=1e-6)


@given(vectors)
def test_length_matches_numpy(x):
    expected = np.linalg.norm(x.astype("float64"), axis=-1)
    np.testing.assert_allclose(length(x), expected, rtol=1e-5, atol=4e-4)


def test_one_capsule_changes_no_other(rng):
    x = rng.standard_normal((2, 3, 4)).astype("float32")
    changed = x.copy()
    changed[1, 2] *= 1e6
    differs = np.any(np.array(squash(x) != squash(changed)), axis=-1)
    assert np.argwhere(differs).tolist() == [[1, 2]]


@pytest.mark.parametrize("file", [None, "float", "int8", "int16"])
@pytest.mark.parametrize("axis", [1, -1, -2])
def test_every_form_gives_the_same_values(rng, file, axis):
    x = rng.standard_normal((2, 3, 4, 5)).astype("float32")
    with use_form(file=file):
        assert_close(squash(x, axis), np.apply_along_axis(reference.squash, axis, x))
        assert_close(length(x, axis), np.linalg.norm(x, axis=axis))
        expected = np.apply_along_axis(reference.exponential_squash, axis, x)
        assert_close(exponential_squash(x, axis), expected)


@pytest.mark.parametrize("function", [squash, exponential_squash, length])
@pytest.mark.parametrize(
    ("dtype", "size"),
    [
        ("float32", 1e37),
        ("bfloat16", 1e37),
        ("float16", 1e4),
        pytest.param("float64", 1e30, marks=needs_float64),
    ],
)
def test_finite_from_zero_to_huge_in_the_same_dtype(function, dtype, size):
    x = keras.ops.cast(np.array([[0, 0], [1e-30, 0], [size, -size], [0.3, 0.4]]), dtype)
    outputs, gradients = outputs_and_gradients(function, x)
    assert outputs.dtype == x.dtype
    assert np.isfinite(to_numpy(outputs)).all()
    assert np.isfinite(to_numpy(gradients)).all()
    assert to_numpy(gradients)[0][-1].all()


def test_vectors_too_long_to_square_keep_direction_and_length():
    x = np.array([3e30, 4e30], "float32")
    assert_close(squash(x), np.array([0.6, 0.8]))
    assert_close(exponential_squash(x), np.array([0.6, 0.8]))
    assert float(length(x)) == pytest.approx(5e30)


def test_works_on_symbolic_tensors(rng):
    inputs = keras.Input((3, 4))
    x = rng.standard_normal((2, 3, 4)).astype("float32")
    assert_close(keras.Model(inputs, length(squash(inputs)))(x), length(squash(x)))


@pytest.mark.parametrize("function", [squash, length])
def test_missing_axis(function):
    with pytest.raises(ValueError, match=r"`axis` must be .*\(2, 3\).*axis=2"):
        function(np.ones((2, 3)), axis=2)


def test_a_functional_model_saves_the_functions(rng, tmp_path):
    inputs, x = keras.Input((3, 4)), rng.normal(size=(2, 3, 4)).astype("float32")

    def chained(x):
        return kc.ops.length(kc.ops.exponential_squash(kc.ops.squash(x, 1)), 1)

    keras.Model(inputs, chained(inputs)).save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.output_shape == (None, 4)
    assert_close(loaded(x), chained(x))
