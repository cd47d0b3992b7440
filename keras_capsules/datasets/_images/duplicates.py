"""Finds the images that show the same thing, so that a split can keep them together."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from keras_capsules._common.types import Array
from keras_capsules.datasets._images.image_files import ImageFiles, chosen_rows
from keras_capsules.datasets._images.pixels import resized

_THUMBNAIL = (12, 12)
_IMAGES_AT_ONCE = 64
_NEIGHBOURS = 10
# Copies correlate at least this well. A fixed camera makes all its images alike, and then the
# next value serves.
_CORRELATIONS = (0.97, 0.995, 0.9999)
_MIN_FRAMES = 3
# One group may be this share of the images, although a smaller one was asked for.
_LARGEST_SPLIT = 0.25


def rows_to_set_aside(
    x: Any, rows: Array, share: float, seed: int, *, by_folder: bool = False
) -> Array:
    """Chooses whole groups among `rows`, until they come nearest to `share` of them.

    With `by_folder`, the files of a numbered folder, such as patient7, make a group too.
    """
    if not (wanted := min(round(share * len(rows)), len(rows) - 1)):
        return rows[:0]
    groups = _groups(chosen_rows(x, rows), max(2 * wanted, _LARGEST_SPLIT * len(rows)), by_folder)
    sizes, chosen = np.bincount(groups), []
    order = np.random.default_rng(seed).permutation(len(sizes))
    for group in order:
        if sizes[group] < 2 * wanted:
            chosen.append(group)
            wanted -= sizes[group]
    return np.asarray(rows[np.isin(groups, chosen or [order[sizes[order].argmin()]])])


def _groups(x: Any, most_aside: float, by_folder: bool) -> Array:
    """Numbers the groups, as coarsely as still allows a split. Whole days of photos do not."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components
    from sklearn.neighbors import NearestNeighbors

    search = NearestNeighbors(n_neighbors=min(_NEIGHBOURS, len(x) - 1), algorithm="brute")
    distances, neighbours = search.fit(_thumbnails(x)).kneighbors()
    paths = x.paths if isinstance(x, ImageFiles) else []
    frames = np.array([*_frame_pairs(paths), *(_folder_pairs(paths) if by_folder else [])], int)
    for series in (frames.reshape(-1, 2), np.empty((0, 2), int)):
        for correlation in _CORRELATIONS:
            # Between unit vectors, the squared distance is 2 - 2 * correlation.
            images, ranks = np.nonzero(distances**2 < 2 - 2 * correlation)
            pairs = np.concatenate([np.stack([images, neighbours[images, ranks]], 1), series])
            links = coo_array((np.ones(len(pairs)), tuple(pairs.T)), (len(x), len(x)))
            groups = connected_components(links, directed=False)[1]
            sizes = np.bincount(groups)
            if sizes.max() <= len(x) / 2 and sizes.min() <= most_aside:
                return np.asarray(groups)
    return np.arange(len(x))


def _thumbnails(x: Any) -> Array:
    """Returns small grey images as unit vectors, which size, lighting and JPEG hardly change."""
    batches = (x[at : at + _IMAGES_AT_ONCE] for at in range(0, len(x), _IMAGES_AT_ONCE))
    small = np.concatenate([resized(each.mean(-1, keepdims=True), _THUMBNAIL) for each in batches])
    small = small.reshape(len(x), -1)
    small -= small.mean(1, keepdims=True)
    return np.asarray(small / np.linalg.norm(small, axis=1, keepdims=True).clip(1e-6))


def _frame_pairs(paths: Sequence[Path]) -> Iterator[tuple[int, int]]:
    """Links the frames of a numbered clip, such as clip7_000, clip7_001 and clip7_002."""
    clips = defaultdict(list)
    for row, path in enumerate(paths):
        if match := re.fullmatch(r"(.*\d\D+)(\d+)", path.stem):
            clips[path.parent, match[1]].append((int(match[2]), row))
    for frames in clips.values():
        numbers, rows = zip(*sorted(frames), strict=True)
        steps = Counter(np.diff(numbers).tolist())
        # Frames are evenly spaced, unlike times of day or serial numbers.
        if len(rows) >= _MIN_FRAMES and max(steps.values()) > steps.total() / 2:
            yield from ((rows[0], row) for row in rows[1:])


def _folder_pairs(paths: Sequence[Path]) -> Iterator[tuple[int, int]]:
    top = os.path.commonpath([each.parent for each in paths])
    firsts: dict[Path, int] = {}
    for row, path in enumerate(paths):
        if re.search(r"\d", str(path.parent.relative_to(top))):
            yield firsts.setdefault(path.parent, row), row
