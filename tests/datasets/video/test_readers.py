import sys

import keras
import numpy as np
import pytest

import keras_capsules as kc
from keras_capsules.datasets import a2d_sentences, jhmdb_sentences
from tests.models.video.samples import HEIGHT, WIDTH, box, segmenter, write_a2d, write_jhmdb
from tests.support import assert_close

UNSCALED = {"image_size": (HEIGHT, WIDTH), "shuffle": False}


def frame_numbers(x):
    return (x["video"][..., 0].mean((2, 3)) * 255 / 30).round().tolist()


@pytest.mark.parametrize("texts", [".", "text_annotations"])
def test_a2d_pairs_each_sentence_with_its_own_mask_and_frames(tmp_path, texts):
    ((x, y),) = a2d_sentences(write_a2d(tmp_path, texts), **UNSCALED)
    assert x["sentence"].tolist() == ["a man, running", "the red ball", "a man, running"]
    assert frame_numbers(x) == [[0, 0, 0, 1], [0, 0, 0, 1], [2, 3, 4, 5]]
    assert_close(y["mask"][:, 2], np.array([box(0), box(40), box(8)]))
    assert y["label"].tolist() == [0, 2, 0]
    assert y["frame_weight"].tolist() == [[0, 0, 1, 0]] * 3


def test_a2d_repeats_the_last_frame_and_falls_back_on_the_label_of_the_video(tmp_path):
    clips = a2d_sentences(write_a2d(tmp_path), split="test", frames=5, **UNSCALED)
    x, y = clips[0]
    assert frame_numbers(x) == [[5, 6, 7, 7, 7]]
    assert clips.class_names[y["label"][0]] == "dog"


def test_jhmdb_spreads_samples_over_the_frames_that_have_masks(tmp_path):
    ((x, y),) = jhmdb_sentences(write_jhmdb(tmp_path), frames=3, **UNSCALED)
    assert x["sentence"].tolist() == ["a man is running"] * 3
    assert frame_numbers(x) == [[0, 1, 2], [2, 3, 4], [4, 5, 6]]
    assert_close(y["mask"][:, 1], np.array([box(8), box(24), box(40)]))
    assert len(jhmdb_sentences(tmp_path, samples_per_video=None).sentences) == 6


def test_bars_keep_the_aspect_and_can_be_undone(tmp_path):
    clips = jhmdb_sentences(write_jhmdb(tmp_path), image_size=32)
    x, y = clips[0]
    assert np.flatnonzero(x["video"][0, 0, :, 0, 2]).tolist() == list(range(8, 24))
    assert np.argwhere(y["mask"][0, 2])[[0, -1]].tolist() == [[10, 4], [13, 11]]
    pairs = list(clips.at_full_size(y["mask"]))
    assert [each.shape for each in pairs[0]] == [(1, HEIGHT, WIDTH)] * 2
    assert [float(kc.metrics.MeanSampleIoU()(*pair)) for pair in pairs] == [1, 1, 1]
    with pytest.raises(ValueError, match="shuffle=False"):
        jhmdb_sentences(tmp_path, image_size=32, shuffle=True).at_full_size(y["mask"])


def test_shuffling_differs_by_epoch_and_loses_nothing(tmp_path):
    clips = jhmdb_sentences(
        write_jhmdb(tmp_path),
        samples_per_video=None,
        frames=1,
        shuffle=True,
        image_size=(8, 16),
        batch_size=4,
    )
    orders = []
    for _ in range(2):
        orders.append([each for x, _ in clips for each in frame_numbers(x)])
        clips.on_epoch_end()
    assert orders[0] != orders[1]
    assert [sorted(each) for each in orders] == [[[number] for number in range(6)]] * 2


@pytest.mark.release
def test_a_segmenter_trains_on_the_clips(tmp_path):
    clips = a2d_sentences(write_a2d(tmp_path), image_size=8, batch_size=2, workers=2)
    words = keras.layers.TextVectorization()
    words.adapt(clips.sentences)
    model = segmenter(clips.input_shape, len(clips.class_names), vocabulary=words)
    model.compile(metrics=[kc.metrics.MeanSampleIoU()])
    test = a2d_sentences(tmp_path, split="test", image_size=8)
    logs = model.fit(clips, epochs=3, validation_data=test, verbose=0).history
    assert logs["mask_loss"][-1] < logs["mask_loss"][0]
    assert len(logs["val_mean_iou"]) == 3
    assert len(list(test.at_full_size(model.predict(test, verbose=0)))) == 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_tables_may_come_from_windows(tmp_path, encoding):
    expected = a2d_sentences(write_a2d(tmp_path)).sentences
    for path in [*tmp_path.glob("*.txt"), tmp_path / "Release/videoset.csv"]:
        path.write_text(path.read_text() + "\n", encoding, newline="\r\n")
    assert a2d_sentences(tmp_path).sentences == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("Release/videoset.csv", None, "must hold 'Release/videoset.csv'"),
        ("Release/videoset.csv", "a,b,c", "must have 9 fields"),
        ("Release/videoset.csv", "id,label,a,b,c,d,e,f,split", "must have no header"),
        ("Release/clips320H/-0012.mp4", None, "must hold '-0012.mp4'"),
        ("Release/clips320H/-0012.mp4", "text", r"-0012.mp4' is not a video"),
        ("a2d_annotation.txt", "007,1,a dog", "must start with 'video_id,instance_id,query'"),
        ("a2d_annotation.txt", "video_id,instance_id,query\nnew,0,x", "must be in videoset.csv"),
        ("a2d_annotation.txt", "video_id,instance_id,query\n007,a,x", "must be a whole number"),
        ("a2d_annotation.txt", "video_id,instance_id,query\n", "has no sentence"),
        ("a2d_annotation_with_instances/-0012/00005.h5", "text", "00005.h5' is not an HDF5"),
        ("a2d_annotation.txt", 'video_id,instance_id,query\n7,1,"a\n7,2,b', "line 2 opens a quote"),
        ("jhmdb_annotation.txt", "video_id,query\nRun_[1], ", "end in a blank field"),
        ("jhmdb_annotation.txt", "video_id,query\nWalk,x", "none for 'Walk'"),
        ("puppet_mask/run/Run_[1]/puppet_mask.mat", "text", "is not a MATLAB file"),
        ("Rename_Images/run/Run_[1]/00002.png", "text", "00002.png' is not an image"),
    ],
)
def test_a_missing_or_damaged_file_is_named(tmp_path, name, content, message):
    is_a2d = name.startswith(("Release", "a2d"))
    path = (write_a2d if is_a2d else write_jhmdb)(tmp_path) / name
    path.unlink() if content is None else path.write_text(content)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        (a2d_sentences if is_a2d else jhmdb_sentences)(tmp_path)[0]


def test_a_video_without_its_masks_is_not_dropped(tmp_path):
    (write_a2d(tmp_path) / "a2d_annotation_with_instances/007/00008.h5").unlink()
    with pytest.raises(FileNotFoundError, match="007' must hold masks"):
        a2d_sentences(tmp_path, split="test")


def test_the_extra_is_named_when_it_is_missing(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(ImportError, match=r"keras-capsules\[video\]"):
        a2d_sentences(tmp_path)
