"""Affine maps of the plane, as the six numbers of their top two rows.

Written entry by entry, since batches of 3x3 products are far slower.
"""

import math

from keras import ops

from keras_capsules._common.types import Tensor

_MIN_SCALE = 0.01
_SHARPNESS = 5.0


def affine_map(raw: Tensor, *, similarity: bool = False) -> Tensor:
    """Turns any `(..., 6)` into maps that have an inverse.

    The six stand for two scales, an angle, a shear and a shift. A similarity has one scale and
    no shear.
    """
    width, height, turns, shear, x, y = ops.unstack(raw, axis=-1)
    width = ops.sigmoid(width) + _MIN_SCALE
    angle = turns * (2 * math.pi)
    cos, sin = ops.cos(angle), ops.sin(angle)
    x, y = ops.tanh(x * _SHARPNESS), ops.tanh(y * _SHARPNESS)
    a, b = width * cos, width * sin
    if similarity:
        return ops.stack([a, -b, x, b, a, y], -1)
    height, shear = ops.sigmoid(height) + _MIN_SCALE, ops.tanh(shear * _SHARPNESS)
    c, d = height * sin, height * cos
    return ops.stack([a + shear * c, shear * d - b, x, c, d, y], -1)


def compose(outer: Tensor, inner: Tensor) -> Tensor:
    """Returns the maps that apply `inner` and then `outer`."""
    a, b, x, c, d, y = ops.unstack(outer, axis=-1)
    e, f, u, g, h, v = ops.unstack(inner, axis=-1)
    top = [a * e + b * g, a * f + b * h, a * u + b * v + x]
    bottom = [c * e + d * g, c * f + d * h, c * u + d * v + y]
    return ops.stack([*top, *bottom], -1)


def invert(maps: Tensor) -> Tensor:
    """A singular map, which `affine_map` never gives, gets a large but finite inverse."""
    a, b, x, c, d, y = ops.unstack(maps, axis=-1)
    determinant = a * d - b * c
    scale = 1.0 / ops.where(ops.abs(determinant) < 1e-8, 1e-8, determinant)
    rows = ops.stack([d, -b, b * y - d * x, -c, a, c * x - a * y], -1)
    return rows * ops.expand_dims(scale, -1)
