"""Keras metrics for masks and overlapping objects, and scores for learning without labels."""

from keras_capsules.metrics._all_right import AllRightAccuracy
from keras_capsules.metrics._dice import Dice
from keras_capsules.metrics._matching import constellation_accuracy, matched_accuracy
from keras_capsules.metrics._overlap import (
    MeanPrecisionAtIoU,
    MeanSampleIoU,
    OverallIoU,
    PrecisionAtIoU,
)
from keras_capsules.metrics._probes import ClusterClassifier, cluster_and_match, linear_probe

__all__ = [
    "AllRightAccuracy",
    "ClusterClassifier",
    "Dice",
    "MeanPrecisionAtIoU",
    "MeanSampleIoU",
    "OverallIoU",
    "PrecisionAtIoU",
    "cluster_and_match",
    "constellation_accuracy",
    "linear_probe",
    "matched_accuracy",
]
