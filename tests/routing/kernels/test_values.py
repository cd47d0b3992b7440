"""The kernels' outputs and gradients, against stock ops and the NumPy references."""

import gc
from collections import Counter

import keras
import numba
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import keras_capsules as kc
from keras_capsules import layers
from keras_capsules.routing import DynamicRouting, EMRouting
from keras_capsules.routing._kernels import buffers, compiler, simd, threads
from tests.layers.vector.test_conv import CONVS, geometries
from tests.layers.vector.test_conv_transpose import transposed_geometries
from tests.routing.kernels.cases import (
    LAYERS,
    assert_alike,
    assert_matches_reference,
    inputs_for,
    new_case,
    step,
    stock_ops,
    with_random_weights,
)
from tests.support import assert_finite_and_learning, joined, random_capsules, slow, to_numpy

few = settings(max_examples=min(12, settings.default.max_examples))
sizes = st.integers(1, 5)
dynamic = st.builds(
    DynamicRouting,
    st.integers(1, 4),
    leaky=st.booleans(),
    agreement=st.sampled_from(["dot", "cosine"]),
)
em = st.builds(
    EMRouting,
    st.integers(1, 3),
    standardize_cost=st.booleans(),
    variance_floor=st.sampled_from([0.01, 0.1]),
    reference_mass=st.sampled_from([None, 100.0]),
)
vector_options = st.fixed_dictionaries({"share_weights": st.booleans(), "use_bias": st.booleans()})


def check(layer, shape, *, has_reference=True):
    rng = np.random.default_rng(0)
    x = inputs_for(layer, rng, shape)
    found = step(with_random_weights(layer, x, rng), x)
    with stock_ops():
        assert_alike(found, step(layer, x), 2e-3 if layer.routing.separate_activations else 2e-4)
    if has_reference:
        assert_matches_reference(layer, x, found, rng)


@few
@given(dynamic | em, vector_options, st.sampled_from([1, 3, 17]), sizes, st.integers(2, 6))
def test_dense(routing, options, batch, child_dim, dim):
    # An even number of equally long scalars could cancel, and leave a sum without a direction.
    check(kc.CapsuleLayer(3, dim, routing=routing, **options), (batch, 7, child_dim))


@pytest.mark.parametrize("rank", [1, 2, 3])
@few
@given(data=st.data(), routing=dynamic | em, options=vector_options, child_dim=sizes)
def test_convolution(rank, data, routing, options, child_dim):
    grid, window = data.draw(geometries(rank))
    layer = CONVS[rank](3, 3, routing=routing, **window, **options)
    check(layer, (2, *grid, 3, child_dim), has_reference=isinstance(routing, DynamicRouting))


@few
@given(transposed_geometries(2), dynamic | em, vector_options)
def test_transposed_convolution(geometry, routing, options):
    grid, window = geometry
    layer = layers.ConvCapsule2DTranspose(3, 3, routing=routing, **window, **options)
    check(layer, (2, *grid, 3, 2), has_reference=isinstance(routing, DynamicRouting))


def test_a_transposed_convolution_has_one_kernel_call_for_each_phase(rng, calls):
    x = random_capsules(rng, (2, 2, 2, 3, 2))
    step(with_random_weights(layers.ConvCapsule2DTranspose(3, 3, 4, strides=2), x, rng), x)
    # The phases do not depend on each other, so XLA may run them in any order.
    assert Counter(calls) == {"forward": 4, "backward": 4}


@few
@given(geometries(2), dynamic | em, sizes)
def test_softmax_over_the_grid(geometry, routing, child_dim):
    grid, window = geometry
    layer = layers.DeepCapsConv(3, 3, routing=routing, **window)
    check(layer, (3, *grid, 3, child_dim), has_reference=isinstance(routing, DynamicRouting))


@few
@given(em, st.lists(st.integers(1, 3), max_size=3), st.booleans())
def test_matrices(routing, grid, coordinates):
    layer = layers.MatrixCapsuleLayer(3, routing=routing, coordinate_addition=coordinates)
    check(layer, (2, *grid, 4))


@pytest.mark.parametrize("rank", [2, 3])
@settings(few, max_examples=few.max_examples // 2)
@given(data=st.data(), routing=em, pooling=st.booleans())
def test_competing_windows(rank, data, routing, pooling):
    grid, window = data.draw(geometries(rank))
    new_layer = getattr(layers, f"MatrixConvCapsule{rank}D")
    check(new_layer(3, routing=routing, capsule_pooling=pooling, **window), (1, *grid, 3))


@pytest.mark.parametrize("batch", [1, 3, 5])
@pytest.mark.parametrize("name", LAYERS)
def test_one_kernel_call_each_way_matches_the_reference(name, batch, rng, calls):
    layer, x = new_case(name, rng, batch)
    assert_matches_reference(layer, x, step(layer, x), rng)
    assert calls == ["forward", "backward"]


@pytest.mark.parametrize("name", ["dense", "windows", *map(slow, ["shared", "conv", "vector_em"])])
def test_kernels_that_are_compiled_for_their_sizes(name, rng, monkeypatch):
    monkeypatch.setattr(compiler, "_MIN_SPECIALIZED_WORK", 0)
    layer, x = new_case(name, rng)
    assert_matches_reference(layer, x, step(layer, x), rng)


@pytest.mark.parametrize("name", ["dense", "shared", "many_children", "conv", "grid", "cosine"])
def test_stopped_gradients(name, rng):
    layer, x = new_case(name, rng)
    through_couplings = step(layer, x)
    layer.routing.stop_gradient = True
    found = step(layer, x)
    with stock_ops():
        assert_alike(found, step(layer, x))
    assert not np.allclose(to_numpy(found[1][0]), to_numpy(through_couplings[1][0]), 1e-3, 0)


@pytest.mark.parametrize("routing", ["dynamic", "em"])
def test_hundreds_of_parents(routing):
    check(kc.CapsuleLayer(301, 7, routing=routing), (2, 9, 5), has_reference=False)


@pytest.mark.parametrize("scale", [0, 1e-20, 1e4, 1e15])
@pytest.mark.parametrize("name", LAYERS)
def test_zero_and_huge_input(name, scale, rng):
    layer, x = new_case(name, rng)
    extreme = {**x, "pose": x["pose"] * scale} if isinstance(x, dict) else x * np.float32(scale)
    found = step(layer, joined(extreme, x))
    assert_finite_and_learning(found)
    with stock_ops():
        expected = step(layer, joined(extreme, x))
    # A saturated softmax magnifies rounding errors, in the gradient first and then in the output.
    if scale < 1e15:
        assert_alike(found[0], expected[0], 2e-3)
    if scale < 1:
        assert_alike(found[1], expected[1], 2e-3)


@pytest.mark.parametrize("routing", ["dynamic", "em"])
def test_masked_children(routing, rng):
    layer, x = kc.CapsuleLayer(3, 4, routing=routing), random_capsules(rng, (3, 5, 4))
    mask = np.arange(5) < [[5], [3], [0]]
    x[~mask] = np.nan
    found = step(with_random_weights(layer, x, rng), x, mask=mask)
    with stock_ops():
        assert_alike(found, step(layer, x, mask=mask), 2e-3)
    assert not to_numpy(found[1][0])[~mask].any()


@pytest.mark.parametrize("name", LAYERS)
def test_a_nan_stays_in_its_sample(name, rng):
    layer, x = new_case(name, rng, batch=3)
    expected = keras.tree.flatten(to_numpy(layer(x)))
    (x["pose"] if isinstance(x, dict) else x)[1] = np.nan
    for found, clean in zip(keras.tree.flatten(to_numpy(layer(x))), expected, strict=True):
        assert np.isnan(found[1]).all()
        np.testing.assert_array_equal(found[::2], clean[::2])


@pytest.mark.parametrize("name", LAYERS)
def test_an_empty_batch_has_zero_gradients(name, rng):
    outputs, gradients = to_numpy(step(*new_case(name, rng, batch=0)))
    assert {len(each) for each in keras.tree.flatten(outputs)} == {0}
    assert not any(each.any() for each in gradients)


@pytest.mark.parametrize("batch", [1, 50, 150])
@pytest.mark.parametrize("name", LAYERS)
def test_any_number_of_threads_gives_the_same_result_every_time(name, batch, rng, monkeypatch):
    layer, x = new_case(name, rng, batch)
    monkeypatch.setattr(threads, "_MIN_WORK", 1)
    monkeypatch.setattr(threads, "num_threads", lambda: 1)
    expected = step(layer, x)
    for count in (2, 3, 16):
        monkeypatch.setattr(threads, "num_threads", lambda count=count: count)
        found = step(layer, x)
        assert_alike(found, expected, 1e-3)
    np.testing.assert_equal(to_numpy(step(layer, x)), to_numpy(found))


def test_a_buffer_is_used_again_only_when_no_view_of_it_is_left(monkeypatch):
    monkeypatch.setattr(buffers, "_spare", {})
    monkeypatch.setattr(buffers, "_MAX_SPARE_BYTES", 5 * 2**20)
    view = buffers.empty(2, 2**18)[:, 0]
    address = view.ctypes.data
    assert address % 64 == 0
    other = buffers.empty(2**19)
    assert not np.shares_memory(view, other)
    del view
    assert buffers.empty(2**19).ctypes.data == address
    del other
    buffers.empty(2**19 + 1)
    assert len(buffers._spare) == 2


@pytest.mark.parametrize("name", ["conv", "windows"])
def test_a_step_frees_its_buffers_without_the_garbage_collector(name, rng, monkeypatch):
    layer, x = new_case(name, rng)
    step(layer, x)
    sizes, take = [], buffers._take
    monkeypatch.setattr(buffers, "_spare", {})
    monkeypatch.setattr(buffers, "_MIN_KEPT_BYTES", 0)
    monkeypatch.setattr(buffers, "_take", lambda size: sizes.append(size) or take(size))
    gc.disable()
    try:
        to_numpy(step(layer, x))
    finally:
        gc.enable()
    assert max(sizes) in [each.size for each in buffers._spare.values()]


def test_exp_is_as_exact_as_float32():
    @numba.njit
    def exponentiate(array):
        view = simd.vectors(array)
        for index in range(len(view)):
            view[index] = simd.exp(view[index])

    x = np.linspace(-50, 0, 64_000, dtype="float32")
    x[:3] = -np.inf, -1e30, np.nan
    found = x.copy()
    exponentiate(found.reshape(-1, simd.LANES))
    np.testing.assert_allclose(found, np.exp(x.astype("float64")), rtol=2e-7)
    assert found[-1] == 1
