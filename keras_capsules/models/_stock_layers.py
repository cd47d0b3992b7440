"""Keras's own layers, adapted to `tf.distribute` for the ready models. Saved files name them.

A replica can get none of a short last batch. With oneDNN, Keras's convolutions then give the wrong
shape or fail, and the gradient of its max pooling ends the process.
"""

import keras
from keras import ops

from keras_capsules._common.backend import num_replicas
from keras_capsules._common.saving import saveable
from keras_capsules._common.types import Tensor
from keras_capsules.layers._common.normalization import BatchNormalization


class _TakesEmptyBatch(keras.layers.Layer):
    """Runs an empty batch with one sample of zeros, and drops that sample's output."""

    def call(self, inputs: Tensor) -> Tensor:
        if num_replicas() == 1 or inputs.shape[0]:
            return super().call(inputs)
        # This concatenates because oneDNN would fuse a `pad` into the convolution.
        count, *sizes = ops.shape(inputs)
        filler = ops.zeros((ops.maximum(1 - count, 0), *sizes), inputs.dtype)
        return super().call(ops.concatenate([inputs, filler]))[:count]


@saveable
class Conv1D(_TakesEmptyBatch, keras.layers.Conv1D):
    pass


@saveable
class Conv2D(_TakesEmptyBatch, keras.layers.Conv2D):
    pass


@saveable
class Conv3D(_TakesEmptyBatch, keras.layers.Conv3D):
    pass


@saveable
class Conv2DTranspose(_TakesEmptyBatch, keras.layers.Conv2DTranspose):
    pass


@saveable
class Conv3DTranspose(_TakesEmptyBatch, keras.layers.Conv3DTranspose):
    pass


@saveable
class DepthwiseConv2D(_TakesEmptyBatch, keras.layers.DepthwiseConv2D):
    pass


@saveable
class MaxPooling2D(_TakesEmptyBatch, keras.layers.MaxPooling2D):
    pass


def input_policy() -> str | None:
    """Keeps raw pixels, which may be 16-bit, from overflowing under mixed_float16."""
    return "float32" if keras.config.dtype_policy().name == "mixed_float16" else None


def batch_normalization(dtype: str | None, momentum: float = 0.9) -> keras.layers.Layer:
    # The usual momentum of 0.99 leaves stale statistics after a short run.
    return BatchNormalization(momentum=momentum, dtype=dtype)
