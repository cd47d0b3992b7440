"""Finds the runs of ops that compute a function of one number, and fuses each into one op.

The squash's factor, sqrt(t + epsilon) / (1 + t), is such a function of a vector's squared length t.
Rounded to 8 bits after each op, it would be useless, and NPUs lack the root and the division
anyway. Once fused, it can be evaluated here in float, and `piecewise` writes an approximation.
The search knows nothing of capsules, so it also finds a user's own squash or normalisation.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from keras_capsules._common.types import Array
from keras_capsules.export._tflite.graph import Graph, Op, Value, constant, new_op, reshape
from keras_capsules.export._tflite.quantizer import kernels
from keras_capsules.export._tflite.quantizer.calibration import ObservedRanges
from keras_capsules.export._tflite.quantizer.integer_types import Range

# The names of the fused ops, whose options are a `Function`. The first reads the function's source.
# The second reads a tensor and the source, and multiplies that tensor by the function.
FUNCTION, SCALED = "function", "scaled"

# Every runtime has these in int8, so a run of them alone stays as it is.
_PORTABLE: dict[str, Callable[..., Any]] = {
    "ADD": np.add,
    "SUB": np.subtract,
    "MUL": np.multiply,
    "MAXIMUM": np.maximum,
    "MINIMUM": np.minimum,
    "ABS": np.abs,
    "RELU": lambda x: x.clip(0),
    "RELU6": lambda x: x.clip(0, 6),
    "LOGISTIC": lambda x: 1 / (1 + np.exp(-x)),
    "TANH": np.tanh,
    "SELECT_V2": lambda mask, first, second: np.where(mask > 0.5, first, second),
    **{name: kernels.LOOKUP_FUNCTIONS[name] for name in ("ELU", "HARD_SWISH")},
}
_FORMULAS: dict[str, Callable[..., Any]] = {
    **_PORTABLE,
    **kernels.LOOKUP_FUNCTIONS,
    "DIV": np.divide,
    "SQRT": np.sqrt,
    "RSQRT": lambda x: 1 / np.sqrt(x),
    "EXP": np.exp,
    "LOG": np.log,
    "POW": np.power,
    "EQUAL": np.equal,
    "NOT_EQUAL": np.not_equal,
    "GREATER": np.greater,
    "GREATER_EQUAL": np.greater_equal,
    "LESS": np.less,
    "LESS_EQUAL": np.less_equal,
}
# A fused sum needs a weight for each term and ramp, so a longer one stays a SUM.
_MAX_FUSED_TERMS = 1024


@dataclass(frozen=True)
class Function:
    """A function of each value of a tensor, or of each row's sum or sum of squares.

    Attributes:
        span: The range of the argument in calibration.
        shape: That of the results.
        is_portable: True if the ops that compute it can stay.
        is_of_own_length: True for a gain that multiplies the vectors whose length it reads.
        limit: Where the components of those vectors may be clipped.
        thresholds: The numbers that the argument itself is compared with.
    """

    source: Value
    reduction: Literal["sum", "squares"] | None
    span: Range
    shape: tuple[int, ...]
    formula: Callable[[Array], Any] = np.positive
    is_portable: bool = True
    is_of_own_length: bool = False
    limit: float = math.inf
    thresholds: tuple[float, ...] = ()

    def __call__(self, arguments: Array) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(self.formula(arguments), "float64")

    def has_argument_of(self, other: "Function") -> bool:
        return (self.source, self.reduction) == (other.source, other.reduction)


def with_fused_functions(
    graph: Graph, observed: ObservedRanges, stays_float: Collection[Op]
) -> Graph:
    search = _Search(observed)
    return graph.rewritten(lambda op: [op] if op in stays_float else search.fused(op))


class _Search:
    """Takes a graph's ops in order, and remembers what each tensor is a function of."""

    def __init__(self, observed: ObservedRanges) -> None:
        self._observed = observed
        self._functions: dict[Value, Function] = {}
        # The converter moves reshapes freely, so the tables below know each tensor by its origin.
        self._origins: dict[Value, Value] = {}
        self._squared: dict[Value, Value] = {}
        self._products: dict[Value, tuple[Value, Function]] = {}
        # For the source of a sum of squares, the tensor that it is a rearrangement of.
        self._vectors: dict[Value, Value] = {}

    def fused(self, op: Op) -> list[Op]:
        if len(op.outputs) != 1 or not op.outputs[0].is_float:
            return [op]
        x, result = op.inputs[0], op.outputs[0]
        if op.name in kernels.RESHAPING and x.data is None:
            self._functions[result] = replace(self._function_of(x), shape=result.shape)
            self._origins[result] = self._origin(x)
            return [op]
        if op.name in ("SUM", "MEAN"):
            return [*self._note_sum(op), op]
        is_square = op.name == "MUL" and x.shape == op.inputs[1].shape and not _activation(op)
        if is_square and self._origin(x) is self._origin(op.inputs[1]):
            self._squared[result] = self._origin(x)
        if function := self._composed(op):
            self._functions[result] = function
            fused = Op(FUNCTION, [function.source], [result], function)
            return [op if function.is_portable else fused]
        return self._scaled(op) or [op]

    def _origin(self, x: Value) -> Value:
        return self._origins.get(x, x)

    def _function_of(self, x: Value) -> Function:
        return self._functions.get(x) or Function(x, None, self._observed[x], x.shape)

    def _composed(self, op: Op) -> Function | None:
        """Returns the op's result as a function, if all its operands are functions of one thing."""
        computed = [each for each in op.inputs if each is not None and each.number is None]
        shape = op.outputs[0].shape
        if op.name not in _FORMULAS or not computed:
            return None
        if not all(x.is_float and x.data is None and x.shape == shape for x in computed):
            return None
        if op.name == "DIV" and (span := self._observed[op.inputs[1]]).low < 0 < span.high:
            # No ramps can follow a quotient across its pole, so this is left to be refused.
            return None
        parts = {each: self._function_of(each) for each in computed}
        first, *others = parts.values()
        if not all(map(first.has_argument_of, others)):
            return None

        def formula(arguments: Array) -> Any:
            found = {each: part(arguments) for each, part in parts.items()}
            results = _FORMULAS[op.name](*(found.get(each, each.number) for each in op.inputs))
            return np.clip(results, *bounds) if (bounds := _activation(op)) else results

        # `operators` writes the exponential of a softmax with an ELU.
        is_elu = op.name == "EXP" and 0.5 < self._observed[op.outputs[0]].high <= 1
        is_portable = is_elu or op.name in _PORTABLE
        is_portable &= all(each.is_portable for each in parts.values())
        thresholds = [each for part in parts.values() for each in part.thresholds]
        if op.name in kernels.COMPARING and first.formula is np.positive:
            thresholds += [each.number for each in op.inputs if each not in parts]
        return replace(
            first,
            shape=shape,
            formula=formula,
            is_portable=is_portable,
            thresholds=tuple(set(thresholds)),
        )

    def _note_sum(self, op: Op) -> list[Op]:
        """Notes a sum over one axis as a function. Returns the ops that arrange its source."""
        (x, axes), (result,) = op.inputs, op.outputs
        if axes.data is None or axes.data.size != 1 or x.data is not None:
            return []
        axis, base = axes.data.item() % len(x.shape), self._squared.get(self._origin(x))
        terms, is_last = x.shape[axis], axis == len(x.shape) - 1
        if not 1 < terms <= _MAX_FUSED_TERMS or not (is_last or base):
            return []
        divisor = terms if op.name == "MEAN" else 1
        span = self._observed[result].times(divisor)
        function = Function(x, "sum", span, result.shape, lambda sums: sums / divisor)
        if base is None:
            self._functions[result] = function
            return []

        vectors, gain = self._products.get(base, (base, None))
        if gain and gain.is_of_own_length and is_last and vectors.shape[-1] == terms:
            # The length of a squashed vector follows from its length before, without rounding.
            self._functions[result] = replace(
                gain, shape=result.shape, formula=lambda sums: sums * gain(sums) ** 2 / divisor
            )
            return []
        moves = [reshape(base, rows := base.like(shape=x.shape))]
        if not is_last:
            order = [*range(axis), *range(axis + 1, len(x.shape)), axis]
            moved = rows.like(shape=tuple(x.shape[each] for each in order))
            moves.append(new_op("TRANSPOSE", [rows, constant(order, "int32")], moved))
        self._observed.update({each.outputs[0]: self._observed[base] for each in moves})
        self._vectors[moves[-1].outputs[0]] = base
        self._functions[result] = replace(
            function, source=moves[-1].outputs[0], reduction="squares"
        )
        return moves

    def _scaled(self, op: Op) -> list[Op] | None:
        """Fuses a quotient, or a product with a function, whose factor can span a wide range."""
        if op.name not in ("MUL", "DIV") or not op.inputs[0].is_float:
            return None
        x, factor = op.inputs
        if op.name == "MUL" and self._function_of(factor).is_portable:
            x, factor = factor, x
        gain, (result,) = self._function_of(factor), op.outputs
        if factor.data is not None or self._observed[factor].low < 0:
            return None
        if op.name == "DIV":
            divisor = gain
            gain = replace(gain, formula=lambda each: 1 / divisor(each), is_portable=False)
        elif gain.is_portable or x.shape != result.shape or x.data is not None:
            return None
        earlier_x, earlier = self._products.get(self._origin(x), (x, None))
        if earlier and earlier.has_argument_of(gain) and earlier_x.shape == x.shape:
            # A squash is often written in two steps, as a new length times a direction.
            x, later = earlier_x, gain
            gain = replace(later, formula=lambda each: earlier(each) * later(each))
        gain = replace(gain, is_of_own_length=self._vectors.get(gain.source) is self._origin(x))
        if not _activation(op) and gain.shape[-1:] == (1,) and x.shape == result.shape:
            self._products[result] = (x, gain)
        ops = [Op(SCALED, [x, gain.source], [result], gain)]
        for name, bound in zip(("MAXIMUM", "MINIMUM"), _activation(op) or (), strict=False):
            if math.isfinite(bound):
                ops[-1].outputs = inputs = [result.like()]
                ops.append(new_op(name, [*inputs, number := constant(bound)], result))
                self._observed[inputs[0]] = self._observed[result]
                self._observed[number] = Range(bound, bound)
        return ops


def _activation(op: Op) -> tuple[float, float] | None:
    return kernels.ACTIVATIONS.get(getattr(op.options, "fusedActivationFunction", 0))
