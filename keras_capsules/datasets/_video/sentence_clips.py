"""Batches of clips and sentences that are read from disk as they are needed."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from keras_capsules._common.arguments import boolean, positive_int, positive_ints
from keras_capsules._common.types import Array

Size = tuple[int, int]


@dataclass(frozen=True)
class Sample:
    """One sentence and one labelled frame, which counts from 0.

    Attributes:
        read_frames: From ascending frame numbers to RGB images. The last repeats past the end.
        read_mask: Gives the actor's `(height, width)` booleans.
    """

    sentence: str
    label: int
    frame: int
    read_frames: Callable[[Sequence[int]], list[Array]]
    read_mask: Callable[[], Array]


class SentenceClips(keras.utils.PyDataset):
    """Batches for a `VisualTextualSegmenter`, as in `model.fit(clips)`.

    A sample is the clip around one labelled frame, which stands at index `frames // 2` and
    alone has a `"frame_weight"` of 1. Frames are scaled to fit, between black bars, with pixels
    from 0 to 1. Nothing is flipped, since sentences speak of left and right.

    Attributes:
        input_shape: `(frames, height, width, 3)`.
        class_names: The kinds of actor.
        sentences: That of each sample, unshuffled, to `adapt` a `TextVectorization` to.
    """

    def __init__(
        self,
        samples: Sequence[Sample],
        class_names: Sequence[str],
        *,
        frames: int,
        image_size: int | Sequence[int],
        batch_size: int,
        shuffle: bool,
        seed: int,
        workers: int,
    ) -> None:
        super().__init__(workers=positive_int("workers", workers))
        height, width = positive_ints("image_size", image_size, 2)
        self.input_shape = (positive_int("frames", frames), height, width, 3)
        self.class_names = tuple(class_names)
        self.sentences = [each.sentence for each in samples]
        self._samples = list(samples)
        self._batch_size = positive_int("batch_size", batch_size)
        self._rng = np.random.default_rng(seed) if boolean("shuffle", shuffle) else None
        self.on_epoch_end()

    def __len__(self) -> int:
        return math.ceil(len(self._samples) / self._batch_size)

    def __getitem__(self, index: int) -> tuple[dict[str, Array], dict[str, Array]]:
        start = range(len(self))[index] * self._batch_size
        samples = self._samples[start : start + self._batch_size]
        frames, size = self.input_shape[0], self.input_shape[1:3]
        videos = np.zeros((len(samples), *self.input_shape), "float32")
        masks = np.zeros(videos.shape[:4], "float32")
        weights = np.zeros(videos.shape[:2], "float32")
        weights[:, frames // 2] = 1
        for video, masks_of_clip, sample in zip(videos, masks, samples, strict=True):
            first = sample.frame - frames // 2
            images = sample.read_frames([max(0, first + step) for step in range(frames)])
            mask = sample.read_mask()
            if mask.shape != images[0].shape[:2]:
                raise ValueError(
                    f"A mask must have the size of its video, {images[0].shape[:2]}. Received: "
                    f"{mask.shape}, for the sentence {sample.sentence!r}. Use unscaled videos."
                )
            inner, box = _placed(mask.shape, size)
            video[:, *box] = np.array([_resized(each, inner) for each in images]) / 255
            masks_of_clip[frames // 2][box] = _resized(mask.astype("float32"), inner) > 0.5
        sentences = np.array([each.sentence for each in samples], object)
        labels = np.array([each.label for each in samples], "int32")
        return (
            {"video": videos, "sentence": sentences},
            {"mask": masks, "label": labels, "frame_weight": weights},
        )

    def on_epoch_end(self) -> None:
        if self._rng is not None:
            self._samples = [self._samples[at] for at in self._rng.permutation(len(self._samples))]

    def at_full_size(self, predictions: Any) -> Iterator[tuple[Array, Array]]:
        """Undoes bars and scaling, since published scores are taken at each video's own size.

        Args:
            predictions: What `model.predict(self)` gave.

        Returns:
            Each sample's true and predicted mask, as batches of one for a metric.
        """
        wanted = (len(self._samples), *self.input_shape[:3])
        if self._rng is not None or np.shape(predictions) != wanted:
            raise ValueError(
                f"`predictions` must have the shape {wanted}, and come from clips that were "
                f"loaded with `shuffle=False`. Received: shape {np.shape(predictions)}, and "
                f"shuffle={self._rng is not None}."
            )
        return map(self._full_size_pair, self._samples, np.asarray(predictions, "float32"))

    def _full_size_pair(self, sample: Sample, predicted: Array) -> tuple[Array, Array]:
        mask = sample.read_mask()
        _, box = _placed(mask.shape, self.input_shape[1:3])
        return mask[None], _resized(predicted[len(predicted) // 2][box], mask.shape)[None]


def _placed(original: Sequence[int], frame: Size) -> tuple[Size, tuple[slice, slice]]:
    """Returns the size and place of an image that is fitted into the middle of a frame."""
    scale = min(frame[0] / original[0], frame[1] / original[1])
    height, width = (max(1, round(side * scale)) for side in original)
    top, left = (frame[0] - height) // 2, (frame[1] - width) // 2
    return (height, width), (slice(top, top + height), slice(left, left + width))


def _resized(image: Array, size: Sequence[int]) -> Array:
    from PIL import Image

    return np.asarray(Image.fromarray(image).resize((size[1], size[0]), Image.Resampling.BILINEAR))
