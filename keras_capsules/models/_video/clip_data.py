"""Checking clips, sentences and masks, and putting them in one form."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_capsules._common.backend import fail_in_graph_unless
from keras_capsules._common.labels import check_label_shape, check_labels
from keras_capsules._common.types import Shape, Tensor, could_match
from keras_capsules.models._training.streams import changed_stream, is_stream
from keras_capsules.models._video.tokenizer import Tokenizer, holds_text

INPUTS = ("video", "sentence")
_TARGETS = ("mask", "label", "frame_weight")


@dataclass(frozen=True)
class ClipData:
    """What a segmenter expects. Values are checked where they are arrays, and shapes always."""

    clip_shape: tuple[int, ...]
    num_classes: int
    tokenizer: Tokenizer

    def inputs(self, x: Any) -> dict[str, Tensor]:
        """Returns the clips, and the sentences as tokens."""
        if isinstance(x, list | tuple) and len(x) == len(INPUTS):
            x = dict(zip(INPUTS, x, strict=True))
        if not isinstance(x, Mapping) or set(x) != set(INPUTS):
            raise ValueError(
                "`x` must be a dict of 'video' and 'sentence', or the list of the two. "
                f"Received: {_describe(x)}."
            )
        video = _with_shape("video", x["video"])
        if not _fits(video.shape, self.clip_shape):
            fix = "Resize the clips, or build the model with their shape."
            if tuple(video.shape) == self.clip_shape:
                fix = "Add the batch axis, with `video[None]` or `dataset.batch(...)`."
            raise ValueError(
                f"Each clip of 'video' must have the shape {self.clip_shape}: frames, height, "
                f"width and channels. Received: shape {tuple(video.shape)}. {fix}"
            )
        tokens = self.tokens(x["sentence"])
        if None not in (video.shape[0], tokens.shape[0]) and video.shape[0] != tokens.shape[0]:
            raise ValueError(
                f"`x` must have one sentence for each clip. Received: {video.shape[0]} clips and "
                f"{tokens.shape[0]} sentences. Repeat a clip for each of its sentences."
            )
        return {"video": video, "sentence": tokens}

    def tokens(self, sentences: Any) -> Tensor:
        if holds_text(sentences):
            tokens = self.tokenizer(sentences)
            return np.asarray(tokens) if hasattr(tokens, "numpy") else tokens
        tokens, size = _with_shape("sentence", sentences), self.tokenizer.size
        if not _fits(tokens.shape, (self.tokenizer.max_words,)):
            raise ValueError(
                f"`sentence` must be strings, or {self.tokenizer.max_words} token numbers for each "
                f"clip, as `max_words` says. Received: shape {tuple(tokens.shape)}. Pad with "
                "zeros, as `keras.utils.pad_sequences(..., padding='post')` does."
            )
        if not isinstance(tokens, np.ndarray):
            return tokens
        wrong = ~np.isin(tokens, np.arange(size))
        if wrong.any():
            raise ValueError(
                f"The tokens of `sentence` must be whole numbers from 0 to {size - 1}. Received: "
                f"{tokens[wrong][0]}. Use 1 for a word outside the `vocabulary`."
            )
        return tokens

    def targets(self, y: Any) -> dict[str, Tensor]:
        needed = {"mask", "label"} if self.num_classes > 1 else {"mask"}
        if not isinstance(y, Mapping) and needed == {"mask"} and y is not None:
            y = {"mask": y}
        if not isinstance(y, Mapping) or not needed <= set(y) <= set(_TARGETS):
            raise ValueError(
                "`y` must be a dict of 'mask', 'label' and, if only some frames are labelled, "
                f"'frame_weight'. Received: {_describe(y)}. If the actors have no classes, build "
                "the model with `num_classes=1`."
            )
        y = {name: _with_shape(name, each) for name, each in y.items()}
        if len(y["mask"].shape) == 5 and y["mask"].shape[-1] == 1:
            y["mask"] = y["mask"][..., 0]
        for name, shape in {
            "mask": self.clip_shape[:3],
            "frame_weight": self.clip_shape[:1],
        }.items():
            if name in y and not _fits(y[name].shape, shape):
                raise ValueError(
                    f"Each clip's '{name}' must have the shape {shape}. Received: shape "
                    f"{tuple(y[name].shape)}. Give every frame a mask, and those that are not "
                    "labelled a 'frame_weight' of 0."
                )
        if "label" in needed:
            check_label_shape(tuple(y["label"].shape), (None, self.num_classes))
        if all(isinstance(each, np.ndarray) for each in y.values()):
            self._check_values(y)
        return dict(y)

    def labelled(self, x: Any, y: Any, sample_weight: Any) -> tuple[Any, Any, Any]:
        return self.inputs(x), self.targets(y), sample_weight

    def unlabelled(self, x: Any) -> Any:
        """Takes arrays or a stream of batches, and drops any targets."""
        if is_stream(x):
            return changed_stream(x, lambda x, *_: (self.inputs(x), None, None))
        return self.inputs(x)

    def prepared(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Takes and returns the named arguments of `fit` or `evaluate`, with their data checked."""
        arguments, names = dict(arguments), ("x", "y", "sample_weight")
        if is_stream(arguments.get("x")):
            arguments["x"] = changed_stream(arguments["x"], self.labelled)
        else:
            arguments.update(zip(names, self._arrays(*map(arguments.get, names)), strict=True))
        if is_stream(validation := arguments.get("validation_data")):
            arguments["validation_data"] = changed_stream(validation, self.labelled)
        elif validation is not None:
            parts = self._arrays(*keras.utils.unpack_x_y_sample_weight(validation))
            arguments["validation_data"] = keras.utils.pack_x_y_sample_weight(*parts)
        return arguments

    def _arrays(self, x: Any, y: Any, sample_weight: Any) -> tuple[Any, Any, Any]:
        x, y = self.inputs(x), self.targets(y)
        if len(getattr(sample_weight, "shape", ())) != 2:
            return x, y, sample_weight
        # Keras would need a weight for each frame once for every target, so it becomes a target.
        y["frame_weight"] = ops.convert_to_numpy(frame_weights(y, sample_weight, "float32"))
        return x, y, None

    def _check_values(self, y: Mapping[str, Any]) -> None:
        if len({len(each) for each in y.values()}) > 1:
            counts = {name: len(each) for name, each in y.items()}
            raise ValueError(f"`y` must have as many of each target. Received: {counts}.")
        if self.num_classes > 1:
            check_labels(y["label"], (None, self.num_classes))
        weights = y.get("frame_weight", np.ones(y["mask"].shape[:2]))
        wrong = ~(np.isfinite(weights) & (weights >= 0))
        if wrong.any():
            raise ValueError(f"A 'frame_weight' must be 0 or more. Received: {weights[wrong][0]}.")
        least, most = (each(y["mask"], (2, 3))[weights > 0] for each in (np.min, np.max))
        if not ((least >= 0) & (most <= 1)).all():
            raise ValueError(
                f"A 'mask' must be from 0 to 1. Received: values from {least.min():g} to "
                f"{most.max():g}. Mark the actor with 1, as in `mask > 0`."
            )


def frame_weights(y: Mapping[str, Tensor], sample_weight: Any, dtype: str) -> Tensor:
    """Returns `(batch, frames)`."""
    weights = ops.cast(y["frame_weight"], dtype) if "frame_weight" in y else None
    if weights is None:
        weights = ops.ones(ops.shape(y["mask"])[:2], dtype)
    if isinstance(sample_weight, Mapping):
        sample_weight = sample_weight["mask"]
    if sample_weight is None:
        return weights
    sample_weight = ops.cast(sample_weight, dtype)
    return weights * (sample_weight[:, None] if len(sample_weight.shape) == 1 else sample_weight)


def checked_in_graph(weights: Tensor, masks: Tensor) -> Tensor:
    """Returns the frames' weights, and fails on the values that arrays are refused for."""
    masks = ops.cast(masks, weights.dtype)
    in_range = ops.all((masks >= 0) & (masks <= 1), (2, 3)) | ops.equal(weights, 0)
    valid = fail_in_graph_unless(in_range, "masks_must_be_from_0_to_1")
    valid = valid & fail_in_graph_unless(weights >= 0, "frame_weights_must_be_0_or_more")
    return ops.where(valid, weights, 0.0)


def _with_shape(name: str, values: Any) -> Tensor:
    try:
        return values if hasattr(values, "shape") else np.asarray(values)
    except ValueError:
        raise ValueError(
            f"'{name}' must have one shape for all clips. Received: several. Cut or pad them."
        ) from None


def _fits(batch_shape: Shape, shape: Shape) -> bool:
    return could_match(tuple(batch_shape)[1:], shape)


def _describe(value: Any) -> str:
    return f"the keys {list(value)}" if isinstance(value, Mapping) else f"a {type(value).__name__}"
