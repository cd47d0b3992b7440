"""Measuring a detector by hiding one class from it."""

from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import numpy as np

from keras_capsules._common.arguments import invalid
from keras_capsules.datasets import Dataset
from keras_capsules.datasets._dataset import SPLITS
from keras_capsules.datasets._images.image_files import chosen_rows


@dataclass(frozen=True, eq=False)
class HeldOut:
    """A data set in which one class plays the anomaly.

    Attributes:
        normal: The other classes, numbered from 0. No split has the held-out one.
        anomalies: The held-out class's test images.
    """

    normal: Dataset
    anomalies: Any = field(repr=False)


def hold_out(data: Dataset, anomaly: int | str) -> HeldOut:
    """Removes a class, given by its number or its name.

    Example:
        >>> held = kc.anomaly.hold_out(kc.datasets.load("digits"), 3)
        >>> "".join(held.normal.class_names), len(held.anomalies)
        ('012456789', 37)
    """
    names = list(data.class_names)
    if isinstance(anomaly, str) and anomaly in names:
        label = names.index(anomaly)
    elif isinstance(anomaly, Integral) and anomaly in range(len(names)):
        label = int(anomaly)
        if str(label) in names and names[label] != str(label):
            fix = f"Pass the name '{label}' or '{names[label]}'."
            raise invalid("anomaly", "a name, where classes are named by other numbers", label, fix)
    else:
        raise invalid("anomaly", f"a class number below {len(names)}, or in {names[:10]}", anomaly)
    del names[label]
    splits = {}
    for split in SPLITS:
        if (y := getattr(data, f"y_{split}")) is not None:
            splits[f"x_{split}"] = chosen_rows(getattr(data, f"x_{split}"), y != label)
            splits[f"y_{split}"] = (y - (y > label))[y != label]
    normal = Dataset(data.name, tuple(names), **splits)
    return HeldOut(normal, chosen_rows(data.x_test, data.y_test == label))


def auc(normal_scores: Any, anomaly_scores: Any) -> float:
    """Returns the chance that an anomaly scores above a normal sample, with ties as half.

    This is the exact area under the ROC curve. `keras.metrics.AUC` needs scores in 0..1.

    Example:
        >>> kc.anomaly.auc([0.1, 0.5], [0.5, 0.9])
        0.875
    """
    from sklearn.metrics import roc_auc_score

    for name, scores in {"normal_scores": normal_scores, "anomaly_scores": anomaly_scores}.items():
        if np.ndim(scores) != 1 or not len(scores):
            raise ValueError(
                f"`{name}` must be one score for each sample, at least one. Received: shape "
                f"{np.shape(scores)}."
            )
    is_anomaly = np.repeat([False, True], [len(normal_scores), len(anomaly_scores)])
    return float(roc_auc_score(is_anomaly, np.concatenate([normal_scores, anomaly_scores])))
