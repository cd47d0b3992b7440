"""Moving arrays to and from the kernels' layout, `(tiles, ..., LANES)`.

A row is one output position of one sample, and a *tile* is as many rows as a vector has lanes.
Rows that fill the last tile are zero.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self, TypeAlias

import numpy as np

from keras_capsules._common.types import Array
from keras_capsules.routing._kernels.buffers import empty
from keras_capsules.routing._kernels.compiler import kernel
from keras_capsules.routing._kernels.geometry import Geometry
from keras_capsules.routing._kernels.simd import LANES, QUAD
from keras_capsules.routing._kernels.threads import run_over

Sizes: TypeAlias = tuple[int, ...]
Range: TypeAlias = tuple[int, int]

# Copying a single float costs about as much as this many multiply-adds in vectors.
_COPY_WORK = 16
# So many channels of a tile stay in the first-level cache while its lanes are filled one by one.
_CHANNELS_AT_ONCE = 128


def carve(memory: Array, shapes: Mapping[str, Sizes]) -> dict[str, Array]:
    """Cuts one flat array into several."""
    pieces = np.split(memory, np.cumsum([math.prod(each) for each in shapes.values()])[:-1])
    return {name: x.reshape(shape) for (name, shape), x in zip(shapes.items(), pieces, strict=True)}


def whole_quads(size: int) -> int:
    return -(-size // QUAD) * QUAD


def as_input(array: Array, quad_axes: int = 0) -> Array:
    """Pads the last axes to whole quads. It is read-only, or Numba would compile for both kinds."""
    margins = [(0, 0)] * (array.ndim - quad_axes)
    margins += [(0, -size % QUAD) for size in array.shape[array.ndim - quad_axes :]]
    view = np.ascontiguousarray(
        np.pad(array, margins) if any(after for _, after in margins) else array
    ).view()
    view.flags.writeable = False
    return view


def to_tiles(x: Array) -> Array:
    """Turns `(rows, capsules, dim)` into `(tiles, capsules, whole_quads(dim), LANES)`."""
    rows = Rows.plain(len(x))
    return rows.gather(x, empty(rows.tiles, x.shape[1], whole_quads(x.shape[2]), LANES))


def from_tiles(tiled: Array, shape: Sizes) -> Array:
    return Rows.plain(shape[0]).scatter(tiled, shape)


@dataclass(frozen=True)
class Rows:
    """Which positions of the input each row reads.

    Attributes:
        sources: `(output_positions, taps)`: input positions, or -1 for padding.
        taps_are_children: True if each tap and type makes a child, as in a matrix convolution.
            Otherwise each type is one child, with all its taps as components.
    """

    batch: int
    input_positions: int
    sources: Array
    taps_are_children: bool = False

    @classmethod
    def plain(cls, count: int) -> Self:
        """Rows that each read one row of the input."""
        return cls(count, 1, np.zeros((1, 1), np.int64))

    @classmethod
    def of(cls, geometry: Geometry, shape: Sizes) -> Self:
        """The rows that a layer makes of an input of this shape."""
        batch, grid = shape[0], shape[1:-2]
        if not grid or geometry.sources is None:
            return cls.plain(batch)
        return cls(batch, math.prod(grid), geometry.sources(grid), geometry.is_matrix)

    @property
    def count(self) -> int:
        return self.batch * len(self.sources)

    @property
    def tiles(self) -> int:
        return -(-self.count // LANES)

    def children_shape(self, types: int, dim: int) -> tuple[int, int]:
        taps = self.sources.shape[1]
        return (taps * types, dim) if self.taps_are_children else (types, taps * dim)

    def check_fits(self, shape: Sizes, kernel: Sizes) -> None:
        """Kernels check no index, and a graph may not have known these sizes when it was traced."""
        children, child_dim = self.children_shape(*shape[-2:])
        if kernel[:-3] not in ((), (children,)) or child_dim != kernel[-2]:
            raise ValueError(
                f"The layer was built for {kernel[0] if len(kernel) == 4 else 'any number of'} "
                f"input capsules of {kernel[-2]} components. Received: {children} of {child_dim}."
            )

    def gather(self, x: Array, out: Array | None = None) -> Array:
        """Turns `(batch, *grid, types, dim)` into `(tiles, children, components, LANES)`.

        If `out` has more components than that, the others become zero.
        """
        *_, types, dim = x.shape
        children, components = self.children_shape(types, dim)
        out = empty(self.tiles, children, components, LANES) if out is None else out
        out[:, :, components:] = out[self.count // LANES :] = 0
        flat = as_input(x.reshape(self.batch, self.input_positions, types * dim))
        places, tiled = self._places(out, types, dim)
        run_over(self.tiles, out.size * _COPY_WORK, _gather, flat, self.sources, places, tiled)
        return out

    def scatter(self, tiled: Array, shape: Sizes, *, largest: bool = False) -> Array:
        """Undoes `gather`. Where rows read the same value, it gives their sum or maximum."""
        *_, types, dim = shape
        out = empty(self.batch, self.input_positions, types * dim)
        arguments = (out, self.sources, *self._places(tiled, types, dim), largest)
        run_over(self.batch, tiled.size * _COPY_WORK, _scatter, *arguments)
        return out.reshape(shape)

    def _places(self, tiled: Array, types: int, dim: int) -> tuple[Array, Array]:
        """Returns the place in a flattened tile of each tap's channels, and the tiles so flat."""
        tiles, children, components, _ = tiled.shape
        taps = self.sources.shape[1]
        places: Array = np.arange(children * components, dtype=np.uint32).reshape(
            children, components
        )
        places = places[:, : self.children_shape(types, dim)[1]]
        if not self.taps_are_children:
            places = places.reshape(types, taps, dim).swapaxes(0, 1)
        flat = tiled.reshape(tiles, children * components, LANES)
        return np.ascontiguousarray(places.reshape(taps, types * dim)), flat


@kernel
def _gather(tiles: Range, x: Array, sources: Array, places: Array, out: Array) -> None:
    (positions, taps), channels = sources.shape, x.shape[2]
    for tile in range(*tiles):
        for tap in range(taps):
            for start in range(0, channels, _CHANNELS_AT_ONCE):
                stop = min(start + _CHANNELS_AT_ONCE, channels)
                for lane in range(min(LANES, len(x) * positions - tile * LANES)):
                    sample, position = divmod(tile * LANES + lane, positions)
                    source = sources[position, tap]
                    # Unsigned indices spare Numba a test for negative ones.
                    for channel in range(np.uint64(start), np.uint64(stop)):
                        value = x[sample, source, channel] if source >= 0 else np.float32(0)
                        out[tile, places[tap, channel], lane] = value


@kernel
def _scatter(
    samples: Range, out: Array, sources: Array, places: Array, tiled: Array, largest: bool
) -> None:
    (positions, taps), channels = sources.shape, out.shape[2]
    for sample in range(*samples):
        for source in range(out.shape[1]):
            for channel in range(channels):
                out[sample, source, channel] = -np.inf if largest else 0.0
        for position in range(positions):
            tile, lane = divmod(sample * positions + position, LANES)
            for tap in range(taps):
                source = sources[position, tap]
                for channel in range(channels if source >= 0 else 0):
                    old, new = out[sample, source, channel], tiled[tile, places[tap, channel], lane]
                    out[sample, source, channel] = max(old, new) if largest else old + new
