"""The class losses and Dice, on a grid."""

import keras
import numpy as np
import pytest

import keras_capsules as kc
from keras_capsules.losses._class_loss import Crossentropy
from tests.support import assert_close, tf, to_numpy

losses = pytest.mark.parametrize("new", [kc.losses.MarginLoss, kc.losses.SpreadLoss, Crossentropy])


@losses
@pytest.mark.parametrize("grid", [(5,), (2, 2), (3, 2, 4)])
def test_each_pixel_costs_what_a_sample_would(new, grid, rng):
    scores, masks = rng.random((2, *grid, 3), "float32"), rng.integers(3, size=(2, *grid))
    expected = to_numpy(new(reduction=None)(masks.ravel(), scores.reshape(-1, 3)))
    for form in (masks, masks[..., None], np.eye(3)[masks]):
        assert_close(new(reduction=None)(form, scores), expected.reshape(masks.shape))
    assert float(new()(masks, scores)) == pytest.approx(expected.mean())


@losses
@pytest.mark.parametrize("void", [255, -1, 2])
def test_weights_and_void_pixels(new, void, rng):
    scores, masks = rng.random((1, 2, 2, 3), "float32"), np.array([[[0, 1], [void, 1]]])
    plain = to_numpy(new(reduction=None)(np.where(masks == void, 0, masks), scores))
    loss = new(class_weight={1: 3, 0: 0.5, 2: 9}, ignore_class=void, reduction=None)
    loss = keras.losses.deserialize(keras.losses.serialize(loss))
    for form in (masks, masks[..., None] == np.arange(3)):
        assert_close(loss(form, scores), plain * [[[0.5, 3], [0, 3]]])


def test_a_weight_for_each_image_is_not_taken_for_one_for_each_column(rng):
    scores, masks = rng.random((2, 2, 2, 3), "float32"), rng.integers(3, size=(2, 2, 2))
    loss = kc.losses.MarginLoss(reduction=None)
    expected = to_numpy(loss(masks, scores)) * np.reshape([2, 0], (2, 1, 1))
    assert_close(loss(masks, scores, np.array([2.0, 0])), expected)


def test_a_lone_class_is_present_or_absent():
    scores, masks = np.array([[[0.8], [0.3], [0.5]]], "float32"), np.array([[1, 0, 255]])
    options = {"class_weight": [1, 2], "ignore_class": 255, "reduction": None}
    assert_close(kc.losses.MarginLoss(**options)(masks, scores), np.array([[0.02, 0.02, 0]]))
    assert_close(Crossentropy(**options)(masks, scores), -np.log([[0.64, 0.7, 1]]))


def test_wrong_masks_and_weights_are_named():
    scores = np.full((2, 2, 2, 3), 0.5)
    masks = np.zeros((2, 2, 2), int)
    with pytest.raises(ValueError, match=r"masks of class numbers, \(batch, 2, 2\)"):
        kc.losses.MarginLoss()(masks[:, :1], scores)
    with pytest.raises(ValueError, match="each of the 3 classes"):
        kc.losses.MarginLoss(class_weight=[1, 2])(masks, scores)
    masks[1, 0, 1] = 255
    with pytest.raises(ValueError, match=r"255 in sample 1 at \(0, 1\).*`ignore_class`"):
        kc.losses.MarginLoss()(masks, scores)


def test_capsules_do_not_pass_for_a_sequence_of_scores(rng):
    capsules, one_hot = rng.standard_normal((2, 3, 4)), np.eye(3)[:2]
    with pytest.raises(ValueError, match="CapsuleActivation"):
        kc.losses.MarginLoss()(one_hot, capsules)
    with pytest.raises(tf.errors.InvalidArgumentError, match="CapsuleActivation"):
        tf.function(kc.losses.MarginLoss())(one_hot, capsules)


# On JAX, the IoU of Keras asks for int64.
@pytest.mark.filterwarnings("ignore:Explicitly requested dtype")
def test_dice_follows_from_the_iou_of_keras(rng):
    scores, masks = rng.random((4, 6, 6, 3), "float32"), rng.choice([0, 1, 2, 255], (4, 6, 6))
    dice = kc.metrics.Dice(3, [1], ignore_class=255)
    dice = keras.metrics.deserialize(keras.metrics.serialize(dice))
    dice.update_state(masks[:1], scores[:1])
    dice.update_state(masks[1:], scores[1:])
    iou = float(keras.metrics.IoU(3, [1], ignore_class=255, sparse_y_pred=False)(masks, scores))
    assert float(dice.result()) == pytest.approx(2 * iou / (1 + iou), abs=1e-5)


def test_dice_of_absent_classes():
    background = np.array([[[0.9, 0.1, 0], [0.8, 0.2, 0]]])
    assert float(kc.metrics.Dice(3, [1])(np.array([[0, 0]]), background)) == 1
    assert float(kc.metrics.Dice(3)(np.array([[0, 1]]), background)) == pytest.approx(1 / 3)
