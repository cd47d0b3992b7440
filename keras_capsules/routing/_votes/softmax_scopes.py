"""Which parents compete for a child, and so which logits one softmax runs over."""

from typing import ClassVar, Literal

from keras import ops

from keras_capsules._common.types import Tensor
from keras_capsules.ops._reductions import log_softmax, softmax


class SoftmaxScope:
    """The parents at one position compete. Subclasses add the parents at other positions.

    Logits come with `parent_axis`, the place of the parents among their three axes.
    """

    name: ClassVar[Literal["position", "grid", "windows"]] = "position"

    def num_positions(self, dtype: str) -> int | Tensor:
        """Returns how many positions compete for a child: a scalar, or `(batch, children)`."""
        return 1

    def softmax(self, logits: Tensor, parent_axis: int, *, leaky: bool) -> Tensor:
        return softmax(logits, parent_axis, leaky=leaky)

    def log_softmax(self, logits: Tensor, parent_axis: int) -> Tensor:
        return log_softmax(logits, parent_axis)


class WholeGrid(SoftmaxScope):
    """The parents at all positions of a sample compete, as in DeepCaps.

    Logits must be `(batch, parents, children)`, where each `positions` rows make one sample.
    """

    name = "grid"

    def __init__(self, positions: int | Tensor) -> None:
        self._positions = positions

    def num_positions(self, dtype: str) -> int | Tensor:
        is_known = isinstance(self._positions, int)
        return self._positions if is_known else ops.cast(self._positions, dtype)

    def softmax(self, logits: Tensor, parent_axis: int, *, leaky: bool) -> Tensor:
        return ops.reshape(softmax(self._by_sample(logits), 1, leaky=leaky), ops.shape(logits))

    def log_softmax(self, logits: Tensor, parent_axis: int) -> Tensor:
        return ops.reshape(log_softmax(self._by_sample(logits), 1), ops.shape(logits))

    def _by_sample(self, logits: Tensor) -> Tensor:
        _, parents, children = ops.shape(logits)
        return ops.reshape(logits, (-1, self._positions * parents, children))
