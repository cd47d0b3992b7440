"""Joining a video's features with a sentence's capsules."""

import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_capsules._common.types import Capsules, Tensor
from keras_capsules.layers import PrimaryMatrixCapsule2D, VisualTextualRouting
from keras_capsules.layers._common.dict_output import dict_shape, gives_capsule_dict
from keras_capsules.routing._votes.matrix import POSE_DIM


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


FUSIONS = {"routing": VisualTextualRouting, "concatenation": Concatenation}
