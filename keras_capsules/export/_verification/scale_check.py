"""Looks for signs that data is not on the scale that the model was trained on.

Comparing with Keras cannot reveal that, since both get the same data.
"""

import warnings
from collections.abc import Iterator

import keras
import numpy as np
from keras import ops

from keras_capsules._common.arguments import spelled
from keras_capsules._common.types import Array
from keras_capsules.export._inputs import Samples
from keras_capsules.export._report import ExportWarning

# Samples of one data set differ in size by less than this. The usual mistakes, such as a factor of
# 255, exceed it.
_SUSPICIOUS_RATIO = 10
_PROBED_SAMPLES = 32


def warn_of_other_scale(model: keras.Model, calibration: Samples, verification: Samples) -> None:
    if sign := next(_signs(model, calibration, verification), None):
        warnings.warn(
            f"{spelled('calibration_data')} seems to be on another scale than the model's input: "
            f"{sign}. It sets the file's ranges, so prepare it exactly as the training data.",
            ExportWarning,
            stacklevel=3,
        )


def sign_of_other_scale(model: keras.Model, x: Array) -> str | None:
    return next(_signs(model, {"": x}, {"": x}), None)


def _signs(model: keras.Model, calibration: Samples, verification: Samples) -> Iterator[str]:
    sizes = {name: np.abs(x).max() for name, x in calibration.items() if x.dtype.kind == "f"}
    for name, size in sizes.items():
        if _differ(size, other := np.abs(verification[name]).max()):
            yield f"it reaches {size:.3g}, and {spelled('verification_data')} {other:.3g}"
    if len(calibration) > 1 or not sizes:
        return
    (size,), (x,) = sizes.values(), calibration.values()
    if size == 0:
        yield "it holds nothing but zeros"
    if (ratio := _against_first_statistics(model, x[:_PROBED_SAMPLES])) is not None:
        if _differ(ratio, 1):
            yield f"the first batch normalisation gets {ratio:.3g} times what it got in training"
    elif (limits := getattr(model, "pixel_range", None)) and _differ(size, np.abs(limits).max()):
        yield f"it reaches {size:.3g}, and the model's `pixel_range` is {tuple(limits)}"


def _against_first_statistics(model: keras.Model, x: Array) -> float | None:
    """Divides the deviation of the first batch normalisation's input by that seen in training."""
    network = getattr(model, "encoder", model)
    layers = getattr(network, "layers", ()) if getattr(network, "inputs", None) else ()
    layer = next(
        (each for each in layers if isinstance(each, keras.layers.BatchNormalization)), None
    )
    if layer is None or not layer.moving_mean.numpy().any() or layer.axis != -1:
        return None
    try:
        features = keras.Model(network.inputs[0], layer.input)(x)
    except (AttributeError, ValueError):  # The layer is shared with another graph.
        return None
    variance = np.var(ops.convert_to_numpy(features).reshape(-1, features.shape[-1]), 0)
    return float(np.sqrt(variance.sum() / (layer.moving_variance.numpy().sum() + 1e-30)))


def _differ(first: float, second: float) -> bool:
    return bool(max(first, second) > _SUSPICIOUS_RATIO * min(first, second))
