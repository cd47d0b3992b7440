"""A convolution whose kernel turns with a capsule's pose."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import keras
from keras import ops

from keras_capsules._common.arguments import boolean, invalid, positive_int
from keras_capsules._common.backend import fail_in_graph_unless
from keras_capsules._common.saving import saveable
from keras_capsules._common.types import Shape, Tensor, could_match, shapes_of
from keras_capsules.groups import SO2
from keras_capsules.layers._base import KernelLayer
from keras_capsules.layers._group.inputs import check_image_grid, group_pose_shape
from keras_capsules.layers._group.rotated_kernel import convolve_rotated
from keras_capsules.layers._group.square_window import SquareWindow
from keras_capsules.ops._precision import at_least_float32, saturating_cast


@saveable
class PoseAlignedConv2D(KernelLayer):
    """Convolves features with a kernel that is turned to each position's pose.

    This is a group convolution, evaluated only at the rotation that a capsule names. With
    K interpolated bilinearly between control points, and o running over the window:

        out_j(x) = a_j(x) activation(b_j + sum_o K_j(p_j(x)^-1 o) . f(x + o))

    A quarter turn of the image moves the output's values, and changes none of them. The
    stride is 1, and the padding is zeros. A zero pose reads all taps at the kernel's
    centre. No gradient flows to the poses, and the layer computes in at least float32.
    The remaining arguments mean what they do in `keras.layers.Conv2D`.

    Args:
        filters: A multiple of the number of capsule types, each of which steers an equal
            run of the output channels.
        kernel_size: The side of the square window, which is odd.
        control_points: The side of the kernel, which just holds the window's diagonal.
        scale_by_activation: Multiply by the capsule's activation a.
        kernel_initializer: None selects He's normal distribution for the window's size.

    Attributes:
        kernel: `(control_points, control_points, channels, filters)`.
        bias: `(filters,)`, or None.

    Input shape:
        The list `[features, capsules]`: `(batch, height, width, channels)`, and a dict of
        SO(2) capsules on the same grid.

    Output shape:
        `(batch, height, width, filters)`.

    Example:
        >>> image = keras.Input((28, 28, 1))
        >>> edges = kc.layers.PrimaryGroupCapsule2D()(image)
        >>> kc.layers.PoseAlignedConv2D(16, activation="relu")([image, edges]).shape
        (None, 28, 28, 16)

    Reference:
        Lenssen, Fey and Libuschewski, "Group Equivariant Capsule Networks", 2018.
    """

    def __init__(
        self,
        filters: int,
        kernel_size: int | Sequence[int] = 3,
        *,
        control_points: int = 5,
        scale_by_activation: bool = True,
        activation: Any = None,
        use_bias: bool = True,
        kernel_initializer: Any = None,
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        bias_regularizer: Any = None,
        kernel_constraint: Any = None,
        bias_constraint: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(kernel_initializer, kernel_regularizer, kernel_constraint, **kwargs)
        self._set_bias_options(use_bias, bias_initializer, bias_regularizer, bias_constraint)
        self.filters = positive_int("filters", filters)
        self.kernel_size = SquareWindow.checked(2, kernel_size, 1, "valid", 1).kernel_size[0]
        if self.kernel_size % 2 == 0 or self.kernel_size == 1:
            fix = "The window turns about its centre pixel; for 1x1, use `keras.layers.Dense`."
            raise invalid("kernel_size", "odd, and at least 3", kernel_size, fix)
        self.control_points = positive_int("control_points", control_points)
        if self.control_points == 1:
            raise invalid("control_points", "at least 2, or nothing would turn", control_points)
        self.scale_by_activation = boolean("scale_by_activation", scale_by_activation)
        self.activation = keras.activations.get(activation)

    def build(self, input_shape: Any) -> None:
        channels = self._feature_shape(input_shape)[-1] or 0
        stddev = math.sqrt(2 / (self.kernel_size**2 * channels))
        shape = (self.control_points, self.control_points, channels, self.filters)
        self.kernel = self._add_kernel(shape, keras.initializers.RandomNormal(stddev=stddev))
        self.bias = self._add_bias((self.filters,))

    def call(self, inputs: Any) -> Tensor:
        self._feature_shape(shapes_of(inputs))
        dtype = at_least_float32(self.compute_dtype)
        features, capsules = keras.tree.map_structure(
            lambda each: ops.cast(self._fake_quantized(each), dtype), inputs
        )
        poses = ops.stop_gradient(capsules["pose"])
        if None in (*features.shape[1:3], *poses.shape[1:3]):
            same = ops.equal(ops.shape(features)[1], ops.shape(poses)[1])
            same = same & ops.equal(ops.shape(features)[2], ops.shape(poses)[2])
            same = fail_in_graph_unless(same, "features_and_capsules_must_share_one_grid")
            poses = poses * ops.cast(same, dtype)
        kernel = self._read_kernel(dtype, per_channel=True)
        outputs = convolve_rotated(features, poses, kernel, self.kernel_size)
        if self.bias is not None:
            outputs = outputs + ops.cast(self.bias, dtype)
        outputs = self.activation(outputs)
        if self.scale_by_activation:
            *grid, types = ops.shape(capsules["activation"])
            by_type = ops.reshape(outputs, (-1, self.filters // types))
            by_type = by_type * ops.reshape(capsules["activation"], (-1, 1))
            outputs = ops.reshape(by_type, (*grid, self.filters))
        return saturating_cast(outputs, self.compute_dtype)

    def compute_output_shape(self, input_shape: Any) -> Shape:
        return (*self._feature_shape(input_shape)[:-1], self.filters)

    def _feature_shape(self, shape: Any) -> Shape:
        """Checks the shapes of both inputs, and returns that of the features."""
        name = type(self).__name__
        is_pair = not isinstance(shape, Mapping) and len(shape) == 2
        if not is_pair or not isinstance(shape[0], Sequence):
            raise ValueError(
                f"{name} expects the list [features, capsules]. Received: shape {shape}. With "
                "two inputs it needs a functional model, and cannot join a `keras.Sequential`."
            )
        features, pose = tuple(shape[0]), group_pose_shape(shape[1], SO2(), name)
        check_image_grid(pose, name)
        grids_differ = not could_match(features[1:3], pose[1:3])
        if len(features) != 4 or features[-1] is None or grids_differ:
            raise ValueError(
                f"{name} expects features of shape (batch, height, width, channels), with known "
                f"channels and the capsules' grid. Received: features of shape {features} and "
                f"poses of shape {pose}. Pool the features wherever the capsules are pooled."
            )
        if self.filters % (pose[-2] or 1):
            raise invalid("filters", f"a multiple of the {pose[-2]} capsule types", self.filters)
        if self.built and features[-1] != self.kernel.shape[-2]:
            raise ValueError(
                f"{name} '{self.name}' was built for {self.kernel.shape[-2]} channels. "
                f"Received: features of shape {features}."
            )
        return features
