"""The geometry of a sliding window over a grid of any rank."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from keras import ops

from keras_capsules._common.arguments import invalid, one_of, positive_ints
from keras_capsules._common.backend import fail_in_graph_unless
from keras_capsules._common.forms import current_form
from keras_capsules._common.types import Array, Shape, Tensor

GRID_AXES = {1: "steps", 2: "height, width", 3: "depth, height, width"}


@dataclass(frozen=True)
class Window:
    """The arguments of a Keras convolution that decide where its kernel is placed.

    The placement is Keras's, with one exception. Keras's strided `same` padding depends on the
    input's size. Over a sequence, this window's does not.
    """

    kernel_size: tuple[int, ...]
    strides: tuple[int, ...]
    padding: str
    dilation_rate: tuple[int, ...]

    @classmethod
    def checked(
        cls, rank: int, kernel_size: Any, strides: Any, padding: Any, dilation_rate: Any
    ) -> Self:
        """Builds a window from a user's arguments."""
        paddings = ("valid", "same", "causal") if rank == 1 else ("valid", "same")
        window = cls(
            positive_ints("kernel_size", kernel_size, rank),
            positive_ints("strides", strides, rank),
            one_of("padding", str(padding).lower(), paddings),
            positive_ints("dilation_rate", dilation_rate, rank),
        )
        if max(window.strides) > 1 and max(window.dilation_rate) > 1:
            raise invalid("strides", "1 when `dilation_rate` is above 1", strides)
        return window

    @property
    def rank(self) -> int:
        return len(self.kernel_size)

    @property
    def spans(self) -> tuple[int, ...]:
        """How far the window reaches along each axis, gaps included."""
        sizes = zip(self.kernel_size, self.dilation_rate, strict=True)
        return tuple((size - 1) * dilation + 1 for size, dilation in sizes)

    @property
    def min_input_size(self) -> tuple[int, ...]:
        """The smallest input that gives one output position."""
        return self.spans if self.padding == "valid" else (1,) * self.rank

    def output_grid(self, grid: Shape) -> tuple[Any, ...]:
        """Takes and gives sizes as integers, None or tensors."""
        axes = zip(grid, self.min_input_size, self.strides, strict=True)
        return tuple(
            None if size is None else (size - least) // stride + 1 for size, least, stride in axes
        )

    def output_grid_of(self, inputs: Tensor) -> list[Any]:
        """Returns a tensor's output grid. Unknown sizes are checked when the graph runs."""
        grid = list(self.output_grid(ops.shape(inputs)[1 : self.rank + 1]))
        for axis, size in enumerate(grid):
            if not isinstance(size, int):
                rule = f"input_must_be_at_least_{'x'.join(map(str, self.min_input_size))}"
                grid[axis] = size * ops.cast(fail_in_graph_unless(size > 0, rule), "int32")
        return grid

    def on_grid(self, rows: Tensor, inputs: Tensor) -> Tensor:
        """Turns `(batch * output_positions, ...)` into `(batch, *output_grid, ...)`."""
        grid = self.output_grid_of(inputs)
        return ops.reshape(rows, (ops.shape(inputs)[0], *grid, *rows.shape[1:]))

    def phases(self) -> Iterator["Window"]:
        """Gives the windows whose outputs make up this one's. Only a transposed one has several."""
        yield self

    def part_of(self, kernel: Tensor) -> Tensor:
        """Returns the taps that this phase has, of a kernel whose first axes are the window's."""
        return kernel

    def interleaved(self, phases: Sequence[Tensor], inputs: Tensor) -> Tensor:
        """Works as `on_grid`, with the rows of each phase."""
        return self.on_grid(phases[0], inputs)

    def mean_taps(self, grid: Shape) -> float:
        """How many of the window's taps fall on the input, and not on padding, on average."""
        counts = []
        for axis, size in enumerate(grid):
            if size is None:
                counts.append(float(self.kernel_size[axis]))
                continue
            is_input = np.pad(np.ones(size), self._margins(axis, size))
            counts.append(sum(is_input[tap].mean() for tap in self.taps(axis)))
        # A dilated window can miss a tiny input altogether.
        return max(1.0, math.prod(counts))

    def check_fits(self, grid: Shape, layer_name: str) -> None:
        if any(size is not None and size < 1 for size in self.output_grid(grid)):
            fix = ', a smaller `kernel_size` or `padding="same"`' if self.padding == "valid" else ""
            raise ValueError(
                f"{layer_name} with kernel_size={self.kernel_size} needs an input of at "
                f"least {'x'.join(map(str, self.min_input_size))}. Received: "
                f"{'x'.join(map(str, grid))}. Use a larger input{fix}."
            )

    def taps(self, axis: int) -> list[slice]:
        """Returns the slice of a padded axis that each tap, or kernel position, reads."""
        span = self.spans[axis]
        return [
            slice(start, start + 1 - span or None, self.strides[axis])
            for start in range(0, span, self.dilation_rate[axis])
        ]

    def convolve(self, inputs: Tensor, kernel: Tensor) -> Tensor:
        if self.rank == 3 and current_form().is_exported:
            # TFLite's 3D convolution has no integer kernel, and cannot be dilated.
            return self._convolve_in_2d(inputs, kernel)
        # TensorFlow's own 3D "same" padding has three faults. With oneDNN, the kernel's gradient
        # is up to 100 times slower on AVX2, and can be wrong in bfloat16 on AVX-512. Without
        # oneDNN, a window below its stride is misplaced. 2D has only the second, on narrow inputs.
        pads_here = self.rank != 2 or is_too_narrow_for_onednn(inputs, self.strides)
        return ops.conv(
            self._padded(inputs) if pads_here else inputs,
            kernel,
            strides=self.strides,
            padding="valid" if pads_here else self.padding,
            dilation_rate=self.dilation_rate,
            data_format="channels_last",
        )

    def patches(self, inputs: Tensor) -> Tensor:
        """Turns `(batch, *grid, channels)` into `(batch, *output_grid, taps * channels)`."""
        x = self._padded(inputs)
        # This uses slices because `extract_patches` does not convert to TFLite in every mode.
        for axis in reversed(range(self.rank)):
            x = ops.concatenate([_read(x, axis + 1, tap) for tap in self.taps(axis)], -1)
        return x

    def sources(self, grid: tuple[int, ...]) -> Array:
        """Returns the input position of each `(output_position, tap)`, with -1 for padding."""
        return _sources(self, grid)

    def means(self, inputs: Tensor) -> Tensor:
        """Averages `(batch, *grid, channels)` over each window, with padding as zeros."""
        sums = self._padded(inputs)
        for axis in range(self.rank):
            first, *others = (_read(sums, axis + 1, tap) for tap in self.taps(axis))
            sums = sum(others, first)
        return sums * (1 / math.prod(self.kernel_size))

    def padded_grid(self, grid: Sequence[Any]) -> list[Any]:
        return [size + sum(self._margins(axis, size)) for axis, size in enumerate(grid)]

    def _convolve_in_2d(self, inputs: Tensor, kernel: Tensor) -> Tensor:
        """Convolves a volume in 2D, with each window's slices side by side as channels."""
        padded = self._padded(inputs)
        slabs = ops.concatenate([_read(padded, 1, tap) for tap in self.taps(0)], -1)
        batch, depth, *image = ops.shape(slabs)
        kernel = ops.reshape(ops.moveaxis(kernel, 0, 2), (*kernel.shape[1:3], -1, kernel.shape[-1]))
        plane = Window(self.kernel_size[1:], self.strides[1:], "valid", self.dilation_rate[1:])
        outputs = plane.convolve(ops.reshape(slabs, (-1, *image)), kernel)
        return ops.reshape(outputs, (batch, depth, *ops.shape(outputs)[1:]))

    def _padded(self, inputs: Tensor) -> Tensor:
        if self.padding == "valid":
            return inputs
        margins = [self._margins(*each) for each in enumerate(ops.shape(inputs)[1:-1])]
        # With oneDNN, TensorFlow fuses a plain `Pad` into a 3D convolution even where the gradient
        # needs it, and then logs an error. Given a tensor to pad with, it uses another op.
        zero = ops.zeros((), inputs.dtype) if self.rank == 3 and current_form().is_unfused else None
        return ops.pad(inputs, [(0, 0), *margins, (0, 0)], constant_values=zero)

    def _margins(self, axis: int, size: Any) -> tuple[Any, Any]:
        """Returns how many zeros go before and after one axis."""
        margin: Any = 0 if self.padding == "valid" else self.spans[axis] - 1
        if self.padding == "causal":
            return margin, 0
        if self.padding == "same" and self.rank > 1 and self.strides[axis] > 1:
            margin = margin - (size - 1) % self.strides[axis]
            margin = max(margin, 0) if isinstance(margin, int) else ops.maximum(margin, 0)
        return margin // 2, margin - margin // 2


def is_too_narrow_for_onednn(inputs: Tensor, strides: Sequence[int]) -> bool:
    """True if oneDNN's "same" padding may leave uninitialised memory in the kernel's gradient.

    It does so on AVX-512 for a bfloat16 input that is narrower than the stride, which one of
    unknown width may turn out to be.
    """
    is_narrow = (inputs.shape[-2] or 1) < strides[-1]
    return current_form().is_unfused and is_narrow and inputs.dtype == "bfloat16"


@functools.lru_cache(64)
def _sources(window: Window, grid: tuple[int, ...]) -> Array:
    positions = np.arange(math.prod(grid), dtype="int64").reshape(grid)
    margins = [window._margins(*each) for each in enumerate(grid)]
    padded = np.pad(positions, margins, constant_values=-1)
    taps = itertools.product(*map(window.taps, range(window.rank)))
    return np.stack([padded[each].ravel() for each in taps], -1)


def _read(x: Tensor, axis: int, tap: slice) -> Tensor:
    if tap.step > 1:
        return x[*[slice(None)] * axis, tap]
    # The gradient of indexing is several times slower than that of `ops.slice`.
    start, size = [0] * len(x.shape), list(ops.shape(x))
    start[axis] = tap.start
    size[axis] += (tap.stop or 0) - tap.start
    return ops.slice(x, start, size)
