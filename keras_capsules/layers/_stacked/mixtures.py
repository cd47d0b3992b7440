"""The three Gaussian mixtures of stacked capsule autoencoders, all in log space."""

import math
from collections.abc import Sequence

from keras import ops

from keras_capsules._common.types import Tensor
from keras_capsules.ops._reductions import largest, log_sum_exp

# The mixtures have a dummy component for outliers, with a weight of 0.01 and a density of 0.01.
_DUMMY_WEIGHT = 0.01
_LOG_DUMMY = math.log(1e-4)


def point_mixture(
    points: Tensor, votes: Tensor, scales: Tensor, log_presences: Tensor
) -> tuple[Tensor, Tensor]:
    """Lets any vote explain any point, with weights that sum to one.

    Args:
        points: `(batch, points, 2)`.
        votes: `(batch, objects, votes, 2)`.
        scales: The votes' standard deviations, `(batch, objects, votes)`.
        log_presences: Likewise.

    Returns:
        Each point's log-likelihood, and the object whose vote explains it best.
    """
    _, objects, each, dim = votes.shape
    flat = (-1, objects * each, 1)
    log_presences = ops.reshape(log_presences, flat)
    errors = points[:, None] - ops.reshape(votes, (*flat, dim))
    joint = log_presences + _log_density(errors, ops.reshape(scales, flat))
    log_total = ops.log(ops.sum(ops.exp(log_presences), 1) + _DUMMY_WEIGHT)
    return _with_dummy(joint) - log_total, ops.argmax(joint, 1) // each


def part_mixture(
    poses: Tensor, votes: Tensor, scales: Tensor, log_presences: Tensor
) -> tuple[Tensor, Tensor]:
    """Lets each object's vote m explain part m alone. The weights are not normalised.

    Args:
        poses: `(batch, parts, 6)`.
        votes: `(batch, objects, parts, 6)`.
        scales: The votes' standard deviations, `(batch, objects, parts)`.
        log_presences: Likewise.

    Returns:
        Each part's log-likelihood, and each object's posterior share of each part.
    """
    joint = log_presences + _log_density(ops.expand_dims(poses, 1) - votes, scales)
    log_likelihood = _with_dummy(joint)
    return log_likelihood, ops.exp(joint - ops.expand_dims(log_likelihood, 1))


def pixel_mixture(
    targets: Sequence[Tensor], means: Sequence[Tensor], logits: Sequence[Tensor], std: float
) -> tuple[Tensor, Tensor]:
    """Mixes the components at each pixel, by the softmax of their logits.

    Args:
        targets: For each channel, `(batch, pixels)`.
        means: For each channel, `(components, batch, pixels)`.
        logits: Likewise, or one for all channels.
        std: That of every component.

    Returns:
        For each image, how far its log-likelihood is below that of a perfect one, and the
        mean squared error of the mixture's mean.
    """
    shifted = [each - largest(each, 0) for each in logits]
    weights = [ops.exp(each) for each in shifted]
    totals = [ops.sum(each, 0) for each in weights]
    excess_nll = squared_error = 0.0
    for channel, (target, mean) in enumerate(zip(targets, means, strict=True)):
        own = channel % len(logits)
        joint = shifted[own] + ops.square(mean - target) * (-0.5 / std**2)
        excess_nll += ops.sum(ops.log(totals[own]) - log_sum_exp(joint, 0), -1)
        drawn = ops.sum(weights[own] * mean, 0) / totals[own]
        squared_error += ops.mean(ops.square(drawn - target), -1) / len(means)
    return excess_nll, squared_error


def _log_density(errors: Tensor, scales: Tensor) -> Tensor:
    dim = errors.shape[-1]
    distances = ops.sum(ops.square(errors), -1) / ops.square(scales)
    return -0.5 * distances - dim * (ops.log(scales) + 0.5 * math.log(2 * math.pi))


def _with_dummy(joint: Tensor) -> Tensor:
    """Returns the log of the summed probabilities over axis 1, including the dummy component."""
    shift = ops.maximum(largest(joint, 1), _LOG_DUMMY)
    summed = ops.sum(ops.exp(joint - shift), 1, keepdims=True) + ops.exp(_LOG_DUMMY - shift)
    return ops.squeeze(ops.log(summed) + shift, 1)
