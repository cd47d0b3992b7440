"""The two usual ways of writing dynamic routing, to measure against."""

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


def _squash(vectors: Any) -> Any:
    squared = tf.reduce_sum(tf.square(vectors), axis=-1, keepdims=True)
    return vectors * tf.sqrt(squared + 1e-7) / (1 + squared)
