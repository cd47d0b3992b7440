"""Helpers that several test folders share."""

import gzip
import importlib
import os
import struct
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import ops

from keras_capsules._common.backend import has_tensorflow

ROOT = Path(__file__).parent.parent
# For child processes. `.ci/backends` brings JAX and torch through this variable.
PYTHONPATH = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
BACKEND = keras.backend.backend()

# Of a trained model's scores. Eight seeds gave 0.04 to 0.08.
WORST_INT8_ERROR = 0.1


class _SkipsTheTest:
    """Stands for `tensorflow` on the other backends, where a test that uses it is skipped."""

    def __getattr__(self, name):
        if name.startswith("_") or name in ("pytestmark", "obj"):
            raise AttributeError(name)
        pytest.skip("uses TensorFlow itself")


tf = importlib.import_module("tensorflow") if BACKEND == "tensorflow" else _SkipsTheTest()


# `conftest` skips any test that exports in its own process.
needs_tensorflow = pytest.mark.skipif(not has_tensorflow(), reason="needs TensorFlow installed")


def only_on(*backends):
    return pytest.mark.skipif(BACKEND not in backends, reason=f"only on {' and '.join(backends)}")


# JAX has it only after a switch that changes every other test's types.
needs_float64 = only_on("tensorflow", "torch")


def slow(*values):
    """One case of a test that only `pytest -m release` runs."""
    return pytest.param(*values, marks=pytest.mark.release)


def run_python(*arguments, cwd=None, env=None, status=0):
    """Runs Python in a new process and checks its exit status."""
    process = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, "PYTHONPATH": PYTHONPATH, **(env or {})},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert process.returncode == status, process.stdout[-2000:] + process.stderr[-4000:]
    return process


def random_capsules(rng, shape, length=0.5):
    vectors = rng.standard_normal(shape).astype("float32")
    return vectors * length / np.linalg.norm(vectors, axis=-1, keepdims=True)


def random_matrices(rng, shape, scale=1.0):
    """Matrix capsules of shape (batch, *grid, capsules)."""
    return {
        "pose": (scale * rng.standard_normal((*shape, 16))).astype("float32"),
        "activation": rng.uniform(size=shape).astype("float32"),
    }


def randomize(layer, input_shape, rng):
    """Builds `layer` with weights that leave no bias or prior at zero."""
    layer.build(input_shape)
    layer.set_weights([rng.standard_normal(each.shape) for each in layer.weights])
    return layer


def count_trainable(layer):
    return sum(int(np.prod(each.shape)) for each in layer.trainable_weights)


def to_numpy(tensors):
    convert = keras.ops.convert_to_numpy if BACKEND == "torch" else np.asarray
    return keras.tree.map_structure(lambda each: convert(each).astype("float64"), tensors)


def assert_close_in_int8(actual, expected):
    """Training differs by processor. That barely moves the mean error, but can double the worst."""
    assert_close(actual, expected, atol=WORST_INT8_ERROR)
    assert np.abs(to_numpy(actual) - to_numpy(expected)).mean() < 0.012


def assert_close(actual, expected, atol=1e-5):
    keras.tree.assert_same_structure(actual, expected)
    pairs = zip(*map(keras.tree.flatten, to_numpy([actual, expected])), strict=True)
    for one, other in pairs:
        assert one.shape == other.shape
        np.testing.assert_allclose(one, other, rtol=0, atol=atol, equal_nan=False)


def outputs_and_gradients(function, inputs, weights=()):
    """Differentiates a weighted sum of the outputs by float inputs and `weights`."""
    flat = [ops.convert_to_tensor(each) for each in keras.tree.flatten(inputs)]
    floats = [at for at, each in enumerate(flat) if keras.backend.is_float_dtype(each.dtype)]

    def total_and_outputs(sources):
        given = dict(enumerate(flat)) | dict(zip(floats, sources, strict=True))
        outputs = function(keras.tree.pack_sequence_as(inputs, list(given.values())))
        parts = [ops.reshape(ops.cast(x, "float32"), (-1,)) for x in keras.tree.flatten(outputs)]
        values = ops.concatenate(parts)
        return ops.mean(values * ops.cos(ops.arange(ops.size(values), dtype="float32"))), outputs

    return gradients_of(total_and_outputs, [flat[at] for at in floats], weights)


def gradients_of(function, sources, weights):
    """`function(sources)` gives a scalar and a result. Returns that result, and the gradients."""
    if BACKEND == "jax":
        import jax

        def stateless(sources, values):
            with keras.StatelessScope(zip(weights, values, strict=True)):
                return function(sources)

        step = jax.jit(jax.grad(stateless, (0, 1), has_aux=True))
        gradients, result = step(sources, [each.value for each in weights])
        return result, keras.tree.flatten(gradients)
    if BACKEND == "torch":
        import torch

        sources = [each.detach().requires_grad_() for each in sources]
        total, result = function(sources)
        wanted = [*sources, *(each.value for each in weights)]
        return result, list(torch.autograd.grad(total, wanted, materialize_grads=True))
    with tf.GradientTape() as tape:
        tape.watch(sources)
        total, result = function(sources)
    wanted = [*sources, *(each.value for each in weights)]
    gradients = tape.gradient(total, wanted, unconnected_gradients="zero")
    # An embedding's gradient comes as slices.
    return result, [tf.convert_to_tensor(each) for each in gradients]


def assert_finite_and_learning(results):
    """Takes what `outputs_and_gradients` gives. Gradients that are all zero are finite too."""
    outputs, gradients = to_numpy(results)
    assert all(np.isfinite(each).all() for each in keras.tree.flatten([outputs, gradients]))
    assert any(each.any() for each in gradients), "Every gradient is zero."


def joined(*batches):
    """Concatenates batches of one structure, such as a hard case and an ordinary one."""
    return keras.tree.map_structure(lambda *parts: np.concatenate(parts), *batches)


def idx_bytes(array):
    header = struct.pack(f">3sB{array.ndim}I", b"\x00\x00\x08", array.ndim, *array.shape)
    return header + array.astype("uint8").tobytes()


def write_idx_folder(folder, train, test, *, gzipped=False):
    folder.mkdir(exist_ok=True)
    for split, (images, labels) in {"train": train, "t10k": test}.items():
        for kind, array in {"images-idx3": images, "labels-idx1": labels}.items():
            path = folder / f"{split}-{kind}-ubyte{'.gz' if gzipped else ''}"
            path.write_bytes(gzip.compress(idx_bytes(array)) if gzipped else idx_bytes(array))
    return folder
