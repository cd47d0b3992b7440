import numpy as np
import pytest
from scipy import ndimage

from keras_capsules.datasets import MovingShapes, moving_shapes

COLORS = {(1, 0, 0): "red", (0, 1, 0): "green", (0, 0, 1): "blue", (1, 1, 0): "yellow"}
SHAPES = {64: "square", 69: "circle", 61: "triangle"}
STEPS = {(0, -2): "left", (0, 2): "right", (-2, 0): "up", (2, 0): "down"}
FILLERS = {"the", "one", "moving"}


def seen_traits(video, mask):
    """Reads an actor's traits off the pixels."""
    step = np.argwhere(mask[1])[0] - np.argwhere(mask[0])[0]
    color = tuple(video[mask][0].round().astype(int))
    return {COLORS[color], SHAPES[mask[0].sum()], STEPS[tuple(step)]}


@pytest.mark.parametrize("split", ["train", "test"])
def test_a_sentence_fits_its_actor_and_not_the_other(split):
    clips = moving_shapes(200, split=split)
    for index, (video, mask) in enumerate(zip(clips.videos, clips.masks, strict=True)):
        own, other = seen_traits(video, mask), seen_traits(video, video.any(-1) & ~mask)
        words, others = (
            set(each[index].split()) for each in (clips.sentences, clips.other_sentences)
        )
        assert words | others <= set(clips.vocabulary)
        assert [words - FILLERS <= each for each in (own, other)] == [True, False]
        assert [others - FILLERS <= each for each in (own, other)] == [False, True]
        assert MovingShapes.class_names[clips.labels[index]] in own
        assert clips.shares_shape[index] == bool(own & other & set(SHAPES.values()))
    assert 0.4 < clips.shares_shape.mean() < 0.65


def test_some_clips_differ_in_motion_alone():
    clips = moving_shapes(200)
    one_color = [len(np.unique(each.reshape(-1, 3), axis=0)) == 2 for each in clips.videos[:, 0]]
    assert 0.1 < np.mean(clips.shares_shape & one_color) < 0.4


def test_only_the_test_split_has_the_held_out_pairs():
    def has_pair(sentence):
        pairs = ["red triangle", "blue circle", "square up", "green left"]
        return any(set(pair.split()) <= set(sentence.split()) for pair in pairs)

    train, test = (moving_shapes(500, split=split) for split in ("train", "test"))
    assert not any(map(has_pair, [*train.sentences, *train.other_sentences]))
    assert test.is_held_out.tolist() == list(map(has_pair, test.sentences))
    assert test.is_held_out.mean() > 0.05


def test_more_actors_stay_apart():
    clips = moving_shapes(10, actors=4, frames=3, size=48)
    counts = {ndimage.label(frame.any(-1))[1] for video in clips.videos for frame in video}
    assert counts == {4}


def test_the_seed_decides():
    first, again, other = (moving_shapes(5, seed=seed).videos for seed in (1, 1, 2))
    assert (np.array_equal(first, again), np.array_equal(first, other)) == (True, False)


@pytest.mark.parametrize(
    "options", [{"size": 12}, {"frames": 1}, {"actors": 1}, {"split": "val"}], ids=str
)
def test_wrong_settings_are_named(options):
    with pytest.raises(ValueError, match=f"`{next(iter(options))}` must be"):
        moving_shapes(3, **options)
