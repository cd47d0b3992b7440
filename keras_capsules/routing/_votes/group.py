"""Votes that are elements of a group."""

from functools import cached_property
from typing import Any

from keras import ops

from keras_capsules._common.types import Tensor
from keras_capsules.groups import Group


class GroupVotes:
    """Each child's pose, composed on the right with one element for each parent.

    A *mean* is one pose for each parent, in a subclass's own layout. `as_poses` converts it.

    Args:
        group: That of the poses.
        poses: `(batch, children, dim)`.
        activations: `(batch, children)`, none of them negative.
        parameters: `(children, parents, num_parameters)`, with or without a batch axis.
    """

    def __init__(
        self, group: Group, poses: Tensor, activations: Tensor, parameters: Tensor
    ) -> None:
        self.activations = activations
        self._group = group
        self._poses = poses
        self._parameters = parameters

    def mean(self, previous: Any = None) -> Any:
        """Weights votes by their activation, and by their similarity to an earlier mean."""
        return self._group.mean(self._votes, self.weights(previous))

    def agreement(self, mean: Any, previous: Any) -> Tensor:
        """Returns `(batch, parents)`: the sum of weight times similarity to `mean`."""
        return ops.sum(self.weights(previous) * self._similarity(mean), 2)

    def weights(self, previous: Any) -> Tensor:
        """Returns `(batch, parents, children)`."""
        activations = ops.expand_dims(self.activations, 1)
        if previous is None:
            return ops.broadcast_to(activations, ops.shape(self._votes)[:3])
        return activations * self._similarity(previous)

    def as_poses(self, mean: Any) -> Tensor:
        """Returns `(batch, parents, dim)`."""
        return mean

    @cached_property
    def _votes(self) -> Tensor:
        """`(batch, parents, children, dim)`."""
        elements = self._group.from_parameters(ops.swapaxes(self._parameters, -3, -2))
        return self._group.compose(ops.expand_dims(self._poses, 1), elements)

    def _similarity(self, mean: Any) -> Tensor:
        return self._group.similarity(ops.expand_dims(self.as_poses(mean), 2), self._votes)
