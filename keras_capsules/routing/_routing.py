"""The base class of routing algorithms."""

from dataclasses import dataclass
from typing import Any, ClassVar

import keras

from keras_capsules._common.types import Shape, Tensor
from keras_capsules.ops._precision import at_least_float32
from keras_capsules.routing._votes.base import Votes


@dataclass(frozen=True)
class RoutingResult:
    """What routing decided.

    Attributes:
        poses: `(batch, parents, dim)`.
        activations: `(batch, parents)`, how strongly each parent is present.
        couplings: The share of each child that went to each parent in the last pass.
            A `Routing` gives links, or a function without arguments that returns them. Only
            `layer.route` calls that function, and it gives `(batch, children, parents)`.

    The `route` of a convolutional layer adds its output grid after the batch axis.
    """

    poses: Tensor
    activations: Tensor
    couplings: Tensor


class Routing(keras.layers.Layer):
    """An algorithm that decides which children belong to which parents.

    A subclass implements `route`, and `build` if it has weights. A capsule layer
    makes its own copy from the config, so one instance can configure many layers.

    Attributes:
        stack_gain: A layer's default `initial_gain`, which keeps lengths steady through
            a stack. Override it in a subclass that has a squash of its own.
        separate_activations: Whether the algorithm reads `votes.activations` and keeps
            activations apart from poses, or lets lengths stand for them. A layer of the
            other kind of capsules converts on the way in and out.
        needs_high_precision: Whether rounding can ruin what it computes, such as variances. Export
            then refuses an integer file that agrees poorly with Keras.

    Example:
        >>> class MeanRouting(kc.routing.Routing):
        ...     def route(self, votes):
        ...         couplings = votes.normalize(0)
        ...         poses = kc.ops.squash(votes.weighted_sum(couplings))
        ...         return kc.routing.RoutingResult(
        ...             poses, kc.ops.length(poses), couplings
        ...         )
        >>> kc.CapsuleLayer(3, 4, routing=MeanRouting())(np.ones((2, 5, 8))).shape
        TensorShape([2, 3, 4])
    """

    # With `squash`, lengths settle at a steady value only if the gain is above 2.
    stack_gain: ClassVar[float] = 2.4
    separate_activations: ClassVar[bool] = False
    needs_high_precision: ClassVar[bool] = False

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)

    def build(self, votes_shape: Shape) -> None:
        """Creates weights for votes of shape `(batch, children, parents, dim)`.

        `batch` is None. So is `children` if the layer shares its weights, since their
        number may then vary.

        A subclass whose weights read the children may add the argument `children_shape`. It gets
        `(None, types, child_dim)`, where the children run through the types repeatedly.
        """

    def route(self, votes: Votes, training: bool = False) -> RoutingResult:
        """Returns the parents that `votes` agree on.

        As in a Keras layer's `call`, a subclass may leave out `training` if it has no use for it.
        It may also add `mask`, which is None or tells which rows of the batch are not padding.
        """
        raise NotImplementedError(
            f"{type(self).__name__} must implement `route(self, votes)` and return a "
            "`RoutingResult`. For a ready algorithm, use `DynamicRouting`."
        )

    @property
    def _needs_high_precision(self) -> bool:
        return self.needs_high_precision

    def add_weight(self, *args: Any, **kwargs: Any) -> keras.Variable:
        """Adds a weight that, like the votes, has at least float32, whatever the dtype policy."""
        defaults = {"autocast": False, "dtype": at_least_float32(self.variable_dtype)}
        return super().add_weight(*args, **{**defaults, **kwargs})
