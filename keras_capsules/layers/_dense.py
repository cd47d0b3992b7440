"""The fully connected capsule layer."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import keras
from keras import ops

from keras_capsules._arguments import boolean, number
from keras_capsules._saving import saveable
from keras_capsules._types import CapsulesShape, Config, Shape, Tensor
from keras_capsules.layers._capsules import count_capsules, flatten_grid
from keras_capsules.layers._initializers import default_gain, independent_children, routed_kernel
from keras_capsules.layers._input_checks import TakesCapsules
from keras_capsules.layers._weighted import WeightedCapsules
from keras_capsules.ops._precision import wide_dtype
from keras_capsules.routing import Routing, RoutingResult, Votes
from keras_capsules.routing._dense_votes import dense_votes
from keras_capsules.routing._lookup import new_routing


@saveable
class CapsuleLayer(WeightedCapsules, TakesCapsules):
    """Routes every input capsule to every output capsule.

    Child i votes for the pose of parent j through a learned matrix, and `routing`
    combines the votes:

        U_ij = u_i W_ij

    Routing runs in at least float32, also under mixed precision. The remaining
    arguments mean what they do in `keras.layers.Dense`.

    Args:
        num_capsules: The number of output capsules.
        capsule_dim: The number of components in each.
        routing: `"dynamic"`, or a `Routing` instance, which the layer copies.
        share_weights: Use one matrix for each parent, whichever child votes. The
            number of children may then vary.
        use_bias: Add a learned vector to each parent's sum of votes.
        kernel_initializer: None selects weights that keep capsules alive and routing
            undecided, which Keras's usual initializers do not.
        initial_gain: With those weights, how many times as long as a child a parent's
            first sum of votes is. None suits stacks; a last layer learns sooner near 1.

    Attributes:
        kernel: `(children, num_capsules, input_dim, capsule_dim)`, without the first
            axis if weights are shared.
        bias: `(num_capsules, capsule_dim)`, or None.

    Input shape:
        `(batch, *grid, capsules, input_dim)`. The grid, if any, is flattened.

    Output shape:
        `(batch, num_capsules, capsule_dim)`.

    Example:
        >>> kc.CapsuleLayer(10, 16)(keras.Input((6, 6, 32, 8))).shape
        (None, 10, 16)

    Reference:
        Sabour, Frosst and Hinton, "Dynamic Routing Between Capsules", 2017.
    """

    def __init__(
        self,
        num_capsules: int,
        capsule_dim: int,
        *,
        routing: str | Routing | Config = "dynamic",
        share_weights: bool = False,
        use_bias: bool = False,
        kernel_initializer: Any = None,
        initial_gain: float | None = None,
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        bias_regularizer: Any = None,
        kernel_constraint: Any = None,
        bias_constraint: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            num_capsules,
            capsule_dim,
            use_bias=use_bias,
            kernel_initializer=kernel_initializer,
            bias_initializer=bias_initializer,
            kernel_regularizer=kernel_regularizer,
            bias_regularizer=bias_regularizer,
            kernel_constraint=kernel_constraint,
            bias_constraint=bias_constraint,
            **kwargs,
        )
        self.share_weights = boolean("share_weights", share_weights)
        if initial_gain is None:
            initial_gain = default_gain(self.num_capsules)
        self.initial_gain = number("initial_gain", initial_gain)
        self.routing = new_routing(routing, self.dtype_policy)

    def build(self, input_shape: CapsulesShape) -> None:
        if isinstance(input_shape, Mapping):
            raise ValueError(
                "CapsuleLayer expects vector capsules, as one tensor. Received: a dict "
                f"with keys {sorted(input_shape)}. To route the poses alone, put "
                "`kc.layers.CapsulePose()` before it."
            )
        super().build(input_shape)
        children = count_capsules(input_shape)
        if children is None and not self.share_weights:
            raise ValueError(
                "CapsuleLayer has one matrix for each input capsule, so it must know "
                f"their number. Received: shape {tuple(input_shape)}. Fix the input's "
                "size, or pass `share_weights=True`."
            )
        parents, dim = self.num_capsules, self.capsule_dim
        matrices = (parents,) if self.share_weights else (children, parents)
        voters = independent_children(input_shape, share_weights=self.share_weights)
        self._add_weights(
            kernel_shape=(*matrices, input_shape[-1], dim),
            default_kernel=routed_kernel(voters, parents, dim, self.initial_gain),
            bias_shape=(parents, dim),
            default_bias="zeros",
        )
        self.routing.build((input_shape[0], children, parents, dim))

    def call(self, inputs: Tensor) -> Tensor:
        poses = self.routing.route(self._votes(inputs)).poses
        return ops.cast(poses, self.compute_dtype)

    def route(self, inputs: Tensor) -> RoutingResult:
        """Runs the layer and also tells where each child went.

        Args:
            inputs: A batch of capsules, as an array or a tensor.

        Returns:
            Poses, activations and `(batch, children, num_capsules)` couplings, in at
            least float32. Children are numbered by row, then column, then capsule.
        """
        inputs = ops.convert_to_tensor(inputs)
        if not self.built:
            self.build(tuple(inputs.shape))
        votes = self._votes(inputs)
        result = self.routing.route(votes)
        return dataclasses.replace(result, couplings=votes.unpack(result.couplings))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        self._check_fits_kernel(input_shape)
        return (input_shape[0], self.num_capsules, self.capsule_dim)

    def get_config(self) -> Config:
        return {
            **super().get_config(),
            "routing": keras.saving.serialize_keras_object(self.routing),
            "share_weights": self.share_weights,
            "initial_gain": self.initial_gain,
        }

    def _votes(self, inputs: Tensor) -> Votes:
        self._check_fits_kernel(tuple(inputs.shape))
        dtype = wide_dtype(self.compute_dtype)
        return dense_votes(
            flatten_grid(ops.cast(inputs, dtype)),
            ops.cast(self.kernel, dtype),
            None if self.bias is None else ops.cast(self.bias, dtype),
        )

    def _check_fits_kernel(self, shape: Shape) -> None:
        if not self.built:
            return
        dim = self.kernel.shape[-2]
        children = None if self.share_weights else self.kernel.shape[0]
        count_fits = children is None or count_capsules(shape) in (children, None)
        if len(shape) < 3 or shape[-1] != dim or not count_fits:
            raise ValueError(
                f"CapsuleLayer '{self.name}' was built for {children or 'any number of'}"
                f" input capsules of {dim} components. Received: shape {tuple(shape)}."
            )
