"""Checking and preparing the input of a layer that takes group capsules."""

from collections.abc import Mapping

from keras import ops

from keras_capsules._common.types import Capsules, CapsulesShape, Shape, Tensor
from keras_capsules.groups import Group
from keras_capsules.layers._base import KernelLayer
from keras_capsules.layers._common.capsules import check_dict, describe_shape
from keras_capsules.ops._precision import at_least_float32


def group_children(layer: KernelLayer, inputs: Capsules) -> tuple[Tensor, Tensor]:
    """Returns poses that lie in the layer's group, and activations of at least zero."""
    dtype = at_least_float32(layer.compute_dtype)
    poses = ops.cast(layer._fake_quantized(inputs["pose"]), dtype)
    activations = ops.cast(layer._fake_quantized(inputs["activation"]), dtype)
    return layer.group.project(poses), ops.relu(activations)


def check_num_types(layer: KernelLayer, pose: Shape, built_for: int) -> None:
    if pose[-2] != built_for:
        raise ValueError(
            f"{type(layer).__name__} '{layer.name}' was built for {built_for} types of "
            f"input capsule. Received: poses of shape {pose}."
        )


def group_pose_shape(shape: CapsulesShape, group: Group, layer_name: str) -> Shape:
    if not isinstance(shape, Mapping):
        raise ValueError(
            f"{layer_name} expects group capsules, as a dict of 'pose' and 'activation'. "
            f"Received: {describe_shape(shape)}. Turn an image into them with "
            "`kc.layers.PrimaryGroupCapsule2D`. For vector capsules, use `kc.CapsuleLayer` "
            "or `kc.layers.ConvCapsule2D`."
        )
    check_dict(shape, layer_name)
    pose = tuple(shape["pose"])
    if len(pose) < 3 or pose[-1] != group.dim or pose[-2] is None:
        fix = "Pass the `group` that the poses are from; the 2D layers take those of SO2 alone."
        if pose[-1] == 16:
            fix = "For matrix capsules, use `kc.layers.MatrixCapsuleLayer` or its convolutions."
        raise ValueError(
            f"{layer_name} expects poses in {group!r}, of shape (batch, *grid, capsules, "
            f"{group.dim}) with known capsules. Received: shape {pose}. {fix}"
        )
    return pose


def check_image_grid(pose: Shape, layer_name: str) -> None:
    if len(pose) != 5:
        raise ValueError(
            f"{layer_name} expects poses of shape (batch, height, width, capsules, 2). Received: "
            f"shape {pose}. Turn an image into such a grid with `kc.layers.PrimaryGroupCapsule2D`."
        )
