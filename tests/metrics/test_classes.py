import numpy as np
import pytest

import keras_capsules as kc


def test_matching_is_one_to_one():
    labels, clusters = [0] * 9 + [1], [0] * 5 + [1] * 5
    assert kc.metrics.matched_accuracy(labels, clusters) == 0.6


def test_constellations_are_matched_one_by_one_and_keep_every_owner():
    groups = [[0, 0, 1, 1], [0, 0, 1, 2], [0, 1, 2, 2]]
    owners = [[2, 2, 0, 0], [0, 0, 0, 1], [0, 0, 0, 0]]
    presences = [[1, 1, 1, 1], [1, 1, 1, 0], [0, 0, 0, 0]]
    assert kc.metrics.constellation_accuracy(groups, owners, presences) == 6 / 7
    assert kc.metrics.constellation_accuracy([[0, 1]], [[-1, 0]], [[1, 1]]) == 0.5


@pytest.mark.parametrize("fit", [kc.metrics.cluster_and_match, kc.metrics.linear_probe])
def test_classifiers_keep_what_they_fitted_on_training_data(rng, fit):
    names, numbers = np.array(["cat", "dog", "eel"]), np.arange(60) % 3
    train, test = np.eye(3)[numbers][..., None] + 0.1 * rng.normal(size=(2, 60, 3, 1))
    classifier = fit(train, names[numbers])
    assert classifier.score(test, names[numbers]) == 1
    assert classifier.score(test, names[numbers - 1]) == 0


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (kc.metrics.matched_accuracy, ([0, 1], [0]), "one shape"),
        (kc.metrics.constellation_accuracy, ([[0]], [[0]], [[0]]), "at least one point"),
        (kc.metrics.cluster_and_match, (np.eye(3), np.eye(3)), "argmax"),
        (kc.metrics.cluster_and_match, (np.eye(3), [1, 1, 1]), "two classes"),
        (kc.metrics.linear_probe, ({"object_pose": 0}, [0, 1]), "keys .'object_pose'"),
        (kc.metrics.linear_probe, ([[np.nan], [0]], [0, 1]), "finite"),
    ],
)
def test_bad_input(function, arguments, message):
    with pytest.raises(ValueError, match=message):
        function(*arguments)
