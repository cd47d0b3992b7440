"""Checking and preparing the input of a layer that routes matrix capsules."""

from collections.abc import Mapping

from keras import ops

from keras_capsules._common.types import Capsules, CapsulesShape, Shape, Tensor
from keras_capsules.layers._base import KernelLayer
from keras_capsules.layers._common.capsules import check_dict, describe_shape
from keras_capsules.layers._common.routing import RoutingInput
from keras_capsules.ops._precision import at_least_float32
from keras_capsules.ops._vectors import safe_to_square
from keras_capsules.routing._kernels.geometry import Geometry
from keras_capsules.routing._votes.base import Operands
from keras_capsules.routing._votes.matrix import POSE_DIM, MatrixVotes


def matrix_children(layer: KernelLayer, inputs: Capsules) -> tuple[Tensor, Tensor]:
    """Returns poses and activations in at least float32.

    A routing that takes lengths for activations gets each pose scaled by its activation.
    """
    dtype = at_least_float32(layer.compute_dtype)
    poses = safe_to_square(ops.cast(layer._fake_quantized(inputs["pose"]), dtype))
    activations = ops.cast(layer._fake_quantized(inputs["activation"]), dtype)
    if not layer.routing.separate_activations:
        poses = poses * ops.expand_dims(activations, -1)
    return poses, activations


def matrix_input(
    children: Tensor, activations: Tensor, kernel: Tensor, offsets: Tensor | None = None
) -> RoutingInput:
    """For rows of children that route on their own. `MatrixVotes` gives the shapes."""
    return RoutingInput(
        {"children": children, "activations": activations, "kernel": kernel, "offsets": offsets},
        lambda offsets=None, **operands: MatrixVotes(Operands(**operands), offsets),
        Geometry(is_matrix=True),
    )


def matrix_pose_shape(layer: KernelLayer, shape: CapsulesShape) -> Shape:
    """Checks the input's shape, and returns that of its poses."""
    name = type(layer).__name__
    if not isinstance(shape, Mapping):
        raise ValueError(
            f"{name} expects matrix capsules, as a dict of 'pose' and 'activation'. "
            f"Received: {describe_shape(shape)}. For vector capsules, use "
            f'`kc.layers.{name.replace("Matrix", "")}(..., routing="em")`. Turn a feature '
            "map into matrix capsules with `kc.layers.PrimaryMatrixCapsule2D` (or 3D)."
        )
    check_dict(shape, name)
    pose = tuple(shape["pose"])
    if len(pose) < 3 or pose[-1] != POSE_DIM or pose[-2] is None:
        raise ValueError(
            f"{name} expects poses of shape (batch, *grid, capsules, {POSE_DIM}) with known "
            f"capsules: 4x4 matrices, flattened row by row. Received: shape {pose}. "
            "For poses in a group, use `kc.layers.GroupCapsuleLayer` or `GroupConvCapsule2D`."
        )
    if layer.built and pose[-2] != layer.kernel.shape[-4]:
        raise ValueError(
            f"{name} '{layer.name}' was built for {layer.kernel.shape[-4]} types of input "
            f"capsule. Received: poses of shape {pose}."
        )
    return pose
