"""What a layer or a model tells the exporter about itself."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import keras


@dataclass(frozen=True)
class OutputInfo:
    """What an output means. A class declares it in a method called `_output_info`.

    Attributes:
        kind: `"class_scores"` has a score for each class on the last axis, `"mask"` a probability
            for each pixel, and `"anomaly_score"` one number for each sample.
        class_names: In the order of the scores.
        threshold: The score above which a sample is an anomaly, or one of its classes is present.
    """

    kind: Literal["class_scores", "mask", "anomaly_score", "unknown"] = "unknown"
    class_names: Sequence[Any] | None = None
    threshold: float | None = None


def output_info(layer: keras.Layer | None) -> OutputInfo:
    info: OutputInfo = getattr(layer, "_output_info", OutputInfo)()
    return info


def is_routing_layer(layer: keras.Layer) -> bool:
    """True for a layer that `float_routing=True` keeps in float."""
    return bool(getattr(layer, "_is_routing_layer", False))


def needs_high_precision(layer: keras.Layer) -> bool:
    """True for a layer or a routing that computes variances or angles, which rounding can ruin."""
    return bool(getattr(layer, "_needs_high_precision", False))
