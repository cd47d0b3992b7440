"""Joining a video's features with a sentence's capsules."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_capsules._common.types import Capsules, Shape, Tensor
from keras_capsules.layers import PrimaryMatrixCapsule2D, VisualTextualRouting
from keras_capsules.layers._common.dict_output import dict_shape, gives_capsule_dict
from keras_capsules.routing import AttentionRouting
from keras_capsules.routing._votes.matrix import POSE_DIM

FUSIONS = ("routing", "attention", "concatenation")


@gives_capsule_dict()
class Concatenation(keras.layers.Layer):
    """The baseline for `VisualTextualRouting`: two dense layers on both kinds of capsules."""

    def __init__(self, num_capsules: int, **kwargs: Any) -> None:
        super().__init__(**{"autocast": False, **kwargs})
        self.hidden = keras.layers.Dense(
            2 * num_capsules * POSE_DIM, "relu", dtype=self.dtype_policy
        )
        self.capsules = PrimaryMatrixCapsule2D(num_capsules, dtype=self.dtype_policy)

    def build(self, input_shape: Any) -> None:
        types = sum(each["activation"][-1] for each in input_shape)
        self.hidden.build((None, types * POSE_DIM))
        self.capsules.build((*input_shape[0]["activation"][:-1], self.hidden.units))

    def call(self, inputs: Sequence[Capsules]) -> Capsules:
        video, sentence = (self._features(each) for each in inputs)
        tiled = ops.broadcast_to(
            sentence[:, None, None], (*ops.shape(video)[:-1], sentence.shape[-1])
        )
        return self.capsules(self.hidden(ops.concatenate([video, tiled], -1)))

    def compute_output_shape(self, input_shape: Any) -> Any:
        grid = input_shape[0]["activation"][:-1]
        return dict_shape((*grid, self.capsules.num_capsules, POSE_DIM))

    def _features(self, capsules: Capsules) -> Tensor:
        poses = capsules["pose"]
        scaled = poses * ops.cast(capsules["activation"][..., None], poses.dtype)
        return ops.reshape(scaled, (-1, *poses.shape[1:-2], math.prod(poses.shape[-2:])))


def new_fusion(name: str, types: int, sentence_capsules: int, routing: Any, dtype: Any) -> Any:
    if name == "concatenation":
        return Concatenation(types, dtype=dtype)
    if name == "routing":
        return VisualTextualRouting(types, routing=routing, dtype=dtype)
    attention = AttentionRouting(sentence_capsules)
    return VisualTextualRouting(
        types, routing=attention, kernel_initializer=_near_identity, dtype=dtype
    )


def _near_identity(shape: Shape, dtype: str | None = None) -> Tensor:
    """Starts all classes alike, so that each learns from the sentences about the others too.

    The background, which is last, starts near zero. It then gets what agrees with no query.
    """
    types = shape[1] or 0
    is_class = np.arange(types) < types - 1
    noise = keras.random.normal(shape, stddev=0.2, dtype=dtype)
    return noise + ops.array(np.eye(4) * is_class[:, None, None], noise.dtype)
