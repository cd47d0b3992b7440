"""Squash as a layer."""

from typing import Any

import keras
from keras import ops

from keras_capsules._common.arguments import invalid, one_of
from keras_capsules._common.saving import saveable
from keras_capsules._common.types import Config, Shape, Tensor
from keras_capsules.layers._common.capsules import refuse_dict
from keras_capsules.ops import exponential_squash, squash

_KINDS = {"quadratic": squash, "exponential": exponential_squash}


@saveable
class Squash(keras.layers.Layer):
    """Turns vectors into capsules by shrinking each to a length below one.

    Args:
        axis: The axis that holds one vector's components.
        kind: `"quadratic"` for `kc.ops.squash`, or `"exponential"` for
            `kc.ops.exponential_squash`, which goes with self-attention routing.

    Input shape:
        Any.

    Output shape:
        The same.

    Example:
        >>> features = keras.layers.Reshape((-1, 8))(keras.Input((64,)))
        >>> kc.layers.Squash()(features).shape
        (None, 8, 8)
    """

    def __init__(self, *, axis: int = -1, kind: str = "quadratic", **kwargs: Any) -> None:
        # Casting the input to float16 could overflow, so only the squashed result is cast.
        super().__init__(**{"autocast": False, **kwargs})
        if not isinstance(axis, int):
            raise invalid("axis", "an integer", axis)
        self.axis = axis
        self.kind = one_of("kind", kind, _KINDS)
        self.supports_masking = True

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        refuse_dict(inputs, type(self).__name__)
        return super().__call__(inputs, *args, **kwargs)

    def build(self, input_shape: Shape) -> None:
        if not 0 < abs(self.axis) < len(input_shape):
            allowed = f"an axis of {tuple(input_shape)} other than the batch"
            raise invalid("axis", allowed, self.axis)

    def call(self, inputs: Tensor) -> Tensor:
        return ops.cast(_KINDS[self.kind](inputs, self.axis), self.compute_dtype)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return tuple(input_shape)

    def get_config(self) -> Config:
        return {**super().get_config(), "axis": self.axis, "kind": self.kind}
