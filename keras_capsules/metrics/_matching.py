"""Accuracy when the predicted groups have no names."""

from typing import Any

import numpy as np

from keras_capsules._common.types import Array


def matched_accuracy(labels: Any, clusters: Any) -> float:
    """The accuracy under the best one-to-one matching of clusters to labels.

    Unlike a majority vote, it never gives two clusters the same label.

    Example:
        >>> kc.metrics.matched_accuracy([0, 0, 1, 1], [7, 7, 7, 3])
        0.75
    """
    labels, clusters = _same_shape(1, labels=labels, clusters=clusters)
    return _count_matched(labels, clusters) / len(labels)


def constellation_accuracy(groups: Any, owners: Any, presences: Any) -> float:
    """The share of present points that are rightly assigned, matching each set on its own.

    Args:
        groups: The true shape of each point, `(sets, points)`.
        owners: The predicted one, as from `ConstellationAutoencoder.assign`. -1 is none.
        presences: Points whose entry is 0 do not count.

    Example:
        >>> kc.metrics.constellation_accuracy([[0, 0, 1, 2]], [[2, 2, 0, 0]], [[1, 1, 1, 0]])
        1.0
    """
    groups, owners, presences = _same_shape(2, groups=groups, owners=owners, presences=presences)
    kept = presences > 0
    if not kept.any():
        raise ValueError("`presences` must mark at least one point. Received: only zeros.")
    sets = zip(groups, owners, kept & (owners >= 0), strict=True)
    return sum(_count_matched(true[own], found[own]) for true, found, own in sets) / int(kept.sum())


def best_matching(labels: Array, clusters: Array) -> dict[Any, Any]:
    """Returns a label for as many clusters as can have one of their own."""
    from scipy.optimize import linear_sum_assignment

    (names, rows), (ids, columns) = (np.unique(each, False, True) for each in (labels, clusters))
    table = np.zeros((len(names), len(ids)), int)
    np.add.at(table, (rows, columns), 1)
    rows, columns = linear_sum_assignment(table, maximize=True)
    return dict(zip(ids[columns].tolist(), names[rows].tolist(), strict=True))


def _count_matched(labels: Array, clusters: Array) -> int:
    pairs = best_matching(labels, clusters).items()
    return sum(int(np.sum((clusters == cluster) & (labels == label))) for cluster, label in pairs)


def _same_shape(rank: int, **named: Any) -> list[Array]:
    arrays = [np.asarray(each) for each in named.values()]
    shapes = [each.shape for each in arrays]
    if len(set(shapes)) > 1 or arrays[0].ndim != rank or not arrays[0].size:
        raise ValueError(
            f"{', '.join(f'`{name}`' for name in named)} must have one shape, of rank {rank} and "
            f"not empty. Received: {shapes}. Pass numbers of groups, not one-hot rows."
        )
    return arrays
