"""Dropout of whole capsules."""

from collections.abc import Mapping
from typing import Any

import keras
from keras import ops

from keras_capsules._common.arguments import share_below_one
from keras_capsules._common.saving import saveable
from keras_capsules._common.types import Capsules, CapsulesShape, Config
from keras_capsules.layers._common.capsules import check_capsules, pose_of
from keras_capsules.layers._common.dict_output import dict_output, spec_with_input_dtypes


@saveable
class CapsuleDropout(keras.layers.Layer):
    """Drops whole capsules in training. Ordinary dropout would turn their poses.

    Surviving vectors are divided by `1 - rate`, so that the next layer's sums are on
    average what they will be at inference. In a dict, a dropped capsule's activation
    becomes zero and nothing is rescaled, since activations must stay within 0..1.

    Args:
        rate: The chance that a capsule is dropped.
        seed: Makes the choice repeatable.

    Input shape:
        `(batch, *grid, capsules, dim)`, or a dict of pose and activation.

    Output shape:
        The same.

    Example:
        >>> dropped = kc.layers.CapsuleDropout(0.5)(np.ones((1, 64, 2)), training=True)
        >>> np.unique(dropped, axis=1)
        array([[[0., 0.],
                [2., 2.]]], dtype=float32)
    """

    output = dict_output("pose", "activation")

    def __init__(self, rate: float, *, seed: int | None = None, **kwargs: Any) -> None:
        super().__init__(**{"autocast": False, **kwargs})
        self.rate = share_below_one("rate", rate)
        self.seed = seed
        self.seed_generator = keras.random.SeedGenerator(seed)
        self.supports_masking = True

    def build(self, input_shape: CapsulesShape) -> None:
        check_capsules(input_shape, type(self).__name__)

    def call(self, inputs: Capsules, training: bool = False) -> Capsules:
        if not isinstance(inputs, Mapping):
            inputs = ops.cast(inputs, self.compute_dtype)
        if not training or self.rate == 0:
            return inputs
        shape = ops.shape(pose_of(inputs))[:-1]
        kept = keras.random.uniform(shape, seed=self.seed_generator) >= self.rate
        if isinstance(inputs, Mapping):
            activations = inputs["activation"]
            return {**inputs, "activation": activations * ops.cast(kept, activations.dtype)}
        kept = ops.cast(kept, self.compute_dtype)
        return inputs * ops.expand_dims(kept / (1 - self.rate), -1)

    def compute_output_shape(self, input_shape: CapsulesShape) -> CapsulesShape:
        if isinstance(input_shape, Mapping):
            return {key: tuple(shape) for key, shape in input_shape.items()}
        return tuple(input_shape)

    def compute_output_spec(self, inputs: Capsules, training: bool = False) -> Capsules:
        return spec_with_input_dtypes(super().compute_output_spec(inputs), inputs)

    def get_config(self) -> Config:
        return {**super().get_config(), "rate": self.rate, "seed": self.seed}
