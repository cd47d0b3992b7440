"""The network from word numbers to sentence capsules."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_capsules._common.types import Capsules, CapsulesShape, Shape, Tensor
from keras_capsules.layers._common.dict_output import (
    capsule_dict,
    dict_shape,
    gives_capsule_dict,
)
from keras_capsules.layers._matrix.primary import primary_matrix_kernel
from keras_capsules.models._stock_layers import Conv1D
from keras_capsules.ops._precision import upcast
from keras_capsules.routing._votes.matrix import POSE_DIM


@gives_capsule_dict()
class SentenceEncoder(keras.layers.Layer):
    """Convolves word vectors at several widths, and keeps each filter's strongest response.

    Token 0 is padding, and has no effect. A sentence of nothing else activates no capsule.
    """

    def __init__(
        self,
        num_capsules: int,
        *,
        num_tokens: int,
        word_dim: int,
        widths: Sequence[int],
        filters: int,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.num_capsules = num_capsules
        dtype = self.dtype_policy
        self.embedding = keras.layers.Embedding(
            num_tokens, word_dim, keras.initializers.RandomNormal(stddev=1), dtype=dtype
        )
        self.convolutions = [
            Conv1D(filters, width, padding="same", activation="relu", dtype=dtype)
            for width in widths
        ]
        self.poses, self.logits = (
            keras.layers.Dense(
                num_capsules * size, kernel_initializer=primary_matrix_kernel(filters), dtype=dtype
            )
            for size in (POSE_DIM, 1)
        )

    def build(self, input_shape: Shape) -> None:
        self.embedding.build(input_shape)
        for convolution in self.convolutions:
            convolution.build((*input_shape, self.embedding.output_dim))
        for dense in (self.poses, self.logits):
            dense.build((None, self.convolutions[0].filters))

    def call(self, tokens: Tensor) -> Capsules:
        is_word = ops.expand_dims(ops.cast(ops.not_equal(tokens, 0), self.compute_dtype), 2)
        words = self.embedding(tokens) * is_word
        # Responses are never negative after the ReLU, so zeroed padding cannot change the maximum.
        responses = [each(words) * is_word for each in self.convolutions]
        features = ops.max(ops.concatenate(responses, 1), 1)
        poses = ops.reshape(self.poses(features), (-1, self.num_capsules, POSE_DIM))
        activations = ops.sigmoid(upcast(self.logits(features))) * upcast(ops.max(is_word, 1))
        return capsule_dict(poses, activations, self.compute_dtype)

    def compute_output_shape(self, input_shape: Shape) -> CapsulesShape:
        return dict_shape((input_shape[0], self.num_capsules, POSE_DIM))
