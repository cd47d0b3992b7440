"""Images and masks of any sizes in a temporary file, and the tiles that cover them."""

import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from keras_capsules._common.files import naming_failed_write
from keras_capsules._common.types import Array
from keras_capsules.datasets._pipeline.disk_array import more_room


@dataclass(frozen=True)
class Raster:
    """One image or mask, which is read and converted only as far as it is sliced."""

    path: Path
    shape: tuple[int, ...]
    stored: Callable[[], Array]
    convert: Callable[[Array], Array] = np.array

    def __getitem__(self, key: Any) -> Array:
        return np.asarray(self.convert(self.stored()[key]))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[:], dtype)

    def then(self, convert: Callable[[Array], Array]) -> "Raster":
        """Adds a further conversion."""
        return replace(self, convert=lambda values: convert(self.convert(values)))


class RasterFile:
    """A nameless temporary file of arrays."""

    def __init__(self) -> None:
        self._file, self._lock = tempfile.TemporaryFile(), threading.Lock()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def add(self, path: Path, values: Array) -> Raster:
        with self._lock, naming_failed_write(tempfile.gettempdir(), more_room()):
            offset, shape, dtype = self._file.seek(0, 2), values.shape, values.dtype
            self._file.write(np.ascontiguousarray(values).data)
            self._file.flush()

        def stored() -> Array:
            # Each read has its own map, since the pages of a lasting one would count as memory.
            with self._lock:
                return np.memmap(self._file, dtype, "r", offset, shape)

        return Raster(path, shape, stored)


class Tiles:
    """Tiles that cover some images or masks, as an array that stays on disk.

    The last tile of a row or column moves back inside its image. In a mask, the part that it then
    shares with its neighbour is void, so that every pixel counts once.

    Attributes:
        whole: The images or masks themselves. Each has a `path` and a `shape`, and becomes an
            array by slicing or by `np.asarray`.
        shape: `(tiles, height, width, channels)`, without the last for masks.
        filler: The value beyond the edges.
    """

    def __init__(self, whole: Sequence[Raster], size: Sequence[int], filler: int = 0) -> None:
        self.whole, self.filler = list(whole), filler
        self._places = np.array(
            [
                (number, top, left)
                for number, each in enumerate(self.whole)
                for top in range(0, each.shape[0], size[0])
                for left in range(0, each.shape[1], size[1])
            ]
        )
        self.shape = (len(self._places), *size, *self.whole[0].shape[2:])
        self.ndim = len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> Array:
        places, (height, width) = self._places[rows], self.shape[1:3]
        tiles = np.full((places.size // 3, *self.shape[1:]), self.filler, "float32")
        for tile, (number, top, left) in zip(tiles, places.reshape(-1, 3), strict=True):
            raster = self.whole[number]
            y, x = np.minimum((top, left), np.subtract(raster.shape[:2], (height, width))).clip(0)
            part = raster[y : y + height, x : x + width]
            tile[: part.shape[0], : part.shape[1]] = part
            if tile.ndim == 2:
                tile[: top - y] = tile[:, : left - x] = self.filler
        return tiles.reshape(*places.shape[:-1], *self.shape[1:])

    def __iter__(self) -> Iterator[Array]:
        return (self[row] for row in range(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[:], dtype)

    def of(self, images: Array) -> "Tiles":
        """Returns the tiles of those with these indices in `whole`."""
        return Tiles([self.whole[each] for each in images], self.shape[1:3], self.filler)

    def owners(self, rows: Array) -> Array:
        """Returns the index in `whole` of the image that each of these tiles is cut from."""
        return np.asarray(self._places[rows, 0])
