"""Routing by a mixture of Gaussians that have priors."""

import math
from typing import Any

from keras import ops

from keras_capsules._common.arguments import boolean, positive_int
from keras_capsules._common.normalization import BatchNormalization
from keras_capsules._common.saving import constructor_config, saveable
from keras_capsules._common.types import Config, Shape, Tensor
from keras_capsules.ops._precision import at_least_float32
from keras_capsules.routing._routing import Routing, RoutingResult
from keras_capsules.routing._votes.base import Votes

# `fit_gaussians` needs a floor. The prior does its job here, so it is taken off again.
_FLOOR = 1e-3


@saveable
class VariationalBayesRouting(Routing):
    """Clusters votes as `EMRouting` does, with priors in place of its floor and temperature.

    Each pass weights the votes V, of D components, by their couplings R and activations a.
    The weights sum to N_j, and psi is the digamma function:

        k_j  = 1 + N_j        nu_j = D + 1 + N_j        m_j = sum_i R_ij a_i V_ij / k_j
        S_jh = 1 + sum_i R_ij a_i V_ijh^2 - k_j m_jh^2
        P_j  = psi(k_j) - psi(sum_j k_j)
        L_j  = sum over h < D of psi((nu_j - h) / 2) + ln 2 - ln S_jh
        R_ij = softmax over j of P_j + (L_j - D / k_j - nu_j sum_h (V_ijh - m_jh)^2 / S_jh) / 2

    A parent's pose is m_j, and its activation the sigmoid of `exp(P_j) (L_j - D ln(2 pi e)) / 2`.
    Pose and logit are first batch-normalised, for each type of parent. So train with batches of
    some tens, and expect a new layer to give other outputs outside training.

    Args:
        iterations: The number of passes. With one, all couplings are equal.
        affine_logits: Give each normalised logit a learned scale and offset, and subtract
            ln(parents). Use this for class capsules. Without it, as in the paper, every
            parent's activation averages about a half, however rare its class.

    Example:
        >>> kc.layers.MatrixCapsuleLayer(10, routing="variational_bayes").routing.iterations
        3

    Reference:
        Ribeiro, Leontidis and Kollias, "Capsule Routing via Variational Bayes", 2020. Their two
        learned offsets of the logit are left out, since the normalisation cancels them.
    """

    separate_activations = True
    needs_high_precision = True

    def __init__(self, iterations: int = 3, *, affine_logits: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.iterations = positive_int("iterations", iterations)
        self.affine_logits = boolean("affine_logits", affine_logits)

    def build(self, votes_shape: Shape) -> None:
        dtype = at_least_float32(self.variable_dtype)
        options = {"momentum": 0.9, "epsilon": 1e-5, "dtype": dtype, "trainable": self.trainable}
        self.pose_normalization = BatchNormalization(center=False, scale=False, **options)
        self.logit_normalization = BatchNormalization(
            center=self.affine_logits, scale=self.affine_logits, **options
        )
        for each in (self.pose_normalization, self.logit_normalization):
            each.build((None, None, votes_shape[2]))

    def route(
        self, votes: Votes, training: bool = False, mask: Tensor | None = None
    ) -> RoutingResult:
        logits: Tensor = 0
        for step in range(1, self.iterations + 1):
            couplings = votes.normalize(logits)
            fitted = votes.fit_gaussians(couplings, variance_floor=_FLOOR, logits=logits)
            mass = fitted.mass[..., None]
            count, degrees = 1 + mass, votes.dim + 1 + mass
            mean = fitted.mean * (mass / count)
            # This is S, as a sum of positive terms that rounding cannot cancel.
            scatter = 1 + mass * ops.relu(fitted.variance - _FLOOR) + fitted.mean * mean
            std = ops.sqrt(scatter / degrees)
            log_share = (_digamma(count) - _digamma(ops.sum(count, 1, keepdims=True)))[..., 0]
            # L is this, less twice the sum of ln(std), which `log_density` adds for itself.
            halves = 0.5 * (degrees - ops.arange(votes.dim, dtype=mass.dtype))
            correction = ops.sum(_digamma(halves) - ops.log(0.5 * degrees), 2)
            if step < self.iterations:
                log_prior = log_share + 0.5 * (correction - votes.dim / count[..., 0])
                logits = votes.log_density(mean, std, log_prior)

        entropy = ops.sum(ops.log(std), 2) + 0.5 * (votes.dim * math.log(2 * math.pi * math.e))
        evidence = ops.exp(log_share) * (0.5 * correction - entropy)
        poses = _normalized(self.pose_normalization, mean, training, mask)
        evidence = _normalized(self.logit_normalization, evidence[..., None], training, mask)
        if self.affine_logits:
            # This is no weight, so weight decay leaves it alone.
            evidence = evidence - math.log(votes.num_parents)
        return RoutingResult(votes.add_bias(poses), ops.sigmoid(evidence[..., 0]), couplings)

    def get_config(self) -> Config:
        return {**super().get_config(), **constructor_config(self)}


def _normalized(
    layer: BatchNormalization, x: Tensor, training: bool, mask: Tensor | None
) -> Tensor:
    """Normalises `(batch, parents, components)` for each parent, over the rows that are real."""
    x = ops.swapaxes(x, 1, 2)
    if mask is not None:
        mask = ops.broadcast_to(mask[:, None], ops.shape(x)[:2])
    return ops.swapaxes(layer(x, training=training, mask=mask if training else None), 1, 2)


def _digamma(x: Tensor) -> Tensor:
    """Is within 1e-5 for x >= 1. Neither `keras.ops` nor TFLite has the function."""
    y = 1 / (x + 2)
    return ops.log(x + 2) - y * (1 / 2 + y * (1 / 12 - y * y / 120)) - 1 / x - 1 / (x + 1)
