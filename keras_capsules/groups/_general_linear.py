"""Invertible matrices."""

from keras import ops

from keras_capsules._common.arguments import positive_int
from keras_capsules._common.saving import saveable
from keras_capsules._common.types import Config, Tensor
from keras_capsules.groups._group import Group
from keras_capsules.groups._unit_vectors import MIN_LENGTH, shares, unit_or_zero
from keras_capsules.ops._precision import dtype_of
from keras_capsules.ops._vectors import safe_to_square, split_vectors

# With six, the exponential of a matrix of norm 1 is right to four digits. More add rounding error.
_SQUARINGS = 6
# The inverse of a matrix whose entries are all smaller could overflow in a gradient.
_MIN_SCALE = 1e-6


@saveable
class GeneralLinear(Group):
    """Invertible n x n matrices, row by row: any turn, mirroring, stretch and shear.

    The parameters are a matrix whose exponential is the element. The mean is the weighted
    average of the entries, and the distance from p to q is the Frobenius norm of p^-1 q - I.

    A singular matrix stands for no pose. Its inverse is zeros, its distance to anything is
    10,000, and its similarity is zero. A matrix counts as singular if a column is nearer to
    the span of the earlier ones than 1e-4 times its largest entry.

    Args:
        n: The side of a matrix. An element has `n * n` values.

    Example:
        >>> shear = [1, 2, 0, 1]
        >>> np.array(kc.groups.GeneralLinear(2).inverse(shear)).round(4) + 0
        array([ 1., -2.,  0.,  1.], dtype=float32)
    """

    def __init__(self, n: int) -> None:
        self.n = positive_int("n", n)
        self.dim = self.num_parameters = self.n**2

    def compose(self, first: Tensor, second: Tensor) -> Tensor:
        return _flat(ops.matmul(self._matrices(first), self._matrices(second)))

    def inverse(self, elements: Tensor) -> Tensor:
        return _flat(_inverted(self._matrices(elements))[0])

    def mean(self, elements: Tensor, weights: Tensor) -> Tensor:
        elements, weights = self._weighted(elements, weights)
        return ops.sum(shares(weights, -2) * elements, -2)

    def distance(self, first: Tensor, second: Tensor) -> Tensor:
        distances, is_regular = self._distance_if_regular(first, second)
        return distances + (1.0 - is_regular) / MIN_LENGTH

    def similarity(self, first: Tensor, second: Tensor) -> Tensor:
        distances, is_regular = self._distance_if_regular(first, second)
        return is_regular / (1.0 + distances)

    def from_parameters(self, parameters: Tensor) -> Tensor:
        step = self._matrices(self._checked(parameters, self.dim)) * 0.5**_SQUARINGS
        # The identity is added last, or rounding would lose the digits of a small step.
        change = step + 0.5 * ops.matmul(step, step)
        for _ in range(_SQUARINGS):
            change = 2.0 * change + ops.matmul(change, change)
        return _flat(change + ops.eye(self.n, dtype=dtype_of(change)))

    def project(self, values: Tensor) -> Tensor:
        return safe_to_square(self._checked(values))

    def get_config(self) -> Config:
        return {"n": self.n}

    def _distance_if_regular(self, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        first, second = self._matrices(first), self._matrices(second)
        inverses, is_regular = _inverted(first)
        # Unlike p^-1 q - I, this is exactly zero for equal matrices.
        return split_vectors(_flat(ops.matmul(inverses, second - first)))[1], is_regular

    def _matrices(self, elements: Tensor) -> Tensor:
        elements = self._checked(elements)
        return ops.reshape(elements, (*ops.shape(elements)[:-1], self.n, self.n))


def _flat(matrices: Tensor) -> Tensor:
    return ops.reshape(matrices, (*ops.shape(matrices)[:-2], matrices.shape[-1] ** 2))


def _inverted(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the inverses, with zeros for a singular matrix, and 1 or 0 for whether it is regular.

    This is modified Gram-Schmidt with back substitution. `ops.inv` has no TFLite op, and on
    TensorFlow it raises an error for a singular matrix.
    """
    n, dtype = matrices.shape[-1], dtype_of(matrices)
    largest = ops.max(ops.abs(ops.stop_gradient(matrices)), (-2, -1), keepdims=True, initial=0)
    scale = 1.0 / ops.maximum(largest, _MIN_SCALE)
    # The identity stands to the right of each matrix, as in Gaussian elimination.
    margins = [(0, 0)] * (len(matrices.shape) - 1) + [(0, n)]
    remainder = ops.pad(matrices * scale, margins) + ops.eye(n, 2 * n, n, dtype=dtype)
    rows = []
    for column in range(n):
        direction = ops.expand_dims(unit_or_zero(remainder[..., column]), -1)
        rows.append(ops.sum(direction * remainder, -2))
        remainder = remainder - direction * ops.expand_dims(rows[-1], -2)

    pivots = [row[..., place : place + 1] for place, row in enumerate(rows)]
    is_regular = ops.cast(ops.min(ops.concatenate(pivots, -1), -1) > MIN_LENGTH, dtype)
    regular = ops.expand_dims(is_regular, -1)
    solved: dict[int, Tensor] = {}
    for place, row in reversed(list(enumerate(rows))):
        known = sum(row[..., later : later + 1] * each for later, each in solved.items())
        solved[place] = (row[..., n:] - known) * (regular / (pivots[place] + (1.0 - regular)))
    return ops.stack([solved[place] for place in range(n)], -2) * scale, is_regular
