"""What the layers of stacked capsule autoencoders share."""

from typing import Any

import keras
from keras import ops

from keras_capsules._common.types import Config, Tensor
from keras_capsules.ops._precision import at_least_float32, dtype_of

# Far beyond any sensible input, and small enough that a product of a few such values is finite.
_MAX_INPUT = 1e6


class Float32Layer(keras.layers.Layer):
    """Computes in at least float32 under any dtype policy, as narrow Gaussians and warps need."""

    # These layers take the place of routing in an autoencoder.
    _is_routing_layer = True
    _needs_high_precision = True

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.dtype_policy = at_least_float32(self.compute_dtype)

    def _dense(self, name: str, inputs: int, units: int, activation: Any = None) -> Any:
        """Returns a built `Dense` sublayer."""
        layer = keras.layers.Dense(
            units,
            activation,
            kernel_initializer="lecun_normal",
            name=name,
            **self._sublayer_options(),
        )
        layer.build((None, inputs))
        return layer

    def _sublayer_options(self) -> Config:
        return {"dtype": self.dtype_policy, "trainable": self.trainable}


def noisy(logits: Tensor, noise: float, seed: keras.random.SeedGenerator) -> Tensor:
    """Adds uniform noise to presence logits, which teaches a model to keep them far from zero."""
    if noise == 0:
        return logits
    return logits + keras.random.uniform(ops.shape(logits), -noise, noise, dtype_of(logits), seed)


def bounded(values: Tensor) -> Tensor:
    return ops.clip(values, -_MAX_INPUT, _MAX_INPUT)
