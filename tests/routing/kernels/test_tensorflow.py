"""Whatever saves, converts, compiles or differentiates a TensorFlow graph gets stock ops."""

import gc
import re
import weakref

import keras
import numpy as np
import pytest

import keras_capsules as kc
from keras_capsules.routing._kernels import threads
from tests.routing.kernels.cases import assert_alike, new_case, step, stock_ops
from tests.routing.kernels.test_dispatch import new_model, trained
from tests.support import only_on, outputs_and_gradients, run_python, slow, tf

pytestmark = only_on("tensorflow")
families = pytest.mark.parametrize("name", ["dense", slow("conv"), "matrix", slow("windows")])
modes = pytest.mark.parametrize("in_graph", [False, True])


def as_function(name, rng):
    """Returns a layer as a function from one tensor of poses to another, and such a tensor."""
    layer, x = new_case(name, rng)
    if not isinstance(x, dict):
        return layer, lambda x: layer(x, training=True), tf.constant(x)

    def on_poses(poses):
        return layer({**x, "pose": poses}, training=True)["pose"]

    x["activation"] = tf.constant(x["activation"])
    return layer, on_poses, tf.constant(x["pose"])


def gradient(function, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        loss = tf.reduce_sum(tf.sin(function(x)))
    return tape.gradient(loss, x)


def second_derivative(function, x):
    return gradient(lambda x: gradient(function, x), x)


def forward_mode(function, x):
    with tf.autodiff.ForwardAccumulator(x, tf.cos(x)) as accumulator:
        return accumulator.jvp(function(x))


def forward_mode_around_a_graph(function, x):
    return forward_mode(tf.function(function, autograph=False), x)


def jacobian(function, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = tf.reshape(function(x), [-1])[:3]
    return tape.jacobian(y, x)


def vectorized(function, x):
    return tf.vectorized_map(lambda x: gradient(function, x), tf.stack([x, 2 * x]))


def in_a_loop(function, x):
    def repeated(x):
        add = lambda n, total: (n + 1, total + function(x * n))  # noqa: E731
        return tf.while_loop(lambda n, _: n < 3, add, (1.0, function(x)), maximum_iterations=2)[1]

    return gradient(repeated, x)


def inner_function(function, x):
    return gradient(tf.function(function, autograph=False), x)


def recomputed(function, x):
    return gradient(tf.recompute_grad(function), x)


def compiled(function, x):
    return tf.function(lambda x: gradient(function, x), jit_compile=True, autograph=False)(x)


@modes
@families
@pytest.mark.parametrize(
    "transform",
    [
        second_derivative,
        forward_mode,
        inner_function,
        *map(
            slow,
            [forward_mode_around_a_graph, compiled, jacobian, vectorized, in_a_loop, recomputed],
        ),
    ],
)
def test_transformations(transform, name, in_graph, rng):
    layer, function, x = as_function(name, rng)
    run = tf.function(transform, autograph=False) if in_graph else transform
    found = run(function, x)
    layer.routing.fast_gradient = False
    with stock_ops():
        assert_alike(found, transform(function, x), 2e-3)


@families
def test_a_graph_with_unknown_sizes_runs_kernels_but_holds_none(name, rng, calls):
    _, function, x = as_function(name, rng)
    spec = tf.TensorSpec([None, *x.shape[1:]])
    graph = tf.function(lambda x: gradient(function, x), autograph=False).get_concrete_function(
        spec
    )
    found = graph(x)
    assert calls == ["forward", "backward"]
    assert b"PyFunc" not in graph.graph.as_graph_def().SerializeToString()
    with stock_ops():
        assert_alike(found, gradient(function, x))


@families
def test_a_training_step_that_has_run_kernels_converts_to_tflite(name, rng):
    from ai_edge_litert.interpreter import Interpreter

    layer, function, x = as_function(name, rng)
    graph = tf.function(function, autograph=False).get_concrete_function(x)
    expected = graph(x)
    module = tf.Module()
    module.weights = [each.value for each in layer.weights]
    content = tf.lite.TFLiteConverter.from_concrete_functions([graph], module).convert()
    runner = Interpreter(model_content=content)
    runner.allocate_tensors()
    runner.set_tensor(runner.get_input_details()[0]["index"], x)
    runner.invoke()
    assert_alike(runner.get_tensor(runner.get_output_details()[0]["index"]), expected)


@pytest.mark.release
def test_a_saved_training_step_runs_without_the_library(rng, tmp_path, calls):
    def without_arguments(function, x):
        return tf.function(lambda: [function(x), gradient(function, x)], [], autograph=False)

    module, expected = tf.Module(), []
    for name in ("dense", "matrix"):
        layer, function, x = as_function(name, rng)
        both = without_arguments(function, x)
        setattr(module, name, both)
        setattr(module, f"{name}_weights", [each.value for each in layer.weights])
        expected += both()
    assert "backward" in calls
    tf.saved_model.save(module, tmp_path / "saved")
    script = """
import numpy as np, tensorflow as tf
module = tf.saved_model.load("saved")
np.savez("found", *module.dense(), *module.matrix())
"""
    run_python("-c", script, cwd=tmp_path)
    with np.load(tmp_path / "found.npz") as found:
        assert_alike(list(found.values()), expected)


def test_fit_with_xla(calls):
    found = trained(new_model(jit_compile=True))
    assert not calls
    assert_alike(found, trained(new_model()), 1e-3)


def test_only_the_forward_pass_compiled(rng, calls):
    _, function, x = as_function("dense", rng)
    found = gradient(tf.function(function, jit_compile=True, autograph=False), x)
    assert_alike(found, gradient(function, x))


@pytest.mark.parametrize("batch", [1, 9])
@pytest.mark.parametrize("children", [1, 68, 134])
@pytest.mark.parametrize("routing", ["dynamic", "em"])
def test_a_wrong_number_of_children_fails_when_the_graph_runs(routing, children, batch):
    layer = kc.CapsuleLayer(3, 5, routing=routing)
    layer.build((None, 67, 3))
    graph = tf.function(lambda x: layer(x), [tf.TensorSpec([None, None, 3])], autograph=False)
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"built for 67 .* {children} of 3"):
        graph(tf.ones((batch, children, 3)))


def test_activations_on_another_grid_fail_when_the_graph_runs(rng):
    layer, x = new_case("windows", rng)
    specs = {name: tf.TensorSpec([None] * 3 + [*each.shape[3:]]) for name, each in x.items()}
    graph = tf.function(lambda x: layer(x), [specs], autograph=False)
    with pytest.raises(tf.errors.InvalidArgumentError, match="need activations of shape"):
        graph({**x, "activation": np.tile(x["activation"], (20, 1, 1, 1))})


@pytest.mark.parametrize("name", ["dense", "conv", "windows"])
def test_a_traced_training_step_is_freed_with_its_layer(name, rng):
    def trace():
        layer, function, x = as_function(name, rng)
        step = tf.function(lambda x: gradient(function, x), autograph=False)
        step(x)
        return weakref.ref(layer), weakref.ref(step.get_concrete_function(x).graph)

    references = trace()
    for _ in range(3):
        gc.collect()
    assert [each() for each in references] == [None, None]


def test_float64_takes_stock_ops(rng, calls):
    keras.config.set_dtype_policy("float64")
    outputs, _ = step(*new_case("dense", rng))
    assert outputs.dtype == "float64"
    assert not calls


def test_threads_follow_tensorflows_settings(monkeypatch):
    monkeypatch.setattr(threads, "num_threads", threads.num_threads.__wrapped__)
    monkeypatch.setenv("TF_NUM_INTRAOP_THREADS", "5")
    assert len(threads.divide(100, 100, 10**12)) == 5
    monkeypatch.setattr(tf.config.threading, "get_intra_op_parallelism_threads", lambda: 1)
    assert len(threads.divide(100, 100, 10**12)) == 1


def test_xla_takes_no_operand_as_a_constant():
    layer, x = kc.CapsuleLayer(3, 5, use_bias=True), tf.ones((2, 7, 4))
    layer.build(x.shape)
    step = tf.function(
        lambda x: outputs_and_gradients(layer, x, layer.weights), jit_compile=True, autograph=False
    )
    program = step.experimental_get_compiler_ir(x)(stage="hlo")
    assert re.search(r"f32\[2,7,4\]\S* parameter", program)
    assert not re.search(r"f32\[7,3,4,5\]\S* constant", program)
