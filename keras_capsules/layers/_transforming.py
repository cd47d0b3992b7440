"""The three stages of a transforming auto-encoder. No two capsules share a weight."""

import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_capsules._common.saving import constructor_config, saveable
from keras_capsules._common.types import Capsules, CapsulesShape, Config, Shape, Tensor
from keras_capsules.layers._common.dict_output import (
    capsule_dict,
    dict_shape,
    gives_capsule_dict,
)
from keras_capsules.ops._precision import at_least_float32, saturating_cast
from keras_capsules.ops._vectors import times_own_matrix


class _HiddenLayer(keras.layers.Layer):
    """Computes in at least float32, since large pixels and poses would overflow float16."""

    def __init__(self, units: int, activation: Any, **kwargs: Any) -> None:
        super().__init__(**{"autocast": False, **kwargs})
        self.units = units
        self.activation = keras.activations.get(activation)

    def get_config(self) -> Config:
        return {**super().get_config(), **constructor_config(self)}

    def _new_weight(self, name: str, shape: Shape, initializer: Any = "zeros") -> Tensor:
        return self.add_weight(name=name, shape=shape, initializer=initializer, autocast=False)

    def _upcast(self, values: Tensor) -> Tensor:
        return ops.cast(values, at_least_float32(self.compute_dtype))


@saveable
@gives_capsule_dict()
class Recognition(_HiddenLayer):
    """Gives each capsule a linear pose and an independent presence, from a whole image."""

    def __init__(
        self, num_capsules: int, pose_dim: int, units: int, activation: Any, **kwargs: Any
    ) -> None:
        super().__init__(units, activation, **kwargs)
        self.num_capsules, self.pose_dim = num_capsules, pose_dim

    def build(self, input_shape: Shape) -> None:
        pixels = math.prod(size or 0 for size in input_shape[1:])
        hidden, outputs = (self.num_capsules, self.units), self.pose_dim + 1
        self.hidden_kernel = self._new_weight(
            "hidden_kernel", (pixels, *hidden), glorot_per_capsule(pixels, self.units)
        )
        self.hidden_bias = self._new_weight("hidden_bias", hidden)
        # The last output column is the presence logit.
        self.kernel = self._new_weight(
            "kernel", (*hidden, outputs), glorot_per_capsule(self.units, outputs)
        )
        self.bias = self._new_weight("bias", (self.num_capsules, outputs))

    def call(self, images: Tensor) -> Capsules:
        pixels = self.hidden_kernel.shape[0]
        hidden = ops.matmul(
            ops.reshape(self._upcast(images), (-1, pixels)),
            ops.reshape(self._upcast(self.hidden_kernel), (pixels, -1)),
        )
        hidden = ops.reshape(hidden, (-1, self.num_capsules, self.units))
        hidden = self.activation(hidden + self._upcast(self.hidden_bias))
        outputs = times_own_matrix(hidden, self._upcast(self.kernel)) + self._upcast(self.bias)
        return capsule_dict(outputs[..., :-1], ops.sigmoid(outputs[..., -1]), self.compute_dtype)

    def compute_output_shape(self, input_shape: Shape) -> CapsulesShape:
        return dict_shape((input_shape[0], self.num_capsules, self.pose_dim))


@saveable
@gives_capsule_dict()
class TransformPoses(keras.layers.Layer):
    """Adds `(batch, 2)` shifts to the poses, or left-multiplies them by `(batch, 3, 3)`."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{"autocast": False, **kwargs})

    def call(self, inputs: Sequence[Any]) -> Capsules:
        capsules, transformations = inputs
        activations, dtype = capsules["activation"], at_least_float32(self.compute_dtype)
        poses, transformations = ops.cast(capsules["pose"], dtype), ops.cast(transformations, dtype)
        if len(transformations.shape) == 2:
            return capsule_dict(poses + transformations[:, None], activations, self.compute_dtype)
        # With all capsules' columns side by side, each sample takes one product.
        count = poses.shape[1]
        columns = ops.reshape(
            ops.swapaxes(ops.reshape(poses, (-1, count, 3, 3)), 1, 2), (-1, 3, 3 * count)
        )
        moved = ops.reshape(ops.matmul(transformations, columns), (-1, 3, count, 3))
        poses = ops.reshape(ops.swapaxes(moved, 1, 2), (-1, count, 9))
        return capsule_dict(poses, activations, self.compute_dtype)

    def compute_output_shape(self, input_shape: Sequence[Any]) -> CapsulesShape:
        return dict_shape(tuple(input_shape[0]["pose"]))


@saveable
class Generation(_HiddenLayer):
    """Sums what each capsule draws from its pose, times its presence, into one flat image."""

    def __init__(self, pixels: int, units: int, activation: Any, **kwargs: Any) -> None:
        super().__init__(units, activation, **kwargs)
        self.pixels = pixels

    def build(self, input_shape: Any) -> None:
        _, count, dim = input_shape["pose"]
        self.hidden_kernel = self._new_weight(
            "hidden_kernel", (count, dim, self.units), glorot_per_capsule(dim, self.units)
        )
        self.hidden_bias = self._new_weight("hidden_bias", (count, self.units))
        self.kernel = self._new_weight(
            "kernel",
            (count, self.units, self.pixels),
            glorot_per_capsule(self.units, self.pixels),
        )
        self.bias = self._new_weight("bias", (self.pixels,))

    def call(self, capsules: Capsules) -> Tensor:
        hidden = times_own_matrix(self._upcast(capsules["pose"]), self._upcast(self.hidden_kernel))
        hidden = self.activation(hidden + self._upcast(self.hidden_bias))
        # Scaling by the presence before the last product avoids forming one image for each capsule.
        gated = hidden * ops.expand_dims(self._upcast(capsules["activation"]), -1)
        kernel = ops.reshape(self._upcast(self.kernel), (-1, self.pixels))
        sums = ops.matmul(ops.reshape(gated, (-1, kernel.shape[0])), kernel)
        return saturating_cast(sums + self._upcast(self.bias), self.compute_dtype)

    def compute_output_shape(self, input_shape: Any) -> Shape:
        return (input_shape["pose"][0], self.pixels)


def glorot_per_capsule(fan_in: int, fan_out: int) -> keras.Initializer:
    """Glorot's rule for one capsule. Keras's would count the capsule axis in both fans."""
    limit = math.sqrt(6 / (fan_in + fan_out))
    return keras.initializers.RandomUniform(-limit, limit)
