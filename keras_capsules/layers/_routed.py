"""What all layers that route vector capsules have in common."""

from collections.abc import Mapping
from typing import Any

import keras
from keras import ops

from keras_capsules._arguments import boolean, number
from keras_capsules._types import CapsulesShape, Config, Shape, Tensor
from keras_capsules.layers._initializers import default_gain
from keras_capsules.layers._input_checks import TakesCapsules
from keras_capsules.layers._weighted import WeightedCapsules
from keras_capsules.ops._precision import wide_dtype
from keras_capsules.routing import Routing, RoutingResult, Votes
from keras_capsules.routing._lookup import new_routing


class RoutedCapsules(WeightedCapsules, TakesCapsules):
    """A layer whose subclass forms votes, and whose `routing` combines them."""

    def __init__(
        self,
        num_capsules: int,
        capsule_dim: int,
        *,
        routing: str | Routing | Config,
        share_weights: bool,
        initial_gain: float | None,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_capsules, capsule_dim, **kwargs)
        self.share_weights = boolean("share_weights", share_weights)
        self.routing = new_routing(routing, self.dtype_policy)
        # Keras freezes sublayers only when `trainable` is assigned, not when it is passed.
        if not self.trainable:
            self.routing.trainable = False
        if initial_gain is None:
            initial_gain = default_gain(self.num_capsules, self.routing.stack_gain)
        self.initial_gain = number("initial_gain", initial_gain)

    def build(self, input_shape: CapsulesShape) -> None:
        if isinstance(input_shape, Mapping):
            raise ValueError(
                f"{type(self).__name__} expects vector capsules, as one tensor. Received: a "
                f"dict with keys {sorted(input_shape)}. To route the poses alone, put "
                "`kc.layers.CapsulePose()` before it."
            )
        super().build(input_shape)
        children = self._build_kernel(input_shape)
        # Shared weights must serve any number of children, and so must the routing's own.
        children = None if self.share_weights else children
        self.routing.build((None, children, self.num_capsules, self.capsule_dim))

    def call(self, inputs: Tensor) -> Tensor:
        poses = self._routed(self._votes(inputs)).poses
        return ops.cast(self._by_position(poses, inputs), self.compute_dtype)

    def route(self, inputs: Tensor) -> RoutingResult:
        """Runs the layer and also tells where each child went.

        Args:
            inputs: A batch of capsules, as an array or a tensor.

        Returns:
            Poses, activations and `(batch, *output_grid, children, num_capsules)`
            couplings, in at least float32.
        """
        inputs = ops.convert_to_tensor(inputs)
        if not self.built:
            self.build(tuple(inputs.shape))
        votes = self._votes(inputs)
        result = self._routed(votes)
        parts = (result.poses, result.activations, votes.unpack(result.couplings))
        return RoutingResult(*(self._by_position(each, inputs) for each in parts))

    def get_config(self) -> Config:
        return {
            **super().get_config(),
            "routing": keras.saving.serialize_keras_object(self.routing),
            "share_weights": self.share_weights,
            "initial_gain": self.initial_gain,
        }

    def _routed(self, votes: Votes) -> RoutingResult:
        result = self.routing.route(votes)
        if not isinstance(result, RoutingResult):
            raise TypeError(
                f"{type(self.routing).__name__}.route must return `kc.routing.RoutingResult("
                f"poses, activations, couplings)`. Received: a {type(result).__name__}."
            )
        return result

    def _check_built_for(self, built_for: int | None, children: int | None, shape: Shape) -> None:
        dim = self.kernel.shape[-2]
        count_fits = built_for is None or children in (built_for, None)
        if len(shape) < 3 or shape[-1] != dim or not count_fits:
            raise ValueError(
                f"{type(self).__name__} '{self.name}' was built for "
                f"{built_for or 'any number of'} input capsules of {dim} components. "
                f"Received: shape {tuple(shape)}."
            )

    def _widened(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Returns the inputs, kernel and bias in the precision that routing needs."""
        dtype = wide_dtype(self.compute_dtype)
        bias = None if self.bias is None else ops.cast(self.bias, dtype)
        return ops.cast(inputs, dtype), ops.cast(self.kernel, dtype), bias

    def _build_kernel(self, input_shape: Shape) -> int | None:
        """Creates the kernel and the bias, and returns the number of children."""
        raise NotImplementedError

    def _votes(self, inputs: Tensor) -> Votes:
        raise NotImplementedError

    def _by_position(self, rows: Tensor, inputs: Tensor) -> Tensor:
        """Restores any grid that `_votes` folded into the batch."""
        return rows
