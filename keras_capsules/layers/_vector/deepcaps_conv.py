"""The routed convolution of DeepCaps."""

from collections.abc import Sequence
from typing import Any

import keras

from keras_capsules._common.saving import saveable
from keras_capsules._common.types import Config, Shape
from keras_capsules.layers._vector.conv import BaseConvCapsule
from keras_capsules.layers._vector.initializers import assumed_positions, whole_grid_kernel
from keras_capsules.routing import Routing
from keras_capsules.routing._votes.softmax_scopes import WholeGrid

_NOT_ARGUMENTS = {"share_weights", "initial_gain"}


@saveable
class DeepCapsConv(BaseConvCapsule):
    """Routes each input type to the places and types in an image that agree with it.

    This is the paper's ConvCaps3D. Its 3D convolution, whose depth stride is one
    capsule, equals one 2D kernel shared by all input types i. Unlike in `ConvCapsule2D`,
    the output types j at all positions p compete for each input type:

        c_pij = exp(b_pij) / sum over p' and j' of exp(b_p'ij')
        v_pj  = squash(sum_i c_pij U_pij + bias_j)

    So outputs are shorter on a larger grid, and the paper uses the layer on small ones.
    For a softmax at each position, use `ConvCapsule2D(share_weights=True)`. Squash and
    the order of axes follow the paper, where the authors' code differs from it. The
    remaining arguments mean what they do in `ConvCapsule2D`.

    Args:
        kernel_initializer: None selects a normal distribution scaled to the grid.
        bias_initializer: None selects the authors' constant, 0.1.

    Attributes:
        routing: The layer's own copy of the algorithm, with any weights that it has.
        kernel: `(*kernel_size, num_capsules, input_dim, capsule_dim)`.
        bias: `(num_capsules, capsule_dim)`, or None.

    Input shape:
        `(batch, height, width, capsules, input_dim)`. The grid's size may be unknown.

    Output shape:
        `(batch, new_height, new_width, num_capsules, capsule_dim)`.

    Example:
        >>> layer = kc.layers.DeepCapsConv(32, 8)
        >>> layer(keras.Input((2, 2, 32, 8))).shape, layer.count_params()
        ((None, 2, 2, 32, 8), 18688)

    Reference:
        Rajasegaran et al., "DeepCaps: Going Deeper with Capsule Networks", 2019.
    """

    _rank = 2
    _softmax_scope = WholeGrid.name

    def __init__(
        self,
        num_capsules: int,
        capsule_dim: int,
        kernel_size: int | Sequence[int] = 3,
        *,
        strides: int | Sequence[int] = 1,
        padding: str = "same",
        dilation_rate: int | Sequence[int] = 1,
        routing: str | Routing | Config = "dynamic",
        use_bias: bool = True,
        kernel_initializer: Any = None,
        bias_initializer: Any = None,
        **kwargs: Any,
    ) -> None:
        if refused := sorted(kwargs.keys() & _NOT_ARGUMENTS):
            raise ValueError(
                "DeepCapsConv always shares its kernel, and scales it to the grid. Received: "
                f"`{refused[0]}`. Leave that out, or use `ConvCapsule2D`."
            )
        super().__init__(
            num_capsules,
            capsule_dim,
            kernel_size,
            strides=strides,
            padding=padding,
            dilation_rate=dilation_rate,
            routing=routing,
            share_weights=True,
            use_bias=use_bias,
            kernel_initializer=kernel_initializer,
            bias_initializer=bias_initializer or keras.initializers.Constant(0.1),
            **kwargs,
        )

    def get_config(self) -> Config:
        config = super().get_config()
        return {name: value for name, value in config.items() if name not in _NOT_ARGUMENTS}

    def _default_initializer(self, input_shape: Shape) -> keras.Initializer:
        positions = assumed_positions(self.compute_output_shape(input_shape)[1:-2])
        return whole_grid_kernel(
            input_shape[-2] or 0,
            positions * self.num_capsules,
            self.capsule_dim,
            self._window.mean_taps(input_shape[1:-2]),
        )
