"""Reads A2D Sentences."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from keras_capsules._common.arguments import one_of
from keras_capsules._common.types import Array
from keras_capsules.datasets._video.files import (
    existing,
    numbered_files,
    read_table,
    read_video_frames,
    reading,
    video_decoder,
)
from keras_capsules.datasets._video.sentence_clips import Sample, SentenceClips

ACTORS = ("adult", "baby", "ball", "bird", "car", "cat", "dog")
_SPLITS = {"train": "0", "test": "1"}
_SENTENCES = "a2d_annotation.txt"
# The published file has one such row, which matches no mask.
_STRAY_INSTANCE = "1 (copy)"
_ANNOTATION = "an HDF5 file with a 'reMask' for each 'instance'"


def a2d_sentences(
    folder: str | os.PathLike[str],
    *,
    split: str = "train",
    frames: int = 4,
    image_size: int | Sequence[int] = 224,
    batch_size: int = 8,
    shuffle: bool | None = None,
    seed: int = 0,
    workers: int = 1,
) -> SentenceClips:
    """Opens A2D Sentences, by Gavrilyuk, Ghodrati, Li and Snoek, on the A2D of Xu et al.

    It needs the `video` extra. It is tested on small files of this layout, not on the real set.

    Args:
        folder: Holds `Release/videoset.csv` and `Release/clips320H/`. Beside `Release`, or in
            `text_annotations/` there, stand `a2d_annotation.txt`, `a2d_missed_videos.txt` and
            `a2d_annotation_with_instances/`.
        split: `"train"` or `"test"`.
        frames: The length of a clip.
        image_size: Its height and width.
        batch_size: The last batch may be short.
        shuffle: None shuffles the training split, anew for each epoch.
        seed: For shuffling.
        workers: How many threads decode.

    Returns:
        One sample for each sentence and each labelled frame that shows its actor.
    """
    one_of("split", split, _SPLITS)
    video_decoder()
    root = Path(folder).expanduser()
    videos = _read_videos(existing(root, "Release/videoset.csv"))
    clips = existing(root, "Release/clips320H", "Release/CLIPS320")
    texts = existing(root, _SENTENCES, f"text_annotations/{_SENTENCES}").parent
    annotations = existing(texts, "a2d_annotation_with_instances")
    samples: list[Sample] = []
    for video, sentences in _read_sentences(texts).items():
        if video not in videos:
            raise ValueError(
                f"Each video of '{texts / _SENTENCES}' must be in videoset.csv. Received: "
                f"{video!r}. Add it there, or to a2d_missed_videos.txt."
            )
        label, own_split = videos[video]
        if own_split == _SPLITS[split]:
            if not (files := numbered_files(existing(annotations, video), ".h5")):
                raise FileNotFoundError(
                    f"'{annotations / video}' must hold masks, such as 00001.h5. Received: none. "
                    "Unpack the archive again, or add the video to a2d_missed_videos.txt."
                )
            samples += _samples(existing(clips, f"{video}.mp4"), files, sentences, label)
    if not samples:
        raise ValueError(f"'{root}' has no sentence with a labelled frame in the {split} split.")
    return SentenceClips(
        samples,
        ACTORS,
        frames=frames,
        image_size=image_size,
        batch_size=batch_size,
        shuffle=split == "train" if shuffle is None else shuffle,
        seed=seed,
        workers=workers,
    )


def _read_videos(path: Path) -> Mapping[str, tuple[int, str]]:
    videos = {}
    for name, label, *_, split in read_table(path, 9):
        if not label.isdecimal() or split not in _SPLITS.values():
            raise ValueError(
                f"'{path}' must have no header, a number as each row's second field, and 0 or 1 "
                f"as its last. Received: {label!r} and {split!r}, for {name!r}."
            )
        videos[name] = int(label), split
    return videos


def _read_sentences(texts: Path) -> Mapping[str, list[tuple[int, str]]]:
    missed = {name for (name,) in read_table(existing(texts, "a2d_missed_videos.txt"), 1)}
    sentences = defaultdict(list)
    path = texts / _SENTENCES
    for video, instance, query in read_table(path, 3, ("video_id", "instance_id", "query")):
        if video in missed or instance == _STRAY_INSTANCE:
            continue
        if not instance.isdecimal():
            raise ValueError(
                f"Each instance_id of '{path}' must be a whole number. Received: {instance!r}, "
                f"for {video!r}."
            )
        sentences[video].append((int(instance), query.lower()))
    return sentences


def _samples(
    clip: Path, files: Sequence[Path], sentences: Sequence[tuple[int, str]], video_label: int
) -> Iterator[Sample]:
    import h5py

    for path in files:
        with reading(path, _ANNOTATION), h5py.File(path) as file:
            instances = [int(each) for each in np.ravel(file["instance"])]
            labels = np.ravel(file.get("id", [video_label] * len(instances)))
            # A label is ten times the actor, from 1, plus the action.
            actors = [int(labels[place]) // 10 - 1 for place in range(len(instances))]
            if not set(actors) <= set(range(len(ACTORS))):
                raise ValueError(f"its labels, {labels}, must be from 10 to 79")
        for instance, sentence in sentences:
            if instance in instances:
                place = instances.index(instance)
                readers = partial(read_video_frames, clip), partial(_read_mask, path, place)
                yield Sample(sentence, actors[place], int(path.stem) - 1, *readers)


def _read_mask(path: Path, place: int) -> Array:
    import h5py

    with reading(path, _ANNOTATION), h5py.File(path) as file:
        # Stored by columns, and without the first axis if there is one instance.
        return np.asarray(np.array(file["reMask"], ndmin=3)[place].T > 0)
