import keras
import numpy as np
import pytest

from keras_capsules.metrics import MeanPrecisionAtIoU, MeanSampleIoU, OverallIoU, PrecisionAtIoU

KINDS = [MeanSampleIoU, OverallIoU, PrecisionAtIoU, MeanPrecisionAtIoU]


def masks(*overlaps):
    """True and predicted masks with these intersections and unions."""
    pixels = np.arange(200).reshape(10, 20)
    return tuple(np.array([pixels < each[side] for each in overlaps], "float32") for side in (1, 0))


@pytest.mark.parametrize(
    ("metric", "expected"),
    [
        (MeanSampleIoU(), 0.5),
        (OverallIoU(), 91 / 110),
        (PrecisionAtIoU(0.5), 0.5),
        (PrecisionAtIoU(0.9), 0),
        (MeanPrecisionAtIoU(), 0.4),
    ],
    ids=lambda each: getattr(each, "name", ""),
)
def test_check_values(metric, expected):
    true, predicted = masks((90, 100), (1, 10))
    for shaped in (np.s_[:], np.s_[..., None], np.s_[None], np.s_[None, ..., None]):
        metric.reset_state()
        assert float(metric(true[shaped], predicted[shaped])) == pytest.approx(expected)
    metric.reset_state()
    metric.update_state(true[:1], predicted[:1])
    assert float(metric(true[1:], predicted[1:])) == pytest.approx(expected)


@pytest.mark.parametrize("percent", range(50, 100, 5))
def test_an_iou_that_equals_the_threshold_does_not_pass(percent):
    pairs = masks((percent // 5, 20), (percent, 100), (2 * percent, 200), (2 * percent + 1, 200))
    assert float(PrecisionAtIoU(percent / 100)(*pairs)) == 0.25


def test_two_empty_masks_agree_and_one_half_is_outside():
    true, predicted = np.zeros((1, 2, 2)), np.full((1, 2, 2), 0.5)
    assert [float(kind()(true, predicted)) for kind in KINDS] == [1, 0, 1, 1]


def test_weights_choose_frames_and_clips_pool_theirs():
    true, predicted = (each[None] for each in masks((90, 100), (1, 10), (0, 50)))
    weights = [[1, 1, 0]]
    assert float(MeanSampleIoU()(true, predicted, weights)) == pytest.approx(0.5)
    pooled = MeanSampleIoU(whole_clips=True)
    assert float(pooled(true, predicted, weights)) == pytest.approx(91 / 110)
    assert float(MeanSampleIoU()(true[0], predicted[0], [3, 1, 0])) == pytest.approx(0.7)


@pytest.mark.parametrize("kind", KINDS)
def test_config_round_trip(kind):
    metric = kind(*[0.7] * (kind is PrecisionAtIoU), whole_clips=True)
    copy = keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(metric))
    assert copy.get_config() == metric.get_config()
    assert copy.whole_clips


def test_masks_of_two_shapes_are_refused():
    with pytest.raises(ValueError, match=r"\(2, 4, 5\) and \(2, 5, 4\)"):
        MeanSampleIoU()(np.ones((2, 4, 5)), np.ones((2, 5, 4)))
    with pytest.raises(ValueError, match="`threshold` must be a number from 0 to 1"):
        PrecisionAtIoU(50)
