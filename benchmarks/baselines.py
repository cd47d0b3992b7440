"""The usual ways of writing dynamic routing, to measure against."""

from typing import Any

import keras
import tensorflow as tf

ITERATIONS = 3


class _Baseline(keras.layers.Layer):
    """Holds a kernel in the layout of `CapsuleLayer`, so that results can be compared."""

    def __init__(self, parents: int, dim: int, *, share_weights: bool = False) -> None:
        super().__init__()
        self.parents, self.dim, self.share_weights = parents, dim, share_weights

    def build(self, input_shape: tuple[int, int, int]) -> None:
        _, children, child_dim = input_shape
        matrices = (self.parents,) if self.share_weights else (children, self.parents)
        self.kernel = self.add_weight(
            shape=(*matrices, child_dim, self.dim), initializer="random_normal"
        )


class TiledBaseline(_Baseline):
    """Copies each child for every parent, and maps a matmul over the batch."""

    def call(self, inputs: Any) -> Any:
        copies = tf.tile(inputs[:, :, None, None, :], (1, 1, self.parents, 1, 1))
        kernel = tf.convert_to_tensor(self.kernel)
        votes = tf.map_fn(lambda sample: tf.matmul(sample, kernel), copies)[..., 0, :]
        logits = tf.zeros_like(votes[..., :1])
        for remaining in reversed(range(ITERATIONS)):
            poses = _squash(tf.reduce_sum(tf.nn.softmax(logits, axis=2) * votes, axis=1))
            if remaining:
                logits += tf.reduce_sum(votes * poses[:, None], axis=-1, keepdims=True)
        return poses


class EinsumBaseline(_Baseline):
    """Stores the votes, and writes every product as an einsum."""

    def call(self, inputs: Any) -> Any:
        subscripts = "bid,jde->bije" if self.share_weights else "bid,ijde->bije"
        votes = tf.einsum(subscripts, inputs, self.kernel)
        logits = tf.zeros_like(votes[..., 0])
        for remaining in reversed(range(ITERATIONS)):
            poses = _squash(tf.einsum("bij,bije->bje", tf.nn.softmax(logits), votes))
            if remaining:
                logits += tf.einsum("bije,bje->bij", votes, poses)
        return poses


class ConvBaseline(keras.layers.Layer):
    """Convolves each input type into votes, 3x3 and `same`, and routes by broadcasting."""

    def __init__(self, parents: int, dim: int) -> None:
        super().__init__()
        self.parents, self.dim = parents, dim

    def build(self, input_shape: tuple[int, ...]) -> None:
        children, child_dim = input_shape[-2:]
        self.kernel = self.add_weight(
            shape=(children, 3, 3, child_dim, self.parents * self.dim), initializer="random_normal"
        )

    def call(self, inputs: Any) -> Any:
        pairs = zip(tf.unstack(inputs, axis=3), tf.unstack(self.kernel), strict=True)
        votes = tf.stack([tf.nn.conv2d(each, kernel, 1, "SAME") for each, kernel in pairs], 3)
        votes = tf.reshape(votes, (*votes.shape[:-1], self.parents, self.dim))
        logits = tf.zeros_like(votes[..., 0])
        for remaining in reversed(range(ITERATIONS)):
            poses = _squash(tf.reduce_sum(tf.nn.softmax(logits)[..., None] * votes, axis=3))
            if remaining:
                logits += tf.reduce_sum(votes * poses[:, :, :, None], axis=-1)
        return poses


class DeepCapsBaseline(ConvBaseline):
    """Folds the input types into the batch for one convolution, and routes by broadcasting."""

    def build(self, input_shape: tuple[int, ...]) -> None:
        self.kernel = self.add_weight(
            shape=(3, 3, input_shape[-1], self.parents * self.dim), initializer="random_normal"
        )
        self.bias = self.add_weight(shape=(self.parents, self.dim), initializer="zeros")

    def call(self, inputs: Any) -> Any:
        batch, *grid, children, child_dim = inputs.shape
        by_type = tf.reshape(tf.transpose(inputs, (0, 3, 1, 2, 4)), (-1, *grid, child_dim))
        votes = tf.nn.conv2d(by_type, self.kernel, 1, "SAME")
        votes = tf.reshape(votes, (batch, children, *grid, self.parents, self.dim))
        logits = tf.zeros_like(votes[..., 0])
        for remaining in reversed(range(ITERATIONS)):
            couplings = tf.nn.softmax(tf.reshape(logits, (batch, children, -1)))
            couplings = tf.reshape(couplings, (*logits.shape, 1))
            poses = _squash(tf.reduce_sum(couplings * votes, axis=1) + self.bias)
            if remaining:
                logits += tf.reduce_sum(votes * poses[:, None], axis=-1)
        return poses


def _squash(vectors: Any) -> Any:
    squared = tf.reduce_sum(tf.square(vectors), axis=-1, keepdims=True)
    return vectors * tf.sqrt(squared + 1e-7) / (1 + squared)
