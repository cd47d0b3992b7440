"""Takes the mean error that rounding a convolution's weights causes out of its bias.

After a ReLU all inputs are positive, so that error does not average out. In a pretrained ResNet it
is the largest source of loss (Nagel and others, "Data-Free Quantization", 2019).
"""

from typing import Any

import numpy as np

from keras_capsules._common.types import Array
from keras_capsules.export._tflite.graph import Op

CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D")
_SAME_PADDING = 0


def mean_shift(op: Op, mean_input: Array, weight_errors: Array) -> Any:
    """Returns how far each output channel's mean moves. `mean_input` is one feature map."""
    rows, columns = (_shares_read(op, axis) for axis in (1, 2))
    taps = np.einsum("ih,jw,hwc->ijc", rows, columns, mean_input, optimize=True)
    if op.name == "DEPTHWISE_CONV_2D":
        multiplier = weight_errors.shape[-1] // taps.shape[-1]
        return (weight_errors[0] * taps.repeat(multiplier, -1)).sum((0, 1))
    groups = taps.shape[-1] // weight_errors.shape[-1]
    by_group = weight_errors.reshape(groups, -1, *weight_errors.shape[1:])
    return np.einsum("goijc,ijgc->go", by_group, taps.reshape(*taps.shape[:2], groups, -1)).ravel()


def _shares_read(op: Op, axis: int) -> Array:
    """Returns, for each tap along one axis, the share of the outputs that read each input."""
    side, taps, outputs = (each.shape[axis] for each in (*op.inputs[:2], op.outputs[0]))
    letter = "HW"[axis - 1]
    stride = getattr(op.options, f"stride{letter}")
    dilation = getattr(op.options, f"dilation{letter}Factor")
    places = dilation * np.arange(taps)[:, None] + stride * np.arange(outputs)
    if op.options.padding == _SAME_PADDING:
        places -= max(places.max() + 1 - side, 0) // 2
    return np.asarray(np.mean(places[..., None] == np.arange(side), 1))
