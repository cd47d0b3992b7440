"""Helpers for layers that give capsules as a dict of pose and activation."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import keras
from keras import ops

from keras_capsules._common.types import Capsules, CapsulesShape, Shape, Tensor, shapes_of
from keras_capsules.ops._precision import at_least_float32, saturating_cast

_Layer = TypeVar("_Layer", bound=type[keras.Layer])


def dict_output(*keys: str) -> property:
    """Makes an `output` property that gives a dict with these keys, where Keras gives a list."""

    def output(layer: keras.Layer) -> Capsules:
        tensors = keras.Layer.output.fget(layer)
        if not isinstance(tensors, list):
            return tensors
        return keras.tree.pack_sequence_as(dict.fromkeys(sorted(keys), 0), tensors)

    return property(output)


def dict_shape(pose_shape: Shape) -> CapsulesShape:
    return {"pose": pose_shape, "activation": pose_shape[:-1]}


def capsule_dict(poses: Tensor, activations: Tensor, dtype: str) -> Capsules:
    """Casts the poses to `dtype`, and keeps the activations in at least float32.

    Routing divides by sums of activations, so in float16 the gradient of small ones overflows.
    """
    return {
        "pose": saturating_cast(poses, dtype),
        "activation": ops.cast(activations, at_least_float32(dtype)),
    }


def gives_capsule_dict(*, keeps_float32: bool = False) -> Callable[[_Layer], _Layer]:
    """Decorates a layer whose `call` returns a `capsule_dict`, and tells Keras of its dtypes.

    With `keeps_float32`, the poses too have at least float32 under any dtype policy.
    """

    def compute_output_spec(self: keras.Layer, inputs: Any, *args: Any, **kwargs: Any) -> Capsules:
        shapes = self.compute_output_shape(shapes_of(inputs))
        full = at_least_float32(self.compute_dtype)
        dtypes = {"pose": full if keeps_float32 else self.compute_dtype, "activation": full}
        return {name: keras.KerasTensor(shapes[name], dtypes[name]) for name in dtypes}

    def decorate(cls: _Layer) -> _Layer:
        cls.output, cls.compute_output_spec = dict_output("pose", "activation"), compute_output_spec
        return cls

    return decorate


def spec_with_input_dtypes(spec: Capsules, inputs: Capsules) -> Capsules:
    """For a layer that passes a dict on without casting it."""
    if not isinstance(inputs, Mapping):
        return spec
    return {name: keras.KerasTensor(spec[name].shape, inputs[name].dtype) for name in spec}
