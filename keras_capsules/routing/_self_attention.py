"""Routing in one pass, by how well a vote agrees with all the others."""

import math

from keras_capsules._common.saving import saveable
from keras_capsules._common.types import Shape
from keras_capsules.ops import exponential_squash, length
from keras_capsules.ops._vectors import safe_to_multiply
from keras_capsules.routing._routing import Routing, RoutingResult
from keras_capsules.routing._votes.base import Votes


@saveable
class SelfAttentionRouting(Routing):
    """Sends each child to the parents where the other children's votes resemble its own.

    With votes U of `dim` components and a learned prior P that starts at zero,

        e_ij = U_ij . (sum_k U_kj) / sqrt(dim)
        c_ij = softmax over parents j of e_ij
        v_j  = exponential_squash(sum_i (c_ij + P_ij) U_ij + bias_j)

    Summing the votes first makes the cost linear in the number of children. The scale
    follows the authors' code; the paper divides by the root of a child's size. The
    couplings that `layer.route` reports are c, without the prior.

    Attributes:
        prior: `(children, parents)`, or `(1, parents)` if the layer shares its weights.

    Example:
        >>> layer = kc.CapsuleLayer(10, 16, routing="self_attention")
        >>> layer(keras.Input((16, 8))).shape, tuple(layer.routing.prior.shape)
        ((None, 10, 16), (16, 10))

    Reference:
        Mazzia, Salvetti and Chiaberge, "Efficient-CapsNet: capsule network with
        self-attention routing", 2021.
    """

    # The exponential squash keeps short vectors, so any gain above 1 holds lengths up.
    stack_gain = 1.3

    def build(self, votes_shape: Shape) -> None:
        _, children, parents, _ = votes_shape
        self.prior = self.add_weight(
            name="prior", shape=(children or 1, parents), initializer="zeros"
        )

    def route(self, votes: Votes, training: bool = False) -> RoutingResult:
        consensus = safe_to_multiply(votes.sum() * (1 / math.sqrt(votes.dim)))
        couplings = votes.normalize(votes.agreement(consensus))
        poses = exponential_squash(votes.weighted_sum(couplings + votes.pack(self.prior)))
        return RoutingResult(poses, length(poses), couplings)
