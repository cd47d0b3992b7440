"""The layer that pools SO(2) capsules over a sliding window."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_capsules._common.arguments import invalid, positive_int
from keras_capsules._common.saving import saveable
from keras_capsules._common.types import Capsules, CapsulesShape, Shape, Tensor, shapes_of
from keras_capsules.groups import SO2
from keras_capsules.groups._unit_vectors import planar_unit_or_zero
from keras_capsules.layers._base import KernelLayer
from keras_capsules.layers._common.dict_output import dict_shape, gives_capsule_dict
from keras_capsules.layers._common.routing import built_for, map_result
from keras_capsules.layers._group.inputs import (
    check_image_grid,
    check_num_types,
    group_children,
    group_pose_shape,
)
from keras_capsules.layers._group.square_window import SquareWindow
from keras_capsules.routing import RoutingResult
from keras_capsules.routing._group import route_on_group
from keras_capsules.routing._votes.group import GroupVotes
from keras_capsules.routing._votes.so2 import SO2Votes


@saveable
@gives_capsule_dict(keeps_float32=True)
class GroupConvCapsule2D(KernelLayer):
    """Routes the SO(2) capsules in each window of an image, equivariantly.

    Turning an image moves each capsule to another cell x of its window. So the angle that
    a child adds to its pose comes from a small network, which sees the cell as it lies
    relative to the window's mean pose m of each input type:

        v = p t(m^-1 x)

    Routing is that of `GroupCapsuleLayer`. A quarter turn of the input turns the output's
    grid and poses, exactly. Sizes for which it would not are refused. The layer computes
    in at least float32. The weights' options apply to both layers of the network, and the
    remaining arguments mean what they do in `keras.layers.Conv2D`.

    Args:
        num_capsules: The number of output capsules at each position.
        kernel_size: The side of the square window, at least 2.
        strides: One step for both axes. None makes the windows adjoin.
        iterations: The number of passes after the first mean.
        hidden_units: The width of the network.
        hidden_activation: The authors' network has none, and no bias, so that opposite
            cells get opposite angles.
        kernel_initializer: None selects weights that give angles of about 0.2 radians.

    Attributes:
        hidden_kernel: `(2 * capsules, hidden_units)`.
        hidden_bias: `(hidden_units,)`, or None.
        kernel: `(hidden_units, capsules * num_capsules)`.
        bias: `(capsules * num_capsules,)`, or None.
        alpha: A scalar.
        beta: A scalar.

    Input shape:
        A dict of `"pose"`, `(batch, height, width, capsules, 2)`, and `"activation"`,
        without the last axis. The grid's size may be unknown.

    Output shape:
        Such a dict, with poses of `(batch, new_height, new_width, num_capsules, 2)`.

    Example:
        >>> edges = kc.layers.PrimaryGroupCapsule2D()(keras.Input((28, 28, 1)))
        >>> kc.layers.GroupConvCapsule2D(16)(edges)["pose"].shape
        (None, 14, 14, 16, 2)

    Reference:
        Lenssen, Fey and Libuschewski, "Group Equivariant Capsule Networks", 2018.
    """

    group = SO2()
    _is_routing_layer = True
    _needs_high_precision = True

    def __init__(
        self,
        num_capsules: int,
        kernel_size: int | Sequence[int] = 2,
        *,
        strides: int | Sequence[int] | None = None,
        padding: str = "valid",
        iterations: int = 1,
        hidden_units: int = 32,
        hidden_activation: Any = None,
        use_bias: bool = False,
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
        self.num_capsules = positive_int("num_capsules", num_capsules)
        self.iterations = positive_int("iterations", iterations)
        strides = kernel_size if strides is None else strides
        self._window = SquareWindow.checked(2, kernel_size, strides, padding, 1)
        self.kernel_size, self.strides = self._window.kernel_size[0], self._window.strides[0]
        self.padding = self._window.padding
        if self.kernel_size == 1:
            fix = "A window's only cell is its centre, which would give all parents one pose."
            raise invalid("kernel_size", "at least 2", kernel_size, fix)
        self.hidden_units = positive_int("hidden_units", hidden_units)
        self.hidden_activation = keras.activations.get(hidden_activation)

    def build(self, input_shape: CapsulesShape) -> None:
        types = self._pose_shape(input_shape)[-2] or 0
        hidden, angles = self.hidden_units, types * self.num_capsules
        self.hidden_kernel = self._add_kernel((2 * types, hidden), "lecun_normal", "hidden_kernel")
        self.hidden_bias = self._add_bias((hidden,), name="hidden_bias")
        # With angles of a radian, poses turn chaotic within a few layers and nothing learns.
        small_angles = keras.initializers.RandomNormal(stddev=0.2 / math.sqrt(hidden))
        self.kernel = self._add_kernel((hidden, angles), small_angles)
        self.bias = self._add_bias((angles,))
        self.alpha = self.add_weight(name="alpha", shape=(), initializer="ones", autocast=False)
        self.beta = self.add_weight(name="beta", shape=(), initializer="ones", autocast=False)

    def call(self, inputs: Capsules) -> Capsules:
        result = route_on_group(self._votes(inputs), self.iterations, self.alpha, self.beta)
        return {
            "pose": self._window.on_grid(result.poses, inputs["activation"]),
            "activation": self._window.on_grid(result.activations, inputs["activation"]),
        }

    def route(self, inputs: Capsules) -> RoutingResult:
        """Works as `GroupCapsuleLayer.route`, with the output grid after the batch axis."""
        inputs = built_for(self, inputs)
        result = route_on_group(self._votes(inputs), self.iterations, self.alpha, self.beta)
        result = dataclasses.replace(result, couplings=result.couplings())
        return map_result(lambda rows: self._window.on_grid(rows, inputs["activation"]), result)

    def compute_output_shape(self, input_shape: CapsulesShape) -> CapsulesShape:
        batch, *grid, _, _ = self._pose_shape(input_shape)
        return dict_shape((batch, *self._window.output_grid(grid), self.num_capsules, 2))

    def _votes(self, inputs: Capsules) -> GroupVotes:
        self._pose_shape(shapes_of(inputs))
        poses, activations = group_children(self, inputs)
        *grid, types = ops.shape(activations)
        children = self.kernel_size**2 * types
        poses = self._window.patches(ops.reshape(poses, (*grid, 2 * types)))
        angles = self._angles(self._aligned_cells(poses, types))
        return SO2Votes(
            ops.reshape(poses, (-1, children, 2)),
            ops.reshape(self._window.patches(activations), (-1, children)),
            ops.reshape(angles, (-1, children, self.num_capsules)),
        )

    def _aligned_cells(self, poses: Tensor, types: int) -> Tensor:
        """Returns m^-1 x for all types, as `(windows * cells, types * 2)`."""
        by_cell = ops.reshape(ops.stop_gradient(poses), (-1, self.kernel_size**2, 2 * types))
        x, y = ops.unstack(ops.reshape(ops.sum(by_cell, 1), (-1, types, 2)), axis=2)
        means = ops.stack(planar_unit_or_zero(x, y), 2)
        # Both components of m^-1 x are linear in those of m.
        steps = np.linspace(-1, 1, self.kernel_size)
        products = np.hstack([[[dx, dy], [dy, -dx]] for dy in steps for dx in steps])
        cells = ops.matmul(ops.reshape(means, (-1, 2)), ops.array(products, means.dtype))
        cells = ops.reshape(cells, (-1, types, math.prod(self._window.kernel_size), 2))
        return ops.reshape(ops.swapaxes(cells, 1, 2), (-1, 2 * types))

    def _angles(self, cells: Tensor) -> Tensor:
        def dense(x: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor:
            x = ops.matmul(x, ops.cast(kernel, x.dtype))
            return x if bias is None else x + ops.cast(bias, x.dtype)

        hidden = self.hidden_activation(dense(cells, self.hidden_kernel, self.hidden_bias))
        return dense(hidden, self._read_kernel(hidden.dtype, per_channel=True), self.bias)

    def _pose_shape(self, shape: CapsulesShape) -> Shape:
        name = type(self).__name__
        pose = group_pose_shape(shape, self.group, name)
        if self.built:
            check_num_types(self, pose, self.hidden_kernel.shape[0] // 2)
        check_image_grid(pose, name)
        self._window.check_fits(pose[1:3], name)
        return pose
