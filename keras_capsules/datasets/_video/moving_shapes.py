"""Generates clips of moving shapes, and sentences that pick one of them."""

import itertools
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from keras_capsules._common.arguments import invalid, one_of, positive_int
from keras_capsules._common.types import Array

_SHAPES = ("square", "circle", "triangle")
_COLORS = {
    "red": (1, 0.1, 0.1),
    "green": (0.1, 1, 0.1),
    "blue": (0.2, 0.3, 1),
    "yellow": (1, 1, 0.1),
}
_STEPS = {"left": (0, -1), "right": (0, 1), "up": (-1, 0), "down": (1, 0)}
_TRAITS = (tuple(_COLORS), _SHAPES, tuple(_STEPS))
# How often another actor shares each trait of the named one, so that any trait can be the deciding
# one.
_COPY_RATES = (0.4, 0.4, 0.2)
_HELD_OUT = ({"red", "triangle"}, {"blue", "circle"}, {"square", "up"}, {"green", "left"})
_PIXELS_PER_FRAME = 2
_PLACING_TRIES = 20_000

_ROWS, _COLUMNS = np.mgrid[-5:6, -5:6]
# The shapes have about the same area, so that size does not give the shape away.
_STAMPS = {
    "square": (abs(_ROWS + 0.5) < 4) & (abs(_COLUMNS + 0.5) < 4),
    "circle": _ROWS**2 + _COLUMNS**2 < 4.5**2,
    "triangle": 2 * abs(_COLUMNS) <= _ROWS + 5,
}
_SIDE = len(_ROWS)

Actor = tuple[str, ...]


@dataclass(frozen=True, eq=False)
class MovingShapes:
    """Data for a `VisualTextualSegmenter`, as in `model.fit(clips.x, clips.y)`.

    Attributes:
        videos: `(count, frames, size, size, 3)`, from 0 to 1.
        sentences: `(count,)` strings, each of which fits just one actor of its clip.
        masks: `(count, frames, size, size)` booleans, for that actor.
        labels: `(count,)`, its shape's place in `class_names`.
        other_sentences: Each picks another actor of the clip.
        shares_shape: Whether another actor has the same shape.
        is_held_out: Whether the sentence has a pair of words that no training sentence has.
    """

    videos: Array
    sentences: Array
    masks: Array
    labels: Array
    other_sentences: Array
    shares_shape: Array
    is_held_out: Array

    class_names: ClassVar[tuple[str, ...]] = _SHAPES
    vocabulary: ClassVar[tuple[str, ...]] = ("the", "one", "moving", *itertools.chain(*_TRAITS))

    @property
    def x(self) -> dict[str, Array]:
        return {"video": self.videos, "sentence": self.sentences}

    @property
    def y(self) -> dict[str, Array]:
        return {"mask": self.masks, "label": self.labels}


def moving_shapes(
    count: int,
    *,
    split: str = "train",
    frames: int = 4,
    size: int = 32,
    actors: int = 2,
    seed: int = 0,
) -> MovingShapes:
    """Draws squares, circles and triangles in four colours that move without touching.

    A sentence, such as "the red one" or "the square moving left", names one to three traits of
    an actor, and enough to tell it from the others. Often only the direction does.

    Args:
        count: The number of clips.
        split: `"train"` or `"test"`. Only test sentences may join red with triangle, blue with
            circle, square with up, or green with left. The splits also draw different clips.
        frames: At least 2. Actors move two pixels in each.
        size: The height and width. Actors are 8 to 11 pixels wide.
        actors: How many in each clip. More than two need a larger `size`.
        seed: Give each epoch its own.

    Example:
        >>> clips = kc.datasets.moving_shapes(5)
        >>> clips.videos.shape, clips.masks.shape
        ((5, 4, 32, 32, 3), (5, 4, 32, 32))
    """
    is_test = one_of("split", split, ("train", "test")) == "test"
    for name, value in {"frames": frames, "actors": actors}.items():
        if positive_int(name, value) < 2:
            raise invalid(name, "at least 2", value)
    shape = (positive_int("count", count), frames, positive_int("size", size), size)
    videos, masks = np.zeros((*shape, 3), "float32"), np.zeros(shape, bool)
    rng = np.random.default_rng([seed, is_test])
    rows = []
    for video, mask in zip(videos, masks, strict=True):
        cast, words, other_words = _actors_and_words(rng, actors, is_test)
        for actor, path in zip(cast, _paths(rng, cast, frames, size), strict=True):
            for frame, (top, left) in enumerate(path):
                box = np.s_[frame, top : top + _SIDE, left : left + _SIDE]
                video[box][_STAMPS[actor[1]]] = _COLORS[actor[0]]
                if actor is cast[0]:
                    mask[box] = _STAMPS[actor[1]]
        shares_shape = any(each[1] == cast[0][1] for each in cast[1:])
        sentences = _sentence(words), _sentence(other_words)
        rows.append((*sentences, _SHAPES.index(cast[0][1]), shares_shape, _is_held_out(words)))
    own, others, labels, shares, held_out = (np.array(each) for each in zip(*rows, strict=True))
    return MovingShapes(
        videos, own.astype(object), masks, labels, others.astype(object), shares, held_out
    )


def _actors_and_words(
    rng: Any, actors: int, is_test: bool
) -> tuple[list[Actor], set[str], set[str]]:
    """Returns the actors, and words that pick the first and the second."""
    while True:
        picks = rng.integers([len(each) for each in _TRAITS], size=(actors, len(_TRAITS)))
        picks = np.where(rng.random(picks.shape) < _COPY_RATES, picks[0], picks)
        cast = [tuple(names[at] for names, at in zip(_TRAITS, row, strict=True)) for row in picks]
        choices = [_descriptions(cast, index, is_test) for index in (0, 1)]
        if all(choices):
            first, second = (each[rng.integers(len(each))] for each in choices)
            return cast, first, second


def _descriptions(cast: list[Actor], index: int, is_test: bool) -> list[set[str]]:
    subsets = [
        set(each) for size in (1, 2, 3) for each in itertools.combinations(cast[index], size)
    ]
    return [
        words
        for words in subsets
        if sum(map(words.issubset, cast)) == 1 and (is_test or not _is_held_out(words))
    ]


def _is_held_out(words: set[str]) -> bool:
    return any(pair <= words for pair in _HELD_OUT)


def _sentence(words: set[str]) -> str:
    color, shape, direction = (next(iter(words.intersection(each)), None) for each in _TRAITS)
    parts = ["the", color, shape or "one", direction and f"moving {direction}"]
    return " ".join(filter(None, parts))


def _paths(rng: Any, cast: list[Actor], frames: int, size: int) -> Array:
    """Returns `(actors, frames, 2)` top left corners, whose boxes never overlap."""
    steps = np.array([_STEPS[actor[2]] for actor in cast])[:, None] * _PIXELS_PER_FRAME
    offsets = steps * np.arange(frames)[:, None]
    offsets -= offsets.min(1, keepdims=True)
    room = size - _SIDE + 1 - offsets.max(1, keepdims=True)
    first, second = np.triu_indices(len(cast), 1)
    for _ in range(_PLACING_TRIES if room.min() > 0 else 0):
        paths = offsets + rng.integers(room)
        if abs(paths[first] - paths[second]).max(2).min() >= _SIDE:
            return np.asarray(paths)
    allowed = f"large enough for {len(cast)} actors to move apart for {frames} frames"
    raise invalid("size", allowed, size, "Raise it, or lower `actors` or `frames`.")
