"""A SIMD vector type for Numba, with arithmetic, and views of arrays as such vectors.

The lanes of a vector are rows of the batch, so a kernel reads as if it routed one sample. Four
consecutive components of a pose make a *quad*, which is four independent registers.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numba
from llvmlite import binding, ir
from numba import types
from numba.extending import models, overload, register_model

# A value of the type `Vectors`, or an array of them. Both exist only in compiled code.
Vector: TypeAlias = Any
View: TypeAlias = Any


def _native_lanes() -> int:
    features = numba.config.CPU_FEATURES
    if features is None:
        # NEON has four lanes, and LLVM cannot list the features of every Arm processor.
        is_x86 = binding.get_process_triple().startswith("x86")
        features = binding.get_host_cpu_features().flatten() if is_x86 else ""
    return 16 if "+avx512f" in features else 8 if "+avx" in features else 4


LANES = _native_lanes()
QUAD = 4
intrinsic: Callable[..., Callable[..., Any]] = numba.extending.intrinsic
_FLOAT, _INT = ir.FloatType(), ir.IntType(32)


class Vectors(types.Type):
    """`count` vectors of `lanes` floats. In arithmetic, a size of 1 broadcasts as in NumPy."""

    def __init__(self, count: int, lanes: int = LANES) -> None:
        self.count, self.lanes = count, lanes
        super().__init__(f"Vectors({count}, {lanes})")


@register_model(Vectors)
class _VectorsModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vectors) -> None:
        super().__init__(manager, kind, ir.ArrayType(ir.VectorType(_FLOAT, kind.lanes), kind.count))


def _shuffled(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_INT, len(lanes))(lanes))


def _unpacked(context: Any, builder: Any, value: Any, kind: Any, like: Vectors) -> list[Any]:
    """Broadcasts a number or `Vectors`, and returns one LLVM vector for each of `like`'s."""
    if isinstance(kind, Vectors):
        parts = [builder.extract_value(value, each) for each in range(kind.count)]
    else:
        number = context.cast(builder, value, kind, types.float32)
        parts = [builder.insert_element(ir.VectorType(_FLOAT, 1)(None), number, _INT(0))]
    if parts[0].type.count != like.lanes:
        parts = [_shuffled(builder, each, each, [0] * like.lanes) for each in parts]
    return parts * (like.count // len(parts))


def _packed(builder: Any, parts: list[Any]) -> Any:
    value = ir.ArrayType(parts[0].type, len(parts))(None)
    for index, part in enumerate(parts):
        value = builder.insert_value(value, part, index)
    return value


def _elementwise(emit: Callable[..., Any], *kinds: Any) -> Any:
    """Types and generates a function that is `emit(builder, *vectors)` for each vector."""
    given = [each for each in kinds if isinstance(each, Vectors)]
    result = Vectors(max(each.count for each in given), max(each.lanes for each in given))

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        pairs = zip(values, kinds, strict=True)
        operands = [_unpacked(context, builder, *each, result) for each in pairs]
        return _packed(builder, [emit(builder, *each) for each in zip(*operands, strict=True)])

    return result(*kinds), generate


def _define_operator(name: str, instruction: str) -> None:
    def emit(builder: Any, left: Any, right: Any) -> Any:
        # Products fuse with sums. Nothing else is reordered, so NaN and infinity keep their rules.
        return getattr(builder, instruction)(left, right, flags=["contract"])

    apply = intrinsic(lambda _, left, right: _elementwise(emit, left, right))

    def implement(left: Any, right: Any) -> Any:
        is_ours = isinstance(left, Vectors) or isinstance(right, Vectors)
        return (lambda left, right: apply(left, right)) if is_ours else None

    for each in (name, f"i{name}"):
        overload(getattr(operator, each), strict=False)(implement)


for _names in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define_operator(*_names)


@intrinsic
def maximum(_: Any, left: Any, right: Any) -> Any:
    return _elementwise(lambda ir, a, b: ir.select(ir.fcmp_ordered(">", a, b), a, b), left, right)


@intrinsic
def sqrt(_: Any, x: Any) -> Any:
    def emit(builder: Any, x: Any) -> Any:
        name, kind = f"llvm.sqrt.v{x.type.count}f32", ir.FunctionType(x.type, [x.type])
        function = builder.module.globals.get(name) or ir.Function(builder.module, kind, name)
        return builder.call(function, [x])

    return _elementwise(emit, x)


# Smaller results are zero. Their products could be subnormal, which is slow on some processors.
_MIN_EXPONENT = -50.0
# Adding this rounds a float to an integer, which then stands in the lowest bits of the sum.
_ROUNDER = 1.5 * 2**23
# Two parts of ln 2, of which the first has so few bits that its multiples are exact.
_LN_2 = (355 / 512, math.log(2) - 355 / 512)


@intrinsic
def exp(_: Any, x: Any) -> Any:
    """Computes 2^n e^r for x = n ln 2 + r <= 0, with a Taylor polynomial for the small r."""

    def emit(builder: Any, x: Any) -> Any:
        def multiply_add(a: Any, b: Any, c: Any) -> Any:
            return builder.fadd(builder.fmul(a, b, flags=["contract"]), c, flags=["contract"])

        floats, ints = x.type, ir.VectorType(_INT, x.type.count)
        shifted = multiply_add(x, floats(1 / math.log(2)), floats(_ROUNDER))
        n, r = builder.fsub(shifted, floats(_ROUNDER)), x
        for part in _LN_2:
            r = multiply_add(n, floats(-part), r)
        series = floats(1 / math.factorial(7))
        for power in reversed(range(7)):
            series = multiply_add(series, r, floats(1 / math.factorial(power)))
        exponent = builder.shl(builder.add(builder.bitcast(shifted, ints), ints(127)), ints(23))
        result = builder.fmul(series, builder.bitcast(exponent, floats))
        is_tiny = builder.fcmp_ordered("<", x, floats(_MIN_EXPONENT))
        return builder.select(is_tiny, floats(0.0), result)

    return _elementwise(emit, x)


@intrinsic(prefer_literal=True)
def zeros(_: Any, count: Any) -> Any:
    result = Vectors(count.literal_value)
    return result(count), lambda context, *_: context.get_constant_null(result)


@intrinsic
def split(_: Any, x: Any) -> Any:
    """Cuts a quad into a tuple of its four vectors."""
    result = types.UniTuple(Vectors(1, x.lanes), QUAD)

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        parts = _unpacked(context, builder, values[0], x, x)
        return context.make_tuple(builder, result, [_packed(builder, [each]) for each in parts])

    return result(x), generate


@intrinsic
def join(_: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """Undoes `split`."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return _packed(builder, [builder.extract_value(each, 0) for each in values])

    return Vectors(QUAD, a.lanes)(a, b, c, d), generate


@intrinsic
def sum_lanes(_: Any, quad: Any) -> Any:
    """Adds up the lanes of each of a quad's vectors, and returns one vector of four."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        def merged(a: Any, b: Any, first: list[int], second: list[int], lanes: int) -> Any:
            # Both shuffles stay inside groups of four lanes, where processors are fastest at it.
            picks = (
                [at + x % QUAD + x // QUAD * LANES for at in range(0, lanes, QUAD) for x in each]
                for each in (first, second)
            )
            return builder.fadd(*(_shuffled(builder, a, b, each) for each in picks))

        a, b, c, d = _unpacked(context, builder, values[0], quad, quad)
        pairs = (merged(*each, [0, 4, 1, 5], [2, 6, 3, 7], LANES) for each in ((a, b), (c, d)))
        sums = merged(next(pairs), next(pairs), [0, 1, 4, 5], [2, 3, 6, 7], LANES)
        while (half := sums.type.count // 2) >= QUAD:
            halves = (_shuffled(builder, sums, sums, [*range(at, at + half)]) for at in (0, half))
            sums = builder.fadd(*halves)
        return _packed(builder, [sums])

    return Vectors(1, QUAD)(quad), generate


def _view(array: Any, item: Vectors, sizes: Any, *, has_lanes: bool) -> Any:
    """Types and generates a view that owns nothing, so that slicing it counts no references.

    `sizes` are those of the view's last axes, as constants that let LLVM unroll loops and fold
    addresses. A zero leaves that size to the array.
    """
    if array.layout != "C" or array.dtype != types.float32:
        return None
    result = types.Array(item, array.ndim - has_lanes, "C", aligned=False)

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        source = context.make_array(array)(context, builder, values[0])
        view = context.make_array(result)(context, builder)
        *shape, last = (builder.extract_value(source.shape, axis) for axis in range(result.ndim))
        shape.append(builder.udiv(last, last.type(item.count if has_lanes else QUAD)))
        for axis in range(-len(sizes or ()), 0):
            size = builder.extract_value(values[1], len(sizes) + axis)
            is_given = builder.icmp_signed(">", size, size.type(0))
            shape[axis] = builder.select(is_given, size, shape[axis])
        strides = [last.type(4 * item.count * item.lanes)]
        for size in reversed(shape[1:]):
            strides.insert(0, builder.mul(strides[0], size))
        data = builder.bitcast(source.data, view.data.type)
        context.populate_array(
            view, data=data, shape=shape, strides=strides, itemsize=strides[-1], meminfo=None
        )
        return view._getvalue()

    return result(array) if sizes is None else result(array, sizes), generate


@intrinsic
def vectors(_: Any, array: Any) -> Any:
    """Views `(..., LANES)` as `(...)` vectors."""
    return _view(array, Vectors(1), None, has_lanes=True)


@intrinsic
def quads(_: Any, array: Any, sizes: Any) -> Any:
    """Views `(..., 4 n, LANES)` as `(..., n)` quads."""
    return _view(array, Vectors(QUAD), sizes, has_lanes=True)


@intrinsic
def weight_quads(_: Any, array: Any, sizes: Any) -> Any:
    """Views `(..., 4 n)` weights, which are the same for all lanes, as `(..., n)` quads."""
    return _view(array, Vectors(QUAD, 1), sizes, has_lanes=False)


@intrinsic
def fours(_: Any, array: Any, sizes: Any) -> Any:
    """Views `(..., 4 n)` as `(..., n)` vectors of four lanes, such as `sum_lanes` gives."""
    return _view(array, Vectors(1, QUAD), sizes, has_lanes=False)
