"""The softmax of a matrix convolution, in which all windows that cover a capsule compete for it."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from keras import ops

from keras_capsules._common.types import Tensor
from keras_capsules.layers._common.window import Window
from keras_capsules.routing._votes.softmax_scopes import SoftmaxScope

_Combine = Callable[[Tensor, Tensor], Tensor]


class OverlappingWindows(SoftmaxScope):
    """The parents of all the windows that cover a child compete for it.

    Logits must be `(parents, batch * output_positions, taps * types)`. An *edge* is one tap of
    the window at one output position, so each parent has one logit for each edge and type.

    Args:
        window: One without padding.
        shape: `(batch, *grid, types)` of its input. Sizes may be tensors.
    """

    name = "windows"

    def __init__(self, window: Window, shape: Sequence[Any]) -> None:
        self._window = window
        self._batch, *self._grid, self._types = shape

    def num_positions(self, dtype: str) -> Tensor:
        children = math.prod(self._window.kernel_size) * self._types
        positions = math.prod(self._window.output_grid(self._grid))
        return self._sum(ops.ones((self._batch * positions, children), dtype))

    def softmax(self, logits: Tensor, parent_axis: int, *, leaky: bool) -> Tensor:
        # With huge logits, exp(logits - logsumexp) would lose the sum to rounding.
        largest = self._max(ops.max(ops.stop_gradient(logits), 0, initial=-math.inf))
        if leaky:
            largest = ops.relu(largest)
        weights = ops.exp(logits - largest)
        sums = self._sum(ops.sum(weights, 0))
        return weights * (1.0 / (sums + ops.exp(largest * -1.0) if leaky else sums))

    def log_softmax(self, logits: Tensor, parent_axis: int) -> Tensor:
        shifted = logits - self._max(ops.max(logits, 0))
        return shifted - ops.log(self._sum(ops.sum(ops.exp(shifted), 0)))

    def _max(self, values: Tensor) -> Tensor:
        """Gives each edge the largest value among the edges that read the same input position."""
        return self._across_windows(values, ops.maximum, -math.inf)

    def _sum(self, values: Tensor) -> Tensor:
        return self._across_windows(values, ops.add, 0)

    def _across_windows(self, values: Tensor, combine: _Combine, neutral: float) -> Tensor:
        """Combines the edges at each input position, and cuts the result into windows again."""
        window, x = self._window, values
        outputs = window.output_grid(self._grid)
        for axis, taps in enumerate(window.kernel_size):
            done = self._batch * math.prod(self._grid[:axis])
            channels = math.prod(window.kernel_size[axis + 1 :]) * self._types
            later = math.prod(outputs[axis + 1 :])
            x = ops.swapaxes(ops.reshape(x, (done * outputs[axis], later, taps, channels)), 1, 2)
            x = ops.reshape(x, (done, outputs[axis], taps, later * channels))
            x = functools.reduce(combine, self._on_input_axis(x, axis, neutral))
        grid = ops.reshape(x, (self._batch, *self._grid, self._types))
        return ops.reshape(window.patches(grid), ops.shape(values))

    def _on_input_axis(self, x: Tensor, axis: int, neutral: float) -> Iterator[Tensor]:
        """Moves `(rows, outputs, taps, channels)` to the positions that the taps read.

        Taps that are less than a stride apart never meet, so they move together. This uses slices
        and padding, since an NPU cannot gather.
        """
        stride, size = self._window.strides[axis], self._grid[axis]
        rows, outputs, taps, channels = ops.shape(x)
        for first in range(0, taps, stride):
            part = x[:, :, first : first + stride]
            if gap := stride - min(stride, taps - first):
                part = ops.pad(part, [(0, 0), (0, 0), (0, gap), (0, 0)], constant_values=neutral)
            part = ops.reshape(part, (rows, outputs * stride, channels))
            margins = (first * self._window.dilation_rate[axis], self._window.spans[axis] + stride)
            part = ops.pad(part, [(0, 0), margins, (0, 0)], constant_values=neutral)
            yield ops.slice(part, (0, 0, 0), (rows, size, channels))
