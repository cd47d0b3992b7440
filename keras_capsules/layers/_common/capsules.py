"""Reading and checking the two kinds of capsules that pass between layers."""

import math
from collections.abc import Mapping
from typing import Any

from keras import ops

from keras_capsules._common.types import Capsules, CapsulesShape, Shape, Tensor
from keras_capsules.ops import length
from keras_capsules.ops._precision import upcast


def pose_of(capsules: Capsules) -> Tensor:
    return capsules["pose"] if isinstance(capsules, Mapping) else capsules


def activation_of(capsules: Capsules) -> Tensor:
    """Returns activations in at least float32."""
    if isinstance(capsules, Mapping):
        return upcast(capsules["activation"])
    return length(upcast(capsules))


def pose_shape(shape: CapsulesShape) -> tuple[int | None, ...]:
    return tuple(shape["pose"] if isinstance(shape, Mapping) else shape)


def count_capsules(shape: Shape) -> int | None:
    """Returns how many capsules one sample holds, or None if that varies."""
    return None if None in shape[1:-1] else math.prod(filter(None, shape[1:-1]))


def flatten_grid(poses: Tensor) -> Tensor:
    """Turns `(batch, *grid, capsules, dim)` into `(batch, all_capsules, dim)`."""
    batch, *grid, dim = ops.shape(poses)
    return ops.reshape(poses, (batch, math.prod(grid), dim))


def check_capsules(shapes: CapsulesShape, layer_name: str) -> None:
    """Accepts the shape of vector capsules, or a dict of pose and activation."""
    if isinstance(shapes, Mapping):
        check_dict(shapes, layer_name)
    shape = pose_shape(shapes)
    is_one_tensor = all(isinstance(size, int | None) for size in shape)
    if not is_one_tensor or len(shape) < 3 or shape[-1] is None:
        raise ValueError(
            f"{layer_name} expects capsules, of shape (batch, *grid, capsules, dim) with a known "
            f"dim. Received: shape {shape}. Turn a feature map into capsules with "
            "`kc.layers.PrimaryCapsule2D` (or 1D, 3D), or group features yourself with "
            "`keras.layers.Reshape((-1, dim))` and `kc.layers.Squash()`."
        )


def refuse_dict(inputs: Any, layer_name: str, matrix_layer: str | None = None) -> None:
    """For a layer of vector capsules. The error suggests `matrix_layer` in its place.

    Layers call this ahead of Keras's `__call__`, whose handling of shapes and masks would fail on
    a dict with a less helpful message.
    """
    if not isinstance(inputs, Mapping):
        return
    instead = (
        f"For matrix capsules, use `kc.layers.{matrix_layer}`, and for poses in a "
        "group, `GroupCapsuleLayer` or `GroupConvCapsule2D`. "
    )
    raise ValueError(
        f"{layer_name} expects vector capsules, as one tensor. Received: a dict "
        f"with keys {sorted(inputs)}. {instead if matrix_layer else ''}To go on with "
        "the poses alone, put `kc.layers.CapsulePose()` first."
    )


def describe_shape(shape: Any) -> str:
    """Describes, for an error message, an input that should have been a dict."""
    is_one_tensor = all(isinstance(size, int | None) for size in shape)
    return f"{'one tensor' if is_one_tensor else 'a list'} of shape {tuple(shape)}"


def check_dict(shapes: Mapping[str, Any], layer_name: str) -> None:
    has_keys = set(shapes) == {"pose", "activation"}
    if not has_keys or tuple(shapes["pose"])[1:-1] != tuple(shapes["activation"])[1:]:
        fix = "A 4x4 pose must be flattened to 16." if has_keys else ""
        if "features" in shapes or "votes" in shapes:
            fix = "Pass a dict of those two keys alone."
        if "scores" in shapes:
            fix = "The encoder of `group_capsnet` belongs in a `GroupCapsuleClassifier`."
        raise ValueError(
            f"{layer_name} expects a dict of capsules to hold a 'pose' of "
            "shape (batch, *grid, capsules, dim) and an 'activation' of shape "
            f"(batch, *grid, capsules). Received shapes: {dict(shapes)}. {fix}".rstrip()
        )
