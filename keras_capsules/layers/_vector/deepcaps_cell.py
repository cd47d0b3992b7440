"""The residual block of DeepCaps."""

import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_capsules._common.saving import saveable
from keras_capsules._common.types import Config, Shape, Tensor
from keras_capsules.layers._base import KernelLayer
from keras_capsules.layers._common.capsules import refuse_dict
from keras_capsules.layers._vector.deepcaps_conv import DeepCapsConv
from keras_capsules.layers._vector.initializers import CellKernel
from keras_capsules.layers._vector.primary import PrimaryCapsule2D
from keras_capsules.routing import Routing
from keras_capsules.routing._lookup import new_routing


@saveable
class DeepCapsCell(KernelLayer):
    """Four capsule convolutions, one of which is a skip around two others.

    With conv(x) a `same` convolution over all components of all types, without bias
    or routing, whose output is grouped into capsules and squashed:

        a   = conv(x)                      with `strides`
        out = conv(conv(a)) + skip(a)

    The sum is not squashed, so lengths can approach 2.

    Args:
        num_capsules: The number of output capsules at each position.
        capsule_dim: The number of components in each.
        kernel_size: The height and width of all four windows.
        strides: Those of the first convolution.
        skip_routing: None makes the skip a fourth conv. `"dynamic"`, or any other
            routing, makes it a `DeepCapsConv`, as in the paper's last cell.
        kernel_initializer: None selects the scale of the authors' code. Keras's usual
            initializers take the signal to zero within three cells.
        kernel_regularizer: Applies to all four kernels.
        kernel_constraint: Likewise.

    Attributes:
        entry: The first convolution.
        branch: The two that follow it.
        skip: The one beside those.

    Input shape:
        `(batch, height, width, capsules, dim)`, or a feature map, `(batch, height,
        width, channels)`.

    Output shape:
        `(batch, new_height, new_width, num_capsules, capsule_dim)`.

    Example:
        >>> kc.layers.DeepCapsCell(32, 4)(keras.Input((28, 28, 128))).shape
        (None, 14, 14, 32, 4)

    Reference:
        Rajasegaran et al., "DeepCaps: Going Deeper with Capsule Networks", 2019.
    """

    def __init__(
        self,
        num_capsules: int,
        capsule_dim: int,
        kernel_size: int | Sequence[int] = 3,
        *,
        strides: int | Sequence[int] = 2,
        skip_routing: str | Routing | Config | None = None,
        kernel_initializer: Any = None,
        kernel_regularizer: Any = None,
        kernel_constraint: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(kernel_initializer, kernel_regularizer, kernel_constraint, **kwargs)
        sizes = (num_capsules, capsule_dim, kernel_size)

        def conv(name: str, strides: int | Sequence[int] = 1) -> PrimaryCapsule2D:
            options = self._options(name, default_kernel=CellKernel())
            return PrimaryCapsule2D(*sizes, strides=strides, use_bias=False, **options)

        self.entry = conv("entry", strides)
        self.branch = [conv("branch_1"), conv("branch_2")]
        if skip_routing is not None:
            skip_routing = new_routing(skip_routing, self.dtype_policy, "skip_routing")
        self.skip = (
            conv("skip")
            if skip_routing is None
            else DeepCapsConv(*sizes, routing=skip_routing, **self._options("skip"))
        )
        self.num_capsules = self.entry.num_capsules
        self.capsule_dim = self.entry.capsule_dim
        self.kernel_size = self.entry.kernel_size
        self.strides = self.entry.strides

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        refuse_dict(inputs, type(self).__name__, "MatrixConvCapsule2D")
        return super().__call__(inputs, *args, **kwargs)

    @property
    def skip_routing(self) -> Routing | None:
        return self.skip.routing if isinstance(self.skip, DeepCapsConv) else None

    def build(self, input_shape: Shape) -> None:
        self.entry.build(_feature_shape(input_shape))
        shape = self.compute_output_shape(input_shape)
        for layer in self.branch:
            layer.build(_feature_shape(shape))
        self.skip.build(_feature_shape(shape) if self.skip_routing is None else shape)

    def call(self, inputs: Tensor) -> Tensor:
        x = entered = self.entry(_as_features(inputs))
        for layer in self.branch:
            x = layer(_as_features(x))
        skipped = self.skip(_as_features(entered) if self.skip_routing is None else entered)
        return ops.cast(x + skipped, self.compute_dtype)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return self.entry.compute_output_shape(_feature_shape(input_shape))

    def _options(self, name: str, default_kernel: keras.Initializer | None = None) -> Config:
        # An initializer that is used twice draws the same numbers twice, so each gets a copy.
        initializer = self.kernel_initializer
        if isinstance(initializer, keras.Initializer):
            initializer = initializer.clone()
        return {
            "padding": "same",
            "kernel_initializer": initializer or default_kernel,
            "kernel_regularizer": self.kernel_regularizer,
            "kernel_constraint": self.kernel_constraint,
            "trainable": self.trainable,
            "dtype": self.dtype_policy,
            "name": name,
        }


def _feature_shape(shape: Shape) -> Shape:
    """Merges the capsules at each position into channels."""
    if len(shape) not in (4, 5) or None in shape[3:]:
        raise ValueError(
            "DeepCapsCell expects vector capsules of shape (batch, height, width, capsules, "
            "dim), or a feature map of shape (batch, height, width, channels). Only the first "
            f"three sizes may be unknown. Received: shape {shape}."
        )
    return (*shape[:3], math.prod(filter(None, shape[3:])))


def _as_features(x: Tensor) -> Tensor:
    channels = _feature_shape(tuple(x.shape))[-1]
    return ops.reshape(x, (*ops.shape(x)[:3], channels))
