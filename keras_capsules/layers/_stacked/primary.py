"""Part capsules, read off a feature map by attention."""

from collections.abc import Mapping
from typing import Any

import keras
from keras import ops

from keras_capsules._common.arguments import boolean, number, positive_int
from keras_capsules._common.saving import constructor_config, saveable
from keras_capsules._common.types import Config, Shape, Tensor
from keras_capsules.layers._common.dict_output import dict_output
from keras_capsules.layers._stacked.affine import affine_map
from keras_capsules.layers._stacked.base import Float32Layer, bounded, noisy


@saveable
class PrimaryPartCapsule2D(Float32Layer):
    """Finds each part once in an image, with an affine pose, a presence and free features.

    Every position proposes values for every part. Each part averages its own, weighted by its
    own attention map. A learned bias for each position tells the values where they are.

    Args:
        num_capsules: How many parts.
        feature_dim: How many numbers describe a part beyond its pose, such as its colour.
        scatter: Start the parts small and at random places, so that a short training finds
            strokes. Otherwise all start alike, and at first each copies the whole image.
        presence_bias: What each presence logit starts from. At 0, parts that draw badly at first
            are switched off for good.
        noise: In training, the presence logits move by up to this much.
        seed: Makes that repeatable.

    Input shape:
        `(batch, height, width, channels)`, all known but the batch.

    Output shape:
        A dict of `"pose"`, `(batch, num_capsules, 6)`, the top two rows of a 3x3 matrix;
        `"activation"`, `(batch, num_capsules)`; and `"features"`,
        `(batch, num_capsules, feature_dim)`.

    Example:
        >>> kc.layers.PrimaryPartCapsule2D(12)(np.ones((2, 5, 5, 8)))["pose"].shape
        TensorShape([2, 12, 6])

    Reference:
        Kosiorek, Sabour, Teh and Hinton, "Stacked Capsule Autoencoders", 2019.
    """

    output = dict_output("pose", "activation", "features")

    def __init__(
        self,
        num_capsules: int,
        *,
        feature_dim: int = 16,
        scatter: bool = False,
        presence_bias: float = 0.0,
        noise: float = 2.0,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.noise, self.seed = number("noise", noise), seed
        self.seed_generator = keras.random.SeedGenerator(seed)
        self.num_capsules = positive_int("num_capsules", num_capsules)
        self.feature_dim = positive_int("feature_dim", feature_dim)
        self.scatter = boolean("scatter", scatter)
        self.presence_bias = number("presence_bias", presence_bias)

    def build(self, input_shape: Shape) -> None:
        if len(input_shape) != 4 or not all(isinstance(size, int) for size in input_shape[1:]):
            raise ValueError(
                "PrimaryPartCapsule2D expects a feature map of shape (batch, height, width, "
                "channels), all known but the batch, since each position has its own bias. "
                f"Received: shape {input_shape}."
            )
        self.input_spec = keras.InputSpec(shape=(None, *input_shape[1:]))
        self.position_bias = self.add_weight(
            name="position_bias", shape=input_shape[1:], initializer="zeros"
        )
        channels, values = self.position_bias.shape[-1], self.feature_dim + 7
        self.attention = self._dense("attention", channels, self.num_capsules)
        self.kernel = self.add_weight(
            name="kernel",
            shape=(self.num_capsules, channels, values),
            initializer=keras.initializers.TruncatedNormal(stddev=channels**-0.5),
        )
        self.bias = self.add_weight(
            name="bias", shape=(self.num_capsules, values), initializer=self._initial_bias
        )

    def call(self, inputs: Tensor, training: bool = False) -> Mapping[str, Tensor]:
        height, width, channels = self.position_bias.shape
        features = ops.reshape(bounded(inputs) + self.position_bias, (-1, height * width, channels))
        attention = ops.softmax(ops.swapaxes(self.attention(features), 1, 2))
        # The values are linear in the features, so pool the features first and transform them once.
        pooled = ops.swapaxes(ops.matmul(attention, features), 0, 1)
        values = ops.swapaxes(ops.matmul(pooled, self.kernel), 0, 1) + self.bias
        raw_poses, features, logits = ops.split(values, [6, 6 + self.feature_dim], -1)
        logits = noisy(ops.squeeze(logits, -1), self.noise if training else 0, self.seed_generator)
        return {
            "pose": affine_map(raw_poses),
            "activation": ops.sigmoid(logits),
            "features": features,
        }

    def compute_output_shape(self, input_shape: Shape) -> Mapping[str, Shape]:
        parts = (input_shape[0], self.num_capsules)
        return {"pose": (*parts, 6), "activation": parts, "features": (*parts, self.feature_dim)}

    def get_config(self) -> Config:
        return {**super().get_config(), **constructor_config(self)}

    def _initial_bias(self, shape: tuple[int, int], dtype: str | None = None) -> Tensor:
        bias = _scattered(shape, dtype) if self.scatter else ops.zeros(shape, dtype)
        return ops.concatenate([bias[:, :-1], bias[:, -1:] + self.presence_bias], 1)


def _scattered(shape: tuple[int, int], dtype: str | None = None) -> Tensor:
    """Gives parts about a quarter of the image's side, centred within its middle half."""
    parts, values = shape
    scales = ops.full((parts, 2), -1.0, dtype)
    shifts = keras.random.uniform((parts, 2), -0.1, 0.1, dtype)
    pose = ops.concatenate([scales, ops.zeros_like(scales), shifts], 1)
    return ops.pad(pose, [(0, 0), (0, values - 6)])
