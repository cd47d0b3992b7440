"""The softmax of a matrix convolution, in which all windows that cover a capsule compete for it."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from keras import ops

from keras_capsules._common.types import Tensor
from keras_capsules.layers._common.window import Window
from keras_capsules.routing._votes.softmax_scopes import SoftmaxScope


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
        self._num_edges = math.prod((*window.output_grid(self._grid), *window.kernel_size))
        self._edges, self._exists = _edges_by_position(window, self._grid)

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
        gathered = ops.where(self._exists, self._gathered(values), -math.inf)
        return self._spread(ops.max(gathered, 1, initial=-math.inf), values)

    def _sum(self, values: Tensor) -> Tensor:
        gathered = self._gathered(values) * ops.cast(self._exists, values.dtype)
        return self._spread(ops.sum(gathered, 1), values)

    def _gathered(self, values: Tensor) -> Tensor:
        """Returns `(batch, edges_of_a_position, positions, types)`."""
        by_edge = ops.reshape(values, (self._batch, self._num_edges, self._types))
        return ops.take(by_edge, self._edges, axis=1)

    def _spread(self, by_position: Tensor, like: Tensor) -> Tensor:
        grid = ops.reshape(by_position, (self._batch, *self._grid, self._types))
        return ops.reshape(self._window.patches(grid), ops.shape(like))


def _edges_by_position(window: Window, grid: Sequence[Any]) -> tuple[Tensor, Tensor]:
    """Lists the edges that read each input position, as `(most_edges, positions)`.

    Positions with fewer edges fill up with edge 0. The second table marks the real ones.
    """
    # These are the offsets of the taps that can meet at one position, a whole stride apart.
    steps = list(
        itertools.product(*map(range, [0] * window.rank, window.kernel_size, window.strides))
    )
    flat_positions = ops.arange(math.prod(grid), dtype="int32")
    outputs, taps, exists = 0, 0, True
    for axis, count in enumerate(window.output_grid(grid)):
        side, stride = window.kernel_size[axis], window.strides[axis]
        position = flat_positions // math.prod(grid[axis + 1 :]) % grid[axis]
        tap = position % stride + ops.array([[each[axis]] for each in steps], "int32")
        output = (position - tap * window.dilation_rate[axis]) // stride
        exists = (tap < side) & (output >= 0) & (output < count) & exists
        outputs, taps = outputs * count + output, taps * side + tap
    edges = ops.where(exists, outputs * math.prod(window.kernel_size) + taps, 0)
    return edges, ops.expand_dims(exists, 2)
