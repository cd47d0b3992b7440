"""The fully connected layer of group capsules."""

import dataclasses
import math
import warnings
from typing import Any

import keras
from keras import ops

from keras_capsules._common.arguments import positive_int
from keras_capsules._common.saving import saveable
from keras_capsules._common.types import Capsules, CapsulesShape, Config, Shape, shapes_of
from keras_capsules.groups import SO2, Group
from keras_capsules.groups._lookup import get_group
from keras_capsules.layers._base import KernelLayer
from keras_capsules.layers._common.capsules import flatten_grid
from keras_capsules.layers._common.dict_output import dict_shape, gives_capsule_dict
from keras_capsules.layers._common.routing import built_for
from keras_capsules.layers._group.inputs import check_num_types, group_children, group_pose_shape
from keras_capsules.routing import RoutingResult
from keras_capsules.routing._group import route_on_group
from keras_capsules.routing._votes.group import GroupVotes
from keras_capsules.routing._votes.so2 import SO2Votes


@saveable
@gives_capsule_dict(keeps_float32=True)
class GroupCapsuleLayer(KernelLayer):
    """Routes capsules whose poses are elements of a group, equivariantly.

    Composing any g with every input pose, on the left, does the same to every output pose,
    and changes no activation. With a learned element t_ij for child type i and parent j,
    the group's mean M and similarity s, and N children whose activation a_i is above zero:

        v_ij = p_i t_ij                  q_j = M(v_j, a)
        w_ij = s(q_j, v_ij) a_i          q_j = M(v_j, w_j)         `iterations` times
        a_j  = sigmoid(alpha sum_i s(q_j, v_ij) w_ij / N + beta - 1), or 0 if N is 0

    All positions of a grid share t, so turning the grid does no harm. The layer computes
    in at least float32. The remaining arguments mean what they do in `keras.layers.Dense`.

    Args:
        num_capsules: The number of output capsules.
        group: `"so2"`, `"so3"` or a `kc.groups.Group`.
        iterations: The number of passes after the first mean.
        kernel_initializer: None selects a standard normal distribution.

    Attributes:
        kernel: `(capsules, num_capsules, group.num_parameters)`, the parameters of t.
        alpha: A scalar.
        beta: A scalar.

    Input shape:
        A dict of `"pose"`, `(batch, *grid, capsules, group.dim)`, and `"activation"`,
        without the last axis. The grid may be absent, or of unknown size. Poses pass
        through `group.project`, and activations below zero count as zero.

    Output shape:
        Such a dict, of `(batch, num_capsules, group.dim)` and `(batch, num_capsules)`.

    Example:
        >>> parts = {"pose": keras.Input((32, 4)), "activation": keras.Input((32,))}
        >>> kc.layers.GroupCapsuleLayer(10, group="so3")(parts)["pose"].shape
        (None, 10, 4)

    Reference:
        Lenssen, Fey and Libuschewski, "Group Equivariant Capsule Networks", 2018.
    """

    _is_routing_layer = True
    _needs_high_precision = True

    def __init__(
        self,
        num_capsules: int,
        *,
        group: str | Group | Config = "so2",
        iterations: int = 1,
        kernel_initializer: Any = None,
        kernel_regularizer: Any = None,
        kernel_constraint: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(kernel_initializer, kernel_regularizer, kernel_constraint, **kwargs)
        self.num_capsules = positive_int("num_capsules", num_capsules)
        self.iterations = positive_int("iterations", iterations)
        self.group = get_group(group)

    def build(self, input_shape: CapsulesShape) -> None:
        types = self._pose_shape(input_shape)[-2]
        if types == 1 and self.num_capsules > 1:
            warnings.warn(
                f"GroupCapsuleLayer '{self.name}' has one type of input capsule, so all its "
                "activations will be equal, whatever it learns. Put a `GroupConvCapsule2D` first.",
                stacklevel=2,
            )
        shape = (types, self.num_capsules, self.group.num_parameters)
        self.kernel = self._add_kernel(shape, keras.initializers.RandomNormal(stddev=1.0))
        self.alpha = self.add_weight(name="alpha", shape=(), initializer="ones", autocast=False)
        self.beta = self.add_weight(name="beta", shape=(), initializer="ones", autocast=False)

    def call(self, inputs: Capsules) -> Capsules:
        result = route_on_group(self._votes(inputs), self.iterations, self.alpha, self.beta)
        return {"pose": result.poses, "activation": result.activations}

    def route(self, inputs: Capsules) -> RoutingResult:
        """Runs the layer and also tells how much each child counted.

        Args:
            inputs: A batch of group capsules, as arrays or tensors.

        Returns:
            Poses, activations and, as `(batch, children, num_capsules)` couplings, the weights
            of the last mean. Parents do not compete, so these need not sum to one. Children are
            numbered by position, then by type.
        """
        votes = self._votes(built_for(self, inputs))
        result = route_on_group(votes, self.iterations, self.alpha, self.beta)
        return dataclasses.replace(result, couplings=result.couplings())

    def compute_output_shape(self, input_shape: CapsulesShape) -> CapsulesShape:
        return dict_shape((self._pose_shape(input_shape)[0], self.num_capsules, self.group.dim))

    def _votes(self, inputs: Capsules) -> GroupVotes:
        self._pose_shape(shapes_of(inputs))
        poses, activations = group_children(self, inputs)
        positions = math.prod(ops.shape(poses)[1:-2])
        kernel = self._read_kernel(poses.dtype, per_channel=True)
        kernel = ops.broadcast_to(kernel, (positions, *kernel.shape))
        parameters = ops.reshape(kernel, (-1, *self.kernel.shape[1:]))
        children = flatten_grid(poses)
        activations = ops.reshape(activations, ops.shape(children)[:2])
        # A subclass of SO2 may have its own mean or distance, which the fast layout would ignore.
        if type(self.group) is SO2:
            return SO2Votes(children, activations, parameters[..., 0])
        return GroupVotes(self.group, children, activations, parameters)

    def _pose_shape(self, shape: CapsulesShape) -> Shape:
        pose = group_pose_shape(shape, self.group, type(self).__name__)
        if self.built:
            check_num_types(self, pose, self.kernel.shape[0])
        return pose
