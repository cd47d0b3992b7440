"""Routing by agreement on a group, after Lenssen, Fey and Libuschewski."""

from keras import ops

from keras_capsules._common.types import Tensor
from keras_capsules.routing._routing import RoutingResult
from keras_capsules.routing._votes.group import GroupVotes


def route_on_group(
    votes: GroupVotes, iterations: int, alpha: Tensor, beta: Tensor
) -> RoutingResult:
    """The result's couplings are a function, which gives `(batch, children, parents)`."""
    mean, previous = votes.mean(), None
    for _ in range(iterations):
        mean, previous = votes.mean(previous=mean), mean
    dtype = votes.activations.dtype
    active = ops.sum(ops.cast(votes.activations > 0, dtype), 1, keepdims=True)
    alpha, beta = ops.cast(alpha, dtype), ops.cast(beta, dtype)
    logits = votes.agreement(mean, previous) * (alpha / ops.maximum(active, 1.0)) + (beta - 1.0)
    activations = ops.sigmoid(logits) * ops.minimum(active, 1.0)
    return RoutingResult(
        votes.as_poses(mean), activations, lambda: ops.swapaxes(votes.weights(previous), 1, 2)
    )
