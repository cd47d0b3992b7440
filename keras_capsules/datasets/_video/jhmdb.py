"""Reads J-HMDB Sentences."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from keras_capsules._common.arguments import positive_int
from keras_capsules._common.types import Array
from keras_capsules.datasets._video.a2d import ACTORS
from keras_capsules.datasets._video.files import (
    existing,
    numbered_files,
    read_image_frames,
    read_table,
    reading,
)
from keras_capsules.datasets._video.sentence_clips import Sample, SentenceClips


def jhmdb_sentences(
    folder: str | os.PathLike[str],
    *,
    samples_per_video: int | None = 3,
    frames: int = 4,
    image_size: int | Sequence[int] = 224,
    batch_size: int = 8,
    shuffle: bool = False,
    seed: int = 0,
    workers: int = 1,
) -> SentenceClips:
    """Opens J-HMDB Sentences, by Gavrilyuk, Ghodrati, Li and Snoek, on the set of Jhuang et al.

    It serves as a test for models of A2D, so it has that set's classes, and every label is
    "adult". It is tested on small files of this layout, not on the real set. The remaining
    arguments are those of `a2d_sentences`.

    Args:
        folder: Holds `jhmdb_annotation.txt`, `Rename_Images/` and `puppet_mask/`.
        samples_per_video: How many labelled frames to take, evenly spread. None takes all.
    """
    if samples_per_video is not None:
        positive_int("samples_per_video", samples_per_video)
    root = Path(folder).expanduser()
    table = existing(root, "jhmdb_annotation.txt")
    videos = {each.name: each for each in existing(root, "Rename_Images").glob("*/*")}
    samples = []
    for video, query in read_table(table, 2, ("video_id", "query")):
        if not (images := numbered_files(videos[video], ".png") if video in videos else []):
            raise FileNotFoundError(
                f"Each video of '{table}' must have PNG frames in Rename_Images/<class>/<video>/. "
                f"Received: none for {video!r}."
            )
        masks = existing(root, f"puppet_mask/{videos[video].parent.name}/{video}/puppet_mask.mat")
        labelled = min(len(images), len(_read_masks(masks)))
        count = min(samples_per_video or labelled, labelled)
        for frame in ((2 * each + 1) * labelled // (2 * count) for each in range(count)):
            readers = partial(read_image_frames, images), partial(_read_mask, masks, frame)
            samples.append(Sample(query.lower(), ACTORS.index("adult"), frame, *readers))
    if not samples:
        raise ValueError(f"'{table}' has no sentence with a labelled frame.")
    return SentenceClips(
        samples,
        ACTORS,
        frames=frames,
        image_size=image_size,
        batch_size=batch_size,
        shuffle=shuffle,
        seed=seed,
        workers=workers,
    )


def _read_masks(path: Path) -> Array:
    from scipy.io import loadmat

    with reading(path, "a MATLAB file with a 'part_mask'"):
        return np.moveaxis(np.atleast_3d(loadmat(path)["part_mask"]), 2, 0)


def _read_mask(path: Path, frame: int) -> Array:
    return np.asarray(_read_masks(path)[frame] > 0)
