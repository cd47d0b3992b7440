"""The layer that reads poses off an image's gradients."""

from collections.abc import Mapping
from typing import Any

import keras
from keras import ops

from keras_capsules._common.arguments import boolean, number
from keras_capsules._common.saving import constructor_config, saveable
from keras_capsules._common.types import Capsules, CapsulesShape, Config, Shape, Tensor
from keras_capsules.groups._unit_vectors import MIN_LENGTH, planar_unit_or_zero
from keras_capsules.layers._common.dict_output import dict_shape, gives_capsule_dict
from keras_capsules.ops._precision import at_least_float32
from keras_capsules.ops._vectors import safe_to_square


@saveable
@gives_capsule_dict(keeps_float32=True)
class PrimaryGroupCapsule2D(keras.layers.Layer):
    """Gives each pixel an SO(2) capsule, from the Sobel gradient of the zero-padded image.

    The pose is the gradient's direction, with x rightwards and y downwards, and the
    activation is its length. The layer has no weights, and computes in at least float32.
    Do not put an ordinary convolution before it, which would not turn with the image.

    Args:
        per_channel: Give each channel a capsule, and so see edges between colours of equal
            brightness. Otherwise the channels are averaged.
        threshold: Gradients up to this length may be rounding error, and give zeros, which
            stand for no pose. The default suits pixels in 0..1, and whole numbers.

    Input shape:
        `(batch, height, width, channels)`.

    Output shape:
        A dict of `"pose"`, `(batch, height, width, capsules, 2)`, and `"activation"`,
        without the last axis. There is one capsule, or one for each channel.

    Example:
        >>> brighter_below = np.arange(3.0).repeat(3).reshape(1, 3, 3, 1)
        >>> np.array(kc.layers.PrimaryGroupCapsule2D()(brighter_below)["pose"][0, 1, 1]).round(4)
        array([[0., 1.]], dtype=float32)

    Reference:
        Lenssen, Fey and Libuschewski, "Group Equivariant Capsule Networks", 2018.
    """

    _is_routing_layer = True
    _needs_high_precision = True

    def __init__(
        self, *, per_channel: bool = False, threshold: float = MIN_LENGTH, **kwargs: Any
    ) -> None:
        super().__init__(**{"autocast": False, **kwargs})
        self.per_channel = boolean("per_channel", per_channel)
        self.threshold = number("threshold", threshold)

    def build(self, input_shape: Shape) -> None:
        self.compute_output_shape(input_shape)

    def call(self, inputs: Tensor) -> Capsules:
        self.compute_output_shape(inputs if isinstance(inputs, Mapping) else tuple(inputs.shape))
        images = safe_to_square(ops.cast(inputs, at_least_float32(self.compute_dtype)))
        if not self.per_channel and images.shape[-1] > 1:
            images = ops.mean(images, -1, keepdims=True)
        padded = ops.pad(images, [(0, 0), (1, 1), (1, 1), (0, 0)])
        # Unlike a convolution, this order of sums rounds alike under all four quarter turns.
        columns = (padded[:, :-2] + padded[:, 2:]) + 2.0 * padded[:, 1:-1]
        rows = (padded[:, :, :-2] + padded[:, :, 2:]) + 2.0 * padded[:, :, 1:-1]
        x, y = columns[:, :, 2:] - columns[:, :, :-2], rows[:, 2:] - rows[:, :-2]
        cos, sin = planar_unit_or_zero(x, y, self.threshold)
        return {"pose": ops.stack([cos, sin], -1), "activation": x * cos + y * sin}

    def compute_output_shape(self, input_shape: CapsulesShape) -> CapsulesShape:
        if isinstance(input_shape, Mapping) or len(input_shape) != 4 or input_shape[-1] is None:
            raise ValueError(
                "PrimaryGroupCapsule2D expects images of shape (batch, height, width, channels) "
                f"with known channels. Received: shape {input_shape}. A grey image needs a last "
                "axis of size 1."
            )
        return dict_shape((*input_shape[:3], input_shape[3] if self.per_channel else 1, 2))

    def get_config(self) -> Config:
        return {**super().get_config(), **constructor_config(self)}
