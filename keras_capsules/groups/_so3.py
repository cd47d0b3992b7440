"""Rotations of space."""

from keras import ops

from keras_capsules._common.saving import saveable
from keras_capsules._common.types import Tensor
from keras_capsules.groups._unit_vectors import MIN_LENGTH, UnitVectors, shares, unit_or_zero

# Ten squarings equal 1,024 power iterations. Unlike an eigensolver's, their gradient stays finite.
_SQUARINGS = 10


@saveable
class SO3(UnitVectors):
    """Rotations of space, as unit quaternions `(w, x, y, z)`, of which q and -q are the same.

    The parameters are the axis times the angle in radians. The mean is the top eigenvector
    of the sum of weight * q q^T, or zeros, which stand for no pose, if there is no weight.
    The distance is 1 - (p . q)^2.

    Example:
        >>> group = kc.groups.SO3()
        >>> quarter_turn = group.from_parameters([0, 0, np.pi / 2])
        >>> np.array(group.compose(quarter_turn, quarter_turn)).round(4) + 0
        array([0., 0., 0., 1.], dtype=float32)
    """

    dim = 4
    num_parameters = 3

    def compose(self, first: Tensor, second: Tensor) -> Tensor:
        a, b, c, d = ops.split(self._checked(first), 4, -1)
        w, x, y, z = ops.split(self._checked(second), 4, -1)
        product = [
            a * w - b * x - c * y - d * z,
            a * x + b * w + c * z - d * y,
            a * y - b * z + c * w + d * x,
            a * z + b * y - c * x + d * w,
        ]
        return ops.concatenate(product, -1)

    def inverse(self, elements: Tensor) -> Tensor:
        elements = self._checked(elements)
        return elements * ops.array([1, -1, -1, -1], elements.dtype)

    def mean(self, elements: Tensor, weights: Tensor) -> Tensor:
        elements, weights = self._weighted(elements, weights)
        weighted = shares(weights, -2) * elements
        power = ops.matmul(ops.swapaxes(weighted, -1, -2), elements)
        for _ in range(_SQUARINGS):
            # The trace of a symmetric matrix's square is the sum of its squared entries.
            trace = ops.sum(ops.square(ops.stop_gradient(power)), (-2, -1), keepdims=True)
            power = ops.matmul(power, power) / ops.maximum(trace, MIN_LENGTH**2)
        # Start from the element nearest to the result. A fixed start would break equivariance, and
        # a sum of the elements would depend on their signs.
        nearness = ops.sum(ops.matmul(weighted, power) * elements, -1)
        _, nearest = ops.top_k(ops.stop_gradient(nearness), 1)
        is_start = ops.equal(nearest, ops.arange(ops.shape(nearness)[-1], dtype="int32"))
        start = ops.matmul(ops.expand_dims(ops.cast(is_start, elements.dtype), -2), elements)
        return unit_or_zero(ops.sum(power * start, -1))

    def distance(self, first: Tensor, second: Tensor) -> Tensor:
        return 1.0 - ops.square(self._dot(first, second))

    def from_parameters(self, parameters: Tensor) -> Tensor:
        halves = 0.5 * self._checked(parameters, 3)
        angles = ops.sqrt(ops.sum(halves * halves, -1, keepdims=True) + 1e-20)
        return ops.concatenate([ops.cos(angles), halves * (ops.sin(angles) / angles)], -1)
