"""Writes a function in int8 as a sum of ramps, using only 1x1 convolutions and products.

A ramp is flat, rises between two knots, and is flat again, so one clipped convolution computes all
of them. A second convolution adds them up, weighted by how much the function changes along each.
Where the argument is a row's sum, it exists only in the first convolution's 32-bit accumulator, so
its range can be far wider than 8 bits.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from keras_capsules._common.types import Array
from keras_capsules.export._tflite.graph import QuantizationParams, Value, constant, options
from keras_capsules.export._tflite.quantizer.functions import Function
from keras_capsules.export._tflite.quantizer.integer_graph import IntegerGraph
from keras_capsules.export._tflite.quantizer.integer_types import Range
from keras_capsules.export._tflite.quantizer.kernels import RELU_N1_TO_1
from keras_capsules.export._tflite.quantizer.knots import fit_knots

# The square of a small component rounds to zero. So a vector is squared in several copies, clipped
# at these shares of its range, and each ramp reads the finest copy that serves it. The first copy
# holds 16 levels, whose squares 8 bits hold exactly.
_CLIPS = np.array([1 / 8, 1 / 2.83, 1])
_SIGNED_UNIT = QuantizationParams(1 / 127)
_FIT_POINTS = 256
# A gain is split into factors, each of which varies by at most this ratio, to keep it precise.
_MAX_GAIN_RATIO = 8
_MAX_FACTORS = 3
_VECTOR_WIDTH = 16
_LONG_VECTOR, _MIN_PIECE = 64, 4


def add_function(
    graph: IntegerGraph, function: Function, x: Value, output: Value, levels: float = 1
) -> None:
    """`levels` is the error to aim for, in steps of `output`."""
    arguments = _arguments(graph, function, x)
    values = _evaluated(function, _stood_for(function, arguments, x)).clip(
        *graph.type.span(output)
    )[None]
    knots, (fitted,) = fit_knots(
        arguments, values, np.full(values.shape, levels * output.scale), _max_ramps(function, x)
    )
    ramps = _ramps(graph, function, x, knots, output.name)
    graph.reshape(_weighted_sum(graph, ramps, fitted, output.quantization), output)


def add_scaled(graph: IntegerGraph, gain: Function, x: Value, source: Value, output: Value) -> None:
    """Writes `x * gain(source)`, for a gain that is not negative."""
    arguments = _arguments(graph, gain, source)
    largest_x, largest_output = graph.type.span(x).size, graph.type.span(output).size
    # Vectors get the right gain at any length that `x` can hold, and not just the usual ones.
    usual = Range(x.scale**2, math.inf) if gain.is_of_own_length else gain.span
    gains = _evaluated(gain, _stood_for(gain, arguments, source)).clip(0)
    top = _evaluated(gain, arguments.clip(*usual)).max(initial=0)
    top = max(min(top, largest_output / x.scale), output.scale / largest_x)
    gains = gains.clip(0, top)

    # All but the last factor are exactly 1 where the gain is small, and so add no error there.
    # The one that starts to rise first goes first, so that a few levels become many at once.
    ratio = max(top * largest_x / largest_output, 1)
    count = min(max(math.ceil(math.log(ratio, _MAX_GAIN_RATIO)), 1), _MAX_FACTORS)
    cuts = top / ratio ** (np.arange(count) / count)
    factors = [gains.clip(low, high) / low for high, low in itertools.pairwise(cuts)][::-1]
    factors.append(gains.clip(0, cuts[-1]))

    sizes = np.sqrt(arguments).clip(x.scale, largest_x) if gain.is_of_own_length else largest_x
    sizes = np.minimum(sizes, largest_output / gains.clip(top / 1e6))
    others = [np.prod(np.delete(factors, each, 0), 0).clip(top / 1e6) for each in range(count)]
    knots, fitted = fit_knots(
        arguments, np.array(factors), output.scale / sizes / others, _max_ramps(gain, source)
    )
    ramps = _ramps(graph, gain, source, knots, output.name)

    # XNNPACK is slow to broadcast along short rows, so the convolution repeats the gain instead.
    by_row = gain.shape == (*x.shape[:-1], 1) and x.shape[-1] <= 2 * _VECTOR_WIDTH
    width = x.shape[-1] if by_row else 1
    if by_row:
        x = graph.reshape(x, x.like(name=output.name, shape=(*ramps.shape[:3], width)))
    for place, values in enumerate(fitted):
        if place < count - 1:
            levels = math.floor(255 / ratio ** (1 / count))
            quantization = QuantizationParams(1 / levels, -128)
            reach = graph.type.span(output).times(1 / cuts[-1]).joined(graph.type.span(x))
            product = output.like(quantization=graph.type.quantization(reach, x.scale))
        else:
            quantization, product = graph.type.quantization(Range(0, cuts[-1])), output.like()
        factor = _weighted_sum(graph, ramps, values, quantization, width)
        if by_row:
            product.shape = x.shape
        else:
            factor = graph.reshape(factor, factor.like(shape=gain.shape))
        x = graph.add("MUL", [x, factor], product)
    graph.reshape(x, output)


def _arguments(graph: IntegerGraph, function: Function, x: Value) -> Array:
    """Returns the points to fit on. Single values and lengths cover all that `x` can hold."""
    span = graph.type.span(x)
    if function.reduction is None:
        return np.asarray((np.arange(-128, 128) - x.zero_point) * x.scale)
    if function.reduction == "squares":
        longest = span.size * math.sqrt(x.shape[-1])
        return np.append(0, np.geomspace(x.scale, longest, _FIT_POINTS) ** 2)
    usual = function.span.joined(function.span.times(2)).joined(Range(-x.scale, x.scale))
    sums = usual.within(span.times(x.shape[-1]))
    near_zero = np.geomspace(x.scale, max(sums.size, x.scale), _FIT_POINTS // 2)
    points = np.concatenate([-near_zero, [0], near_zero, np.linspace(*sums, _FIT_POINTS // 2)])
    return np.unique(np.round(points.clip(*sums) / x.scale) * x.scale)


def _max_ramps(function: Function, x: Value) -> int:
    """Each ramp has a weight for each term, so long rows get fewer, to keep the file small."""
    return 32 if function.reduction and x.shape[-1] > 128 else 64


def _stood_for(function: Function, arguments: Array, x: Value) -> Array:
    """Returns the real number that each level most likely came from."""
    if function.reduction is not None:
        return arguments
    numbers = arguments.copy()
    at_zero, next_up = np.abs(function(np.array([0, x.scale])))
    if function.span.low > 0 and at_zero > 2 * next_up:
        # Zero never occurs, so its level holds small values, which must not meet the pole.
        numbers[arguments == 0] = x.scale
    for each in function.thresholds:
        if abs(level := np.round(each / x.scale) + x.zero_point + 0.5) < 128:
            numbers[int(level + 127.5)] = each
    return numbers


def _evaluated(function: Function, arguments: Array) -> Array:
    """Outside the function's domain, as for the root of a negative number, takes a near value."""
    values = function(arguments).clip(-1e30, 1e30)
    if not (known := ~np.isnan(values)).any():
        return np.zeros_like(arguments)
    return np.where(known, values, np.interp(arguments, arguments[known], values[known]))


def _ramps(graph: IntegerGraph, function: Function, x: Value, knots: Array, name: str) -> Value:
    """Returns an image with a channel for each ramp, which rises from -1 to 1."""
    middles, half_widths = (knots[1:] + knots[:-1]) / 2, np.diff(knots) / 2
    terms = x.shape[-1] if function.reduction else 1
    if function.reduction == "squares":
        x = _shortened(graph, x, name)
        limits = _CLIPS * graph.type.span(x).size
        rows, copy_of_channel = _squared_copies(graph, x, limits, name)
        # A copy that has clipped is longer than its limit, so every ramp below that is full.
        copies = np.searchsorted(limits**2, knots[1:]).clip(max=len(limits) - 1)
        reads, slopes = copies[:, None] == copy_of_channel, limits[copies] ** 2 / half_widths
    else:
        rows = graph.reshape(x, x.like(name=name, shape=_image_shape(x.shape, terms)))
        reads, slopes = np.ones((len(middles), terms)), 1 / half_widths
    # With even weights, a ramp whose middle lies between two levels still has an exact bias.
    return _convolved(graph, rows, 126 * reads, slopes / 126, -middles / half_widths)


def _shortened(graph: IntegerGraph, x: Value, name: str) -> Value:
    """Replaces a long vector by the lengths of its pieces, which have the same sum of squares.

    Most components of a long vector are so far below its length that their squares round to zero.
    """
    dim = x.shape[-1]
    if dim <= _LONG_VECTOR or (width := _largest_divisor(dim, _LONG_VECTOR // 2)) < _MIN_PIECE:
        return x
    pieces = graph.reshape(x, x.like(name=name, shape=_image_shape(x.shape, width)))
    longest = graph.type.span(x).size * math.sqrt(width)
    lengths = x.like(
        name=name,
        shape=_image_shape((*x.shape[:-1], dim // width), dim // width),
        quantization=graph.type.quantization(Range(0, longest)),
    )
    length = Function(pieces, "squares", Range(0, longest**2), (*pieces.shape[:3], 1), np.sqrt)
    # The pieces use few of their levels, and an error of the fit would be the same in all.
    add_function(graph, length, pieces, lengths, levels=1 / 8)
    return _shortened(graph, lengths, name)


def _squared_copies(graph: IntegerGraph, x: Value, limits: Array, name: str) -> tuple[Value, Array]:
    """Returns the squares of `x / limit`, at most 1, and which limit each channel has."""
    dim = x.shape[-1]
    # Long vectors are copied in pieces, since the kernel grows with the square of its width.
    width = _largest_divisor(dim, _VECTOR_WIDTH)
    pieces = graph.reshape(x, x.like(name=name, shape=_image_shape(x.shape, width)))
    kernel = np.tile(127 * np.eye(width), (len(limits), 1))
    copies = _convolved(graph, pieces, kernel, np.repeat(1 / 127 / limits, width), 0)
    squares = copies.like(quantization=graph.type.quantization(Range(0, 1)))
    graph.add("MUL", [copies, copies], squares)
    rows = squares.like(shape=(*_image_shape(x.shape, dim)[:3], len(limits) * dim))
    copy_of_channel = np.tile(np.repeat(np.arange(len(limits)), width), dim // width)
    return graph.reshape(squares, rows), copy_of_channel


def _weighted_sum(
    graph: IntegerGraph,
    ramps: Value,
    values: Array,
    quantization: QuantizationParams | None,
    width: int = 1,
) -> Value:
    """Takes the function's values at the knots. Writes it to each of `width` channels."""
    output = ramps.like(shape=(*ramps.shape[:3], width), quantization=quantization)
    step = max(np.abs(np.diff(values)).max(), output.scale) / 126
    # Rounding the values, and not their differences, keeps errors from adding up along the ramps.
    rises = np.diff(np.round((values - values[0]) / step))
    middle = values[0] + step * rises.sum() / 2
    return _convolved(graph, ramps, np.tile(rises, (width, 1)), step / 2, middle, output)


def _convolved(
    graph: IntegerGraph,
    x: Value,
    kernel: Array,
    scales: Array | float,
    bias: Array | float,
    output: Value | None = None,
) -> Value:
    """Takes an integer kernel. Without `output`, the result is clipped to the range -1 to 1."""
    settings = options("Conv2D", strideH=1, strideW=1)
    if output is None:
        output = x.like(shape=(*x.shape[:3], len(kernel)), quantization=_SIGNED_UNIT)
        settings.fusedActivationFunction = RELU_N1_TO_1
    bias = np.broadcast_to(np.round(bias / (scales * x.scale)), len(kernel))
    weights = constant(kernel[:, None, None], "int8", QuantizationParams(scales))
    biases = constant(bias.clip(-(2**30), 2**30), "int32", QuantizationParams(scales * x.scale))
    return graph.add("CONV_2D", [x, weights, biases], output, settings)


def _image_shape(shape: Sequence[int], channels: int) -> tuple[int, ...]:
    """Lays out a tensor's values as one image. An NPU needs a batch of 1, and works on rows."""
    if -1 in shape:
        return (1, -1, 1, channels)
    pixels = math.prod(shape) // channels
    width = _largest_divisor(pixels, max(math.isqrt(pixels), 1))
    return (1, pixels // width, width, channels)


def _largest_divisor(number: int, limit: int) -> int:
    return next(each for each in range(limit, 0, -1) if number % each == 0)
