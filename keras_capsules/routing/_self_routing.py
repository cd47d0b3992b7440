"""Routing in one pass, in which each child picks its parents from its own pose."""

from keras import ops

from keras_capsules._common.arguments import invalid
from keras_capsules._common.saving import saveable
from keras_capsules._common.types import Shape
from keras_capsules.routing._routing import Routing, RoutingResult
from keras_capsules.routing._votes.base import Votes

# Keeps both means finite if no child is active.
_MIN_MASS = 1e-7


@saveable
class SelfRouting(Routing):
    """Lets a learned gate choose each child's parents, as in a mixture of experts.

    Child i has the pose u_i, the activation a_i and the votes V_ij. G and g start at zero:

        c_ij = softmax over the parents j at one position of u_i G_i + g_i
        a_j  = sum_i c_ij a_i / sum_i a_i        p_j = sum_i c_ij a_i V_ij / sum_i c_ij a_i

    The activations at a position sum to 1, so they suit cross-entropy, and cannot name several
    labels. They do not depend on the votes: a class layer's kernel only learns from a decoder.

    Attributes:
        gate_kernel: G, `(types, child_dim, parents)`.
        gate_bias: g, `(types, parents)`.

    Example:
        >>> layer = kc.CapsuleLayer(4, 16, routing="self_routing")
        >>> np.array(kc.ops.length(layer(np.ones((1, 6, 8))))).round(3)
        array([[0.25, 0.25, 0.25, 0.25]], dtype=float32)

    Reference:
        Hahn, Pyeon and Kim, "Self-Routing Capsule Networks", 2019. Their networks also
        batch-normalise the poses between layers.
    """

    separate_activations = True
    # Many classes share a sum of 1, so their scores are small and close together.
    needs_high_precision = True

    def build(self, votes_shape: Shape, children_shape: Shape) -> None:  # type: ignore[override]
        (_, types, child_dim), parents = children_shape, votes_shape[2]
        if parents == 1:
            reason = "Its activations sum to 1, so a lone capsule would always be active."
            raise invalid("num_capsules", "at least 2 for self-routing", parents, reason)
        if child_dim is None:
            raise ValueError(
                "Self-routing reads each child's whole patch, so all patches must have one size. "
                "Give this transposed layer a `kernel_size` that is a multiple of its `strides`."
            )
        self.gate_kernel = self.add_weight(
            name="gate_kernel", shape=(types, child_dim, parents), initializer="zeros"
        )
        self.gate_bias = self.add_weight(
            name="gate_bias", shape=(types, parents), initializer="zeros"
        )

    def route(self, votes: Votes, training: bool = False) -> RoutingResult:
        by_type = ops.reshape(votes.children, (-1, *self.gate_kernel.shape[:2]))
        logits = ops.einsum("btd,tdj->btj", by_type, self.gate_kernel) + self.gate_bias
        logits = ops.reshape(logits, (*ops.shape(votes.children)[:2], votes.num_parents))
        couplings = votes.normalize(votes.pack(logits), within_position=True)
        weights = votes.unpack(couplings * votes.activations)
        masses = ops.sum(weights, 1)
        shares = votes.pack(weights / (masses[:, None] + _MIN_MASS))
        activations = masses / (ops.sum(masses, 1, keepdims=True) + _MIN_MASS)
        return RoutingResult(votes.weighted_sum(shares), activations, couplings)
