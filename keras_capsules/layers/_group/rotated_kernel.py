"""Convolving with a spline kernel that is rotated differently at each position.

Four taps that lie a quarter turn apart form an orbit of the rotation. They read the kernel's
control points with the same interpolation weights, rotated by the same quarter turns. That is a
circular convolution of length four, which a Fourier transform splits into three frequency bands.
Each band needs only its own part of the kernel, so an orbit takes three eighths of the products.
Pixels are the innermost axis throughout, since all other axes are too short to vectorise.
"""

import math
from dataclasses import dataclass

import numpy as np
from keras import ops

from keras_capsules._common.forms import current_form
from keras_capsules._common.types import Array, Tensor
from keras_capsules.groups._unit_vectors import planar_unit_or_zero, unit_or_zero
from keras_capsules.layers._common.window import Window
from keras_capsules.ops._grouped import times_own_kernel
from keras_capsules.ops._vectors import safe_to_square

# For each band, the signs with which `_band_taps` adds an orbit's four taps.
_TAP_SIGNS = ([[1, 1, 1, 1]], [[1, -1, 1, -1]], [[1, 0, -1, 0], [0, 1, 0, -1]])


@dataclass(frozen=True)
class _Band:
    """`patterns` are `(count, points * points)`, and `kernel` is `(count, filters, taps)`."""

    patterns: Tensor
    kernel: Tensor


def convolve_rotated(features: Tensor, poses: Tensor, kernel: Tensor, side: int) -> Tensor:
    """Returns `(batch, height, width, filters)`; the arguments are `PoseAlignedConv2D`'s."""
    if current_form().file == "int8":
        return _convolve_rounding_twice(features, poses, kernel, side)
    batch, height, width, channels = ops.shape(features)
    points, types, filters = kernel.shape[0], poses.shape[-2], kernel.shape[-1]
    reach = side // 2
    margins = [(0, 0), (0, 0), (reach, reach), (reach, reach)]
    padded = ops.pad(ops.transpose(features, (3, 0, 1, 2)), margins)

    def tap(dx: int, dy: int) -> Tensor:
        start = (0, 0, reach + dy, reach + dx)
        shifted = ops.slice(padded, start, (channels, batch, height, width))
        return ops.reshape(shifted, (channels, -1))

    poses = safe_to_square(ops.reshape(poses, (-1, types, 2)))
    x, y = ops.unstack(ops.transpose(poses, (2, 1, 0)), axis=0)
    # Measure in spacings of the control points, so that the window's corner lands on the last one.
    scale = (points - 1) / 2 / (reach * math.sqrt(2))
    x, y = (ops.reshape(each * scale, (-1,)) for each in planar_unit_or_zero(x, y))
    steps = np.arange(points) - (points - 1) / 2
    places = ops.array(steps[:, None], features.dtype)

    at_centre = np.maximum(0, 1 - abs(steps))
    at_centre = ops.array(np.outer(at_centre, at_centre)[..., None, None], features.dtype)
    outputs = ops.matmul(ops.transpose(ops.sum(kernel * at_centre, (0, 1))), tap(0, 0))
    bands = [_band(kernel, np.array(signs)) for signs in _TAP_SIGNS]
    interpolated = _weigh_taps if 2 * channels < filters // types else _weigh_responses
    for dx, dy in ((dx, dy) for dx in range(1, reach + 1) for dy in range(reach + 1)):
        # With a dynamic batch, the TFLite converter miscompiles a product with zero.
        turned = (x * dy - y * dx, x * dx + y * dy) if dy else (y * -dx, x * dx)
        rows, columns = (ops.relu(1.0 - ops.abs(each - places)) for each in turned)
        by_point = ops.reshape(rows[:, None] * columns, (points * points, -1))
        orbit = _band_taps(tap(dx, dy), tap(-dy, dx), tap(-dx, -dy), tap(dy, -dx))
        for band, taps in zip(bands, orbit, strict=True):
            weights = ops.matmul(band.patterns, by_point)
            # The last size is explicit, since the converter crashes on -1 here.
            weights = ops.reshape(weights, (weights.shape[0], types, 1, ops.shape(taps)[1]))
            outputs = outputs + ops.reshape(interpolated(band.kernel, taps, weights), (filters, -1))
    return ops.reshape(ops.transpose(outputs), (batch, height, width, filters))


def _convolve_rounding_twice(features: Tensor, poses: Tensor, kernel: Tensor, side: int) -> Tensor:
    """Spreads the taps over the control points, and then applies the kernel.

    This takes more products than the bands do, but an int8 file would round each of their sums.
    """
    (points, _, channels, filters), types, taps = kernel.shape, poses.shape[-2], side * side
    # Where each tap lands on the kernel, as a row and a column, is linear in the pose.
    dy, dx = np.indices((side, side)).reshape(2, taps) - side // 2
    scale = (points - 1) / 2 / (side // 2 * math.sqrt(2))
    turns = np.repeat(scale * np.array([[dy, dx], [-dx, dy]])[:, :, None], points, 2)
    places = np.tile(np.repeat(np.arange(points) - (points - 1) / 2, taps), 2)
    units = unit_or_zero(ops.reshape(poses, (-1, 2)))
    distances = ops.matmul(units, turns.reshape(2, -1).astype("float32")) - places.astype("float32")
    rows, columns = ops.split(ops.relu(1.0 - ops.abs(distances)), 2, axis=1)
    weights = ops.reshape(rows, (-1, points, 1, taps)) * ops.reshape(columns, (-1, 1, points, taps))

    patches = Window((side, side), (1, 1), "same", (1, 1)).patches(features)
    spread = ops.matmul(
        ops.reshape(weights, (-1, types * points * points, taps)),
        ops.reshape(patches, (-1, taps, channels)),
    )
    kernel = ops.swapaxes(ops.reshape(kernel, (-1, types, filters // types)), 0, 1)
    outputs = times_own_kernel(ops.reshape(spread, (-1, types, kernel.shape[1])), kernel)
    return ops.reshape(outputs, (-1, *features.shape[1:3], filters))


def _band_taps(first: Tensor, second: Tensor, third: Tensor, fourth: Tensor) -> list[Tensor]:
    one_axis, other_axis = first + third, second + fourth
    slopes = ops.concatenate([first - third, second - fourth])
    return [one_axis + other_axis, one_axis - other_axis, slopes]


def _band(kernel: Tensor, signs: Array) -> _Band:
    """Rewrites the kernel's share in a band as a few patterns over the control points."""
    points, _, channels, filters = kernel.shape
    numbers = np.arange(points * points).reshape(points, points)
    turns = np.eye(points * points)[[np.rot90(numbers, each).ravel() for each in range(4)]]
    shares = np.tensordot(np.linalg.pinv(signs).T, turns, 1)
    # Points that a turn carries into each other give the same row, up to its sign.
    rows = np.tensordot(signs[0], turns, 1)
    patterns = np.array(
        [row for place, row in enumerate(rows) if row[place] and not row[:place].any()]
    )
    amounts = np.reshape(np.linalg.pinv(patterns.T) @ shares, (-1, points * points))
    mixed = ops.matmul(ops.array(amounts, kernel.dtype), ops.reshape(kernel, (points * points, -1)))
    mixed = ops.transpose(ops.reshape(mixed, (len(signs), -1, channels, filters)), (1, 3, 0, 2))
    mixed = ops.reshape(mixed, (len(patterns), filters, -1))
    return _Band(ops.array(patterns, kernel.dtype), mixed)


def _weigh_responses(kernel: Tensor, taps: Tensor, weights: Tensor) -> Tensor:
    """Applies every pattern, and then weights them. Weights are `(count, types, 1, pixels)`."""
    (count, types, _, _), filters = weights.shape, kernel.shape[1]
    responses = ops.matmul(ops.reshape(kernel, (count * filters, -1)), taps)
    return ops.sum(ops.reshape(responses, (count, types, filters // types, -1)) * weights, 0)


def _weigh_taps(kernel: Tensor, taps: Tensor, weights: Tensor) -> Tensor:
    """Weights the taps first, which is less work if many filters share them."""
    types, (count, filters, size) = weights.shape[1], kernel.shape
    spread = ops.reshape(ops.swapaxes(weights, 0, 1) * taps, (types, count * size, -1))
    kernel = ops.reshape(ops.swapaxes(kernel, 0, 1), (types, filters // types, -1))
    return ops.matmul(kernel, spread)
