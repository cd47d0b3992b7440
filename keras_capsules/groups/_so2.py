"""Rotations of the plane."""

from keras import ops

from keras_capsules._common.saving import saveable
from keras_capsules._common.types import Tensor
from keras_capsules.groups._unit_vectors import UnitVectors, shares, unit_or_zero


@saveable
class SO2(UnitVectors):
    """Rotations of the plane, as `(cos, sin)`. The parameter is the angle in radians.

    The mean is the direction of the weighted sum, or `(0, 0)`, which stands for no pose,
    if the elements cancel or have next to no weight. The
    distance is (1 - cos(angle between)) / 2.

    Example:
        >>> group = kc.groups.SO2()
        >>> poses = group.from_parameters(np.radians([[179.0], [-179.0]]))
        >>> np.array(group.mean(poses, [1, 1])).round(4)
        array([-1.,  0.])
    """

    dim = 2
    num_parameters = 1

    def compose(self, first: Tensor, second: Tensor) -> Tensor:
        (a, b), (c, d) = (ops.split(self._checked(each), 2, -1) for each in (first, second))
        return ops.concatenate([a * c - b * d, a * d + b * c], -1)

    def inverse(self, elements: Tensor) -> Tensor:
        elements = self._checked(elements)
        return elements * ops.array([1, -1], elements.dtype)

    def mean(self, elements: Tensor, weights: Tensor) -> Tensor:
        elements, weights = self._weighted(elements, weights)
        return unit_or_zero(ops.sum(shares(weights, -2) * elements, -2))

    def distance(self, first: Tensor, second: Tensor) -> Tensor:
        return 0.5 - 0.5 * self._dot(first, second)

    def from_parameters(self, parameters: Tensor) -> Tensor:
        angles = self._checked(parameters, 1)
        return ops.concatenate([ops.cos(angles), ops.sin(angles)], -1)
