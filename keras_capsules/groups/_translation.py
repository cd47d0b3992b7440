"""Shifts in any number of dimensions."""

from keras import ops

from keras_capsules._common.arguments import positive_int
from keras_capsules._common.saving import saveable
from keras_capsules._common.types import Config, Tensor
from keras_capsules.groups._group import Group
from keras_capsules.ops._vectors import safe_to_square, split_vectors

_MIN_WEIGHT = 1e-12


@saveable
class Translation(Group):
    """Vectors under addition, with the usual mean and Euclidean distance.

    Where all weights are zero, the mean is the unweighted one.

    Args:
        dim: The number of components.

    Example:
        >>> np.array(kc.groups.Translation(2).mean([[0, 0], [4, 8]], [3, 1]))
        array([1., 2.], dtype=float32)
    """

    def __init__(self, dim: int = 2) -> None:
        self.dim = self.num_parameters = positive_int("dim", dim)

    def compose(self, first: Tensor, second: Tensor) -> Tensor:
        return self._checked(first) + self._checked(second)

    def inverse(self, elements: Tensor) -> Tensor:
        return self._checked(elements) * -1.0

    def mean(self, elements: Tensor, weights: Tensor) -> Tensor:
        elements, weights = self._weighted(elements, weights)
        # With no weight at all, a fixed fallback such as zero would break equivariance.
        is_empty = ops.sum(weights, -2, keepdims=True) < _MIN_WEIGHT
        weights = weights + ops.cast(is_empty, weights.dtype)
        return ops.sum(weights / ops.sum(weights, -2, keepdims=True) * elements, -2)

    def distance(self, first: Tensor, second: Tensor) -> Tensor:
        return split_vectors(self._checked(first) - self._checked(second))[1]

    def from_parameters(self, parameters: Tensor) -> Tensor:
        return self._checked(parameters, self.dim)

    def project(self, values: Tensor) -> Tensor:
        return safe_to_square(self._checked(values))

    def get_config(self) -> Config:
        return {"dim": self.dim}
