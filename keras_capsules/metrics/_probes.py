"""Classifiers that tell how well frozen features separate the classes."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_capsules._common.types import Array
from keras_capsules.metrics._matching import best_matching


@dataclass(frozen=True, eq=False)
class ClusterClassifier:
    """Gives each sample the label of its nearest centre.

    Attributes:
        centers: `(classes, features)`.
        labels: One for each centre.
    """

    centers: Array
    labels: Array

    def predict(self, features: Any) -> Array:
        from sklearn.metrics import pairwise_distances_argmin

        rows = _rows(features)
        if rows.shape[1] != self.centers.shape[1]:
            raise ValueError(
                f"`features` must have {self.centers.shape[1]} values for each sample, as in "
                f"fitting. Received: shape {np.shape(features)}."
            )
        return np.asarray(self.labels[pairwise_distances_argmin(rows, self.centers)])

    def score(self, features: Any, labels: Any) -> float:
        """Returns the accuracy."""
        return float(np.mean(self.predict(features) == _labels(labels, len(features))))


def cluster_and_match(features: Any, labels: Any, *, seed: int = 0) -> ClusterClassifier:
    """Finds as many k-means clusters as there are classes, and names them one to one.

    The labels only name the clusters. Fit on training data, and score on test data.

    Example:
        >>> classifier = kc.metrics.cluster_and_match([[0], [1], [8], [9]], [5, 5, 2, 2])
        >>> classifier.predict([[7], [2]]), classifier.score([[7], [2]], [2, 2])
        (array([2, 5]), 0.5)
    """
    from sklearn.cluster import KMeans

    features, labels = _training_data(features, labels)
    clusters = KMeans(len(np.unique(labels)), n_init=10, random_state=seed).fit(features)
    names = best_matching(labels, clusters.labels_)
    return ClusterClassifier(clusters.cluster_centers_[list(names)], np.array([*names.values()]))


def linear_probe(features: Any, labels: Any) -> Any:
    """Fits one softmax layer to standardised features, and returns the scikit-learn estimator.

    Example:
        >>> kc.metrics.linear_probe([[0], [1], [8], [9]], [5, 5, 2, 2]).score([[7], [2]], [2, 5])
        1.0
    """
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import FunctionTransformer, StandardScaler

    steps = [FunctionTransformer(_rows), StandardScaler(), LogisticRegression(max_iter=2000)]
    return make_pipeline(*steps).fit(*_training_data(features, labels))


def _training_data(features: Any, labels: Any) -> tuple[Array, Array]:
    features = _rows(features)
    labels = _labels(labels, len(features))
    if len(np.unique(labels)) < 2:
        raise ValueError(f"`labels` must hold two classes or more. Received: {np.unique(labels)}.")
    return features, labels


def _rows(features: Any) -> Array:
    array = np.asarray(features)
    if array.ndim < 2 or not array.size or not np.isfinite(array).all():
        received = f"keys {list(features)}" if isinstance(features, dict) else array.shape
        raise ValueError(
            "`features` must be one array of finite numbers, (samples, features), such as what "
            f"`predict` gives. Received: {received}."
        )
    return array.reshape(len(array), -1).astype("float64")


def _labels(labels: Any, count: int) -> Array:
    array = np.asarray(labels)
    if array.shape not in [(count,), (count, 1)]:
        raise ValueError(
            f"`labels` must have one entry for each of the {count} samples. Received: shape "
            f"{array.shape}. For one-hot labels, pass `labels.argmax(1)`."
        )
    return array.reshape(count)
