"""The base class of the capsule layers that have a kernel."""

import math
from typing import Any

import keras
from keras import ops

from keras_capsules._common.arguments import boolean
from keras_capsules._common.forms import is_quantization_aware
from keras_capsules._common.memory import memory_shortage
from keras_capsules._common.saving import constructor_config
from keras_capsules._common.types import Config, Shape, Tensor
from keras_capsules.ops._fake_quantization import fake_quantize, fake_quantize_kernel

# Initializing a kernel, and rearranging it for routing, hold this many copies of it at once.
_COPIES_OF_KERNEL = 3


class KernelLayer(keras.layers.Layer):
    """Keeps the Keras options of a kernel and an optional bias, and creates those weights.

    The config has every argument of a subclass's constructor, from the attribute of that name.
    An initializer of None selects the layer's own default, which depends on its geometry.
    Keras's autocasting is off, because a cast of the inputs to float16 could overflow.
    """

    def __init__(
        self, initializer: Any, regularizer: Any, constraint: Any, /, **kwargs: Any
    ) -> None:
        super().__init__(**{"autocast": False, **kwargs})
        self.kernel_initializer = keras.initializers.get(initializer)
        self.kernel_regularizer = keras.regularizers.get(regularizer)
        self.kernel_constraint = keras.constraints.get(constraint)

    def get_config(self) -> Config:
        return {**super().get_config(), **constructor_config(self)}

    def _set_bias_options(
        self, use_bias: bool, initializer: Any, regularizer: Any, constraint: Any
    ) -> None:
        self.use_bias = boolean("use_bias", use_bias)
        self.bias_initializer = keras.initializers.get(initializer)
        self.bias_regularizer = keras.regularizers.get(regularizer)
        self.bias_constraint = keras.constraints.get(constraint)

    def _add_kernel(self, shape: Shape, default_initializer: Any, name: str = "kernel") -> Tensor:
        if shortage := memory_shortage(_COPIES_OF_KERNEL * 4 * math.prod(filter(None, shape))):
            raise ValueError(
                f"The {name} of {type(self).__name__} '{self.name}', of shape {tuple(shape)}, "
                f"needs {shortage}. Shrink the images or the grid of capsules ahead of it, or use "
                "fewer or smaller capsules."
            )
        return self.add_weight(
            name=name,
            shape=shape,
            initializer=self.kernel_initializer or default_initializer,
            regularizer=self.kernel_regularizer,
            constraint=self.kernel_constraint,
            autocast=False,
        )

    def _add_bias(
        self, shape: Shape, default_initializer: Any = "zeros", name: str = "bias"
    ) -> Any:
        if not self.use_bias:
            return None
        return self.add_weight(
            name=name,
            shape=shape,
            initializer=self.bias_initializer or default_initializer,
            regularizer=self.bias_regularizer,
            constraint=self.bias_constraint,
            autocast=False,
        )

    def _read_kernel(self, dtype: str, *, per_channel: bool = False) -> Tensor:
        """Returns the kernel for a call. `per_channel` says how an int8 file would round it."""
        if not is_quantization_aware(self):
            return ops.cast(self.kernel, dtype)
        return ops.cast(fake_quantize_kernel(self.kernel, [-1] if per_channel else []), dtype)

    def _read_bias(self, dtype: str) -> Tensor | None:
        return None if self.bias is None else ops.cast(self.bias, dtype)

    def _fake_quantized(self, x: Tensor) -> Tensor:
        """Rounds `x` during quantization-aware training, and otherwise leaves it alone."""
        return fake_quantize(x) if is_quantization_aware(self) else x
