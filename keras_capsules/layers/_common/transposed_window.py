"""The geometry of a transposed convolution, as ordinary convolutions whose outputs interleave.

With a stride of 2, even output positions read the kernel's odd taps, and odd positions the even
ones. Each such set of positions is a *phase*. Computing the phases apart skips the zeros that a
transposed convolution inserts, which in 3D are seven eighths of its input.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from keras import ops

from keras_capsules._common.arguments import invalid, one_of
from keras_capsules._common.types import Shape, Tensor
from keras_capsules.layers._common.window import Window


@dataclass(frozen=True)
class Phase(Window):
    """A window of stride 1 with its own padding.

    Attributes:
        margins: How many zeros go before and after each axis.
        kernel_taps: For each axis, which of the whole kernel's taps it has, from first to last.
    """

    margins: tuple[tuple[int, int], ...]
    kernel_taps: tuple[range, ...]

    def output_grid(self, grid: Shape) -> tuple[Any, ...]:
        axes = zip(grid, self.margins, self.spans, strict=True)
        return tuple(None if n is None else n + sum(margin) - span + 1 for n, margin, span in axes)

    def part_of(self, kernel: Tensor) -> Tensor:
        # One axis at a time, since TensorFlow slices and reverses tensors of few axes only.
        for axis, taps in enumerate(self.kernel_taps):
            kernel = ops.take(kernel, list(taps), axis)
        return kernel

    def _margins(self, axis: int, size: Any) -> tuple[Any, Any]:
        return self.margins[axis]


@dataclass(frozen=True)
class TransposedWindow(Window):
    """Places its kernel as `keras.layers.Conv2DTranspose` does."""

    @classmethod
    def checked(
        cls, rank: int, kernel_size: Any, strides: Any, padding: Any, dilation_rate: Any
    ) -> Self:
        one_of("padding", str(padding).lower(), ("valid", "same"))
        window = super().checked(rank, kernel_size, strides, padding, dilation_rate)
        if any(size < step for size, step in zip(window.kernel_size, window.strides, strict=True)):
            allowed = f"at least the strides, {window.strides}, or some outputs would get no vote"
            raise invalid("kernel_size", allowed, kernel_size)
        return window

    @property
    def min_input_size(self) -> tuple[int, ...]:
        return (1,) * self.rank

    @property
    def overhangs(self) -> tuple[int, ...]:
        """How much longer each axis of the output is than the input's times the stride."""
        axes = zip(self.spans, self.strides, strict=True)
        return tuple(span - stride if self.padding == "valid" else 0 for span, stride in axes)

    def output_grid(self, grid: Shape) -> tuple[Any, ...]:
        axes = zip(grid, self.strides, self.overhangs, strict=True)
        return tuple(None if size is None else size * stride + more for size, stride, more in axes)

    def mean_taps(self, grid: Shape) -> float:
        return sum(each.mean_taps(grid) for each in self.phases()) / math.prod(self.strides)

    def phases(self) -> Iterator[Phase]:
        """Gives phases of one output grid, in the order that `interleaved` takes."""
        for remainders in itertools.product(*map(range, self.strides)):
            taps, margins = zip(*map(self._along, range(self.rank), remainders), strict=True)
            sizes, steps = tuple(map(len, taps)), (1,) * self.rank
            yield Phase(sizes, steps, "explicit", self.dilation_rate, margins, taps)

    def interleaved(self, phases: Sequence[Tensor], inputs: Tensor) -> Tensor:
        batch, rest = ops.shape(inputs)[0], tuple(phases[0].shape[1:])
        grid, inner = next(self.phases()).output_grid_of(inputs), math.prod(rest)
        for axis, stride in reversed(list(enumerate(self.strides))):
            rows = [ops.reshape(each, (-1, inner)) for each in phases]
            starts = range(0, len(rows), stride)
            phases = [ops.concatenate(rows[start : start + stride], 1) for start in starts]
            grid[axis] = grid[axis] * stride
            inner = inner * grid[axis]
        whole = ops.reshape(phases[0], (batch, *grid, math.prod(rest)))
        wanted = self.output_grid_of(inputs)
        if any(more % stride for more, stride in zip(self.overhangs, self.strides, strict=True)):
            whole = whole[:, *map(slice, wanted)]
        return ops.reshape(whole, (batch, *wanted, *rest))

    def _along(self, axis: int, remainder: int) -> tuple[range, tuple[int, int]]:
        """Returns the taps and the margins for the outputs at `stride * m + remainder`."""
        stride, dilation = self.strides[axis], self.dilation_rate[axis]
        cropped = (self.spans[axis] - stride) // 2 if self.padding == "same" else 0
        # Tap t carries input m + offset to this output. Later taps carry earlier inputs.
        taps = range((remainder + cropped) % stride, self.kernel_size[axis], stride)[::-1]
        first, last = ((remainder + cropped - t * dilation) // stride for t in (taps[0], taps[-1]))
        return taps, (-first, last + math.ceil(self.overhangs[axis] / stride))
