"""Fits piecewise linear functions."""

import numpy as np

from keras_capsules._common.types import Array

# Vector units and NPUs work on 16 channels at a time, so fewer ramps than that save nothing.
_CHANNELS = 16
# In output levels. Rounding the output adds up to half a level anyway.
_TOLERANCE = 0.5
_NEGLIGIBLE = 0.02


def fit_knots(arguments: Array, values: Array, steps: Array, max_ramps: int) -> tuple[Array, Array]:
    """Returns knots, chosen among `arguments`, and each function's values at them.

    Args:
        arguments: `(points,)`, ascending.
        values: `(functions, points)`. The functions share their knots.
        steps: For each value, the error that changes an output by one integer level.
    """
    places = [0, len(arguments) - 1]
    while True:
        chords = [np.interp(arguments, arguments[places], each[places]) for each in values]
        errors = (np.abs(chords - values) / steps).max(0)
        ramps = len(places) - 1
        # A chord lies on one side of the curve, so the fit below about halves its error.
        is_close = ramps % _CHANNELS == 0 and errors.max() < 2 * _TOLERANCE
        if is_close or ramps == max_ramps or errors.max() < _NEGLIGIBLE:
            break
        places = sorted([*places, int(errors.argmax())])

    knots = arguments[places]
    hats = np.stack([np.interp(arguments, knots, each) for each in np.eye(len(knots))], 1)
    fitted = [
        np.linalg.lstsq(hats / step[:, None], each / step, rcond=None)[0]
        for each, step in zip(values, steps, strict=True)
    ]
    return knots, np.array(fitted)
