"""What differs between Keras's backends, or lies outside `keras.ops`."""

import importlib.util
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_capsules._common.types import Tensor

NO_TENSORFLOW = (
    "Export needs TensorFlow's converter, and TensorFlow is not installed. Run `pip install "
    "tensorflow-cpu` (on macOS and Arm Linux, `tensorflow`); training stays on its backend."
)


def has_tensorflow() -> bool:
    # A notebook may have installed TensorFlow since the last check.
    importlib.invalidate_caches()
    return importlib.util.find_spec("tensorflow") is not None


def is_on_tensorflow() -> bool:
    return bool(keras.backend.backend() == "tensorflow")


def tensorflow(purpose: str) -> Any:
    """Imports TensorFlow, or raises an error that says that `purpose` needs its backend."""
    if not is_on_tensorflow():
        raise RuntimeError(
            f"{purpose} needs Keras's TensorFlow backend. Received: {keras.backend.backend()!r}. "
            "Set KERAS_BACKEND=tensorflow before Keras is imported."
        )
    import tensorflow

    return tensorflow


def num_replicas() -> int:
    """The number of `tf.distribute` replicas in the current scope."""
    if not is_on_tensorflow():
        return 1
    return int(tensorflow("`tf.distribute`").distribute.get_strategy().num_replicas_in_sync)


def device_kind() -> str:
    """Returns `"cpu"`, `"gpu"` or `"tpu"`, or torch's name for another accelerator."""
    if keras.backend.backend() == "torch":
        # Keras 3.13 cannot list torch's devices.
        kind = keras.ops.zeros(()).device.type
        return "gpu" if kind == "cuda" else str(kind)
    kinds = [str(name).partition(":")[0] for name in keras.distribution.list_devices()]
    return next((each for each in kinds if each != "cpu"), "cpu")


def to_numpy(values: Any) -> Any:
    """Converts a tensor or a structure of them. Unlike `np.asarray`, it takes torch's too."""
    return keras.tree.map_structure(
        lambda each: keras.ops.convert_to_numpy(each) if keras.ops.is_tensor(each) else each, values
    )


def gradient(function: Callable[[Tensor], Tensor], x: Any) -> Any:
    """Returns the gradient of a scalar function at an array, as an array."""
    x = ops.convert_to_tensor(x)
    if keras.backend.backend() == "jax":
        import jax

        return to_numpy(jax.grad(function)(x))
    if keras.backend.backend() == "torch":
        import torch

        with torch.enable_grad():
            return to_numpy(torch.autograd.grad(function(x.requires_grad_()), x)[0])
    with tensorflow("A gradient").GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(x)
        y = function(x)
    return to_numpy(tape.gradient(y, x))


def fail_in_graph_unless(valid: Tensor, rule: str) -> Tensor:
    """Returns `valid`, by way of an op that fails on the CPU if any of it is False.

    `keras.ops` has no assertion, but a lookup past the end of a table is an error,
    and the error quotes the op's name.
    """
    with keras.name_scope(rule):
        found = ops.take(ops.ones((1,), "int32"), ops.where(valid, 0, 1))
    return valid & ops.equal(found, 1)


def current_trace() -> Any:
    """Identifies the graph that is being traced. The body of a loop or a branch has its own."""
    if is_on_tensorflow():
        return tensorflow("Tracing").compat.v1.get_default_graph()
    if keras.backend.backend() != "jax":
        return None
    import jax.extend.core

    # Older versions of JAX have this function in `jax.core`.
    has_function = hasattr(jax.extend.core, "get_opaque_trace_state")
    return (jax.extend.core if has_function else jax.core).get_opaque_trace_state()
