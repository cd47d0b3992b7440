"""Overlapping objects: the generator, the training step and the metric."""

import keras
import numpy as np
import pytest

import keras_capsules as kc
from tests.models.tiny import X, Y, tiny_classifier, weights_after_fit
from tests.support import assert_close

PAIRS = kc.datasets.multi_mnist(X, Y, max_shift=0)


def test_pairs_are_two_whole_objects_of_different_classes():
    labels = np.array([0, 0, 0, 0, 1, 2])
    images = np.ones((6, 3, 5, 2)) * (0.3 + 0.2 * labels[:, None, None, None])
    pairs = kc.datasets.multi_mnist(images, labels, count=600, max_shift=1)
    assert pairs.objects.shape == (600, 2, 5, 7, 2)
    assert {tuple(x) for x in pairs.labels.tolist()} == {
        (0, 1),
        (0, 2),
        (1, 0),
        (1, 2),
        (2, 0),
        (2, 1),
    }
    assert_close(pairs.objects.sum((2, 3, 4)), 30 * (0.3 + 0.2 * pairs.labels), atol=1e-4)
    assert_close(pairs.images, np.minimum(pairs.objects.sum(1), 1))
    corners = (pairs.objects[..., 0] > 0).reshape(600, 2, -1).argmax(-1)
    assert len({tuple(each) for each in corners}) == 81
    assert set(pairs.multi_hot(3).sum(1)) == {2}


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [(X, 0 * Y, "two classes"), (255 * X, Y, "from 0 to 1"), (X, np.eye(3)[Y], "one integer")],
)
def test_generator_refuses(images, labels, message):
    with pytest.raises(ValueError, match=message):
        kc.datasets.multi_mnist(images, labels)


def test_the_loss_scores_each_object_alone_and_metrics_see_both_labels(rng):
    model = tiny_classifier(metrics=[kc.metrics.AllRightAccuracy()])
    scores, weights = np.asarray(model(PAIRS.images)), rng.random(12)
    errors = sum(
        ((model.reconstruct(PAIRS.images, PAIRS.labels[:, at]) - PAIRS.objects[:, at]) ** 2)
        for at in range(2)
    )
    margin = kc.losses.MarginLoss()(PAIRS.multi_hot(3), scores, weights)
    expected = margin + 0.1 * np.mean(weights * errors.sum((1, 2, 3))) + sum(model.losses)
    loss, accuracy = model.evaluate(PAIRS.images, PAIRS.y, sample_weight=weights, verbose=0)
    assert loss == pytest.approx(float(expected), rel=1e-5)
    assert accuracy == pytest.approx(np.mean(scores.argmin(1) == 3 - PAIRS.labels.sum(1)))


@pytest.mark.release
def test_without_a_decoder_the_dict_trains_as_multi_hot_labels():
    by_dict, by_rows = (
        weights_after_fit(tiny_classifier(False), PAIRS.images, y, validation_split=0.25)
        for y in (PAIRS.y, PAIRS.multi_hot(3))
    )
    assert_close(by_dict, by_rows)


@pytest.mark.release
def test_two_replicas_take_the_same_step(two_replicas):
    expected = weights_after_fit(tiny_classifier(), PAIRS.images, PAIRS.y)
    with two_replicas.scope():
        model = tiny_classifier()
    assert_close(weights_after_fit(model, PAIRS.images, PAIRS.y), expected)


@pytest.mark.parametrize(
    ("y", "message"),
    [
        ({"labels": PAIRS.labels}, 'dict of "labels"'),
        ({**PAIRS.y, "objects": PAIRS.images}, 'dict of "labels"'),
        ({**PAIRS.y, "labels": PAIRS.multi_hot(3)}, 'dict of "labels"'),
        ({**PAIRS.y, "labels": PAIRS.labels + 1}, "from 0 to 2"),
    ],
)
def test_a_wrong_dict(y, message):
    with pytest.raises(ValueError, match=message):
        tiny_classifier().fit(PAIRS.images, y)


def test_one_right_or_a_tie_earns_nothing():
    scores = np.array([[0.2, 0.3, 0.1], [0.9, 0.1, 0.8], [0.9, 0.5, 0.5]])
    metric = keras.saving.deserialize_keras_object(
        keras.saving.serialize_keras_object(kc.metrics.AllRightAccuracy())
    )
    assert float(metric(np.array([[1, 1, 0]] * 3), scores, np.array([1, 2, 5]))) == 1 / 8
    assert float(kc.metrics.AllRightAccuracy()([1, 0, 2], scores)) == pytest.approx(2 / 3)


@pytest.mark.parametrize(("shape", "classes"), [((28, 28, 1), 10), ((36, 50, 3), 2)])
def test_the_cnn_has_the_capsule_networks_size(shape, classes):
    capsules, cnn = (x(shape, classes) for x in (kc.models.compact_capsnet, kc.models.compact_cnn))
    assert cnn.count_params() == pytest.approx(capsules.count_params(), rel=0.01)
