import keras
import numpy as np
import pytest

from keras_capsules.losses import SpreadLoss

SCORES = np.array([[0.6, 0.5, 0.1]], "float32")


@pytest.mark.parametrize(("margin", "expected"), [(None, 0.01), (0.2, 0.01), (0.9, 0.8)])
@pytest.mark.parametrize("labels", [[0], [[0]], [[1, 0, 0]]])
def test_worked_example(labels, margin, expected):
    assert float(SpreadLoss(margin)(np.array(labels), SCORES)) == pytest.approx(expected, rel=1e-5)


def test_multi_hot_labels_sum_over_pairs_of_a_true_and_a_wrong_class(rng):
    scores, labels = rng.uniform(size=(6, 5)), rng.integers(2, size=(6, 5))
    expected = [
        sum(max(0, 0.7 - (true - wrong)) ** 2 for true in a[t == 1] for wrong in a[t == 0])
        for a, t in zip(scores, labels, strict=True)
    ]
    np.testing.assert_allclose(SpreadLoss(0.7, reduction=None)(labels, scores), expected, atol=1e-5)


def test_a_soft_label_is_not_its_own_rival():
    assert float(SpreadLoss(0.5)(np.array([[0.5, 0.0]]), np.array([[1.0, 0.0]]))) == 0


@pytest.mark.parametrize("margin", [None, 0.4])
def test_config_holds_the_current_margin(margin):
    loss = SpreadLoss(margin, reduction="sum", name="mine")
    loss.margin.assign(0.75)
    copy = keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(loss))
    assert copy.margin.numpy() == 0.75
    assert copy.get_config()["schedule"] == ({} if margin is None else None)
    assert (copy.reduction, copy.name) == ("sum", "mine")


def test_bad_input():
    with pytest.raises(ValueError, match=r"`margin` must be a number from 0 to 1.*margin=2"):
        SpreadLoss(2)
    with pytest.raises(ValueError, match=r"from 0 to 2\. Received: 3 for sample 0"):
        SpreadLoss()(np.array([3]), SCORES)
    with pytest.raises(ValueError, match=r"\(1, 3, 16\).*CapsuleActivation"):
        SpreadLoss()(np.array([0]), np.ones((1, 3, 16)))
