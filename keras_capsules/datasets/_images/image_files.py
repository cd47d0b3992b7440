"""Image files that act as one array, and stay on disk."""

import copy
import math
import os
import tempfile
import threading
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import numpy as np

from keras_capsules._common.arguments import invalid
from keras_capsules._common.files import naming_failed_write, raise_for_unreadable
from keras_capsules._common.types import Array
from keras_capsules.datasets._images.decode import from_0_to_1, quiet_pillow, read_image
from keras_capsules.datasets._images.pixels import with_channels
from keras_capsules.datasets._pipeline.disk_array import check_room, more_room

# Lossy formats tint grey by up to this many levels.
_GREY_TOLERANCE = 3
_FILES_AT_ONCE = 64
_MAX_THREADS = 8
_ARRAY_METHODS = {"astype", "clip", "copy", "max", "mean", "min", "reshape", "std", "sum"}


class ImageFiles(np.lib.mixins.NDArrayOperatorsMixin):
    """What `load` and `load_images` make of files: `(count, height, width, channels)`.

    Each file is decoded once, into a nameless temporary file. Indexing reads just the rows that
    it asks for, and gives an array. `Dataset.batches` streams them. Whatever needs a whole
    array, such as `x.mean()` or `model.fit(x, y)`, brings all of them into memory.

    Attributes:
        paths: The file of each image.
        shape: As an array's.
    """

    dtype = np.dtype("float32")
    ndim = 4

    def __init__(self, paths: Sequence[Path], size: tuple[int, int], channels: int | None) -> None:
        if channels not in (None, 1, 3):
            raise invalid("channels", "1 or 3 for image files, which are grey or RGB", channels)
        # A path object takes five times the memory of its text.
        self._names = np.array([str(each) for each in paths], object)
        self._store = _Store(paths, size)
        self._rows = np.arange(len(paths))
        self._channels = channels or (1 if self._store.is_grey else 3)

    @property
    def paths(self) -> list[Path]:
        return [Path(each) for each in self._names[self._rows]]

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self), *self._store.shape[:2], self._channels)

    def subset(self, rows: Any) -> Self:
        """Chooses images, as indexing does, without reading them."""
        chosen = copy.copy(self)
        chosen._rows = self._rows[rows]
        return chosen

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, key: Any) -> Array:
        first, *rest = key if isinstance(key, tuple) else (key,)
        if first is Ellipsis or first is None or np.ndim(first) > 1:
            return np.asarray(self[:][key])
        rows = np.asarray(self._rows[first])
        pixels = self._store.read(rows.ravel())
        among_read = np.arange(rows.size).reshape(rows.shape)
        first = slice(None) if isinstance(first, slice) or (rows.ndim and not rest) else among_read
        return np.asarray(with_channels(pixels, self._channels)[(first, *rest)])

    def __getattr__(self, name: str) -> Any:
        if name not in _ARRAY_METHODS:
            raise AttributeError(f"ImageFiles has no {name!r}. For an array, use `np.asarray(x)`.")
        return lambda *args, **kwargs: getattr(self[:], name)(*args, **kwargs)

    def __iter__(self) -> Iterator[Array]:
        return (self[row] for row in range(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[:], dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        arrays = (each[:] if isinstance(each, ImageFiles) else each for each in inputs)
        return getattr(ufunc, method)(*arrays, **kwargs)

    def __repr__(self) -> str:
        return f"ImageFiles(shape={self.shape})"


def chosen_rows(x: Any, rows: Array) -> Any:
    """Indexes an array, and leaves files on disk."""
    return x.subset(rows) if isinstance(x, ImageFiles) else x[rows]


def in_eight_bits(x: Any) -> Any:
    """Returns image files as they decode with 8 bits for each value, and an array as it is."""
    if not isinstance(x, ImageFiles) or not x._store.has_16_bits.any():
        return x
    return _decoded_again(x, in_eight_bits=True)


def without_antialiasing(x: Any) -> Any:
    """Returns image files as a phone's bilinear filter shrinks them, and an array as it is."""
    return _decoded_again(x, antialias=False) if isinstance(x, ImageFiles) else x


def _decoded_again(x: ImageFiles, **options: bool) -> ImageFiles:
    other = copy.copy(x)
    other._store = _Store(x.paths, x._store.shape[:2], **options)
    other._names, other._rows = x._names[x._rows], np.arange(len(x))
    return other


class _Store:
    """Decoded RGB pixels in a temporary file. A memory map would count as memory in use."""

    def __init__(self, paths: Sequence[Path], size: tuple[int, int], **options: bool) -> None:
        self.shape, self.is_grey = (*size, 3), True
        check_room("The decoded images", len(paths) * math.prod(self.shape))
        self._file, self._lock = tempfile.TemporaryFile(), threading.Lock()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.has_16_bits = np.zeros(len(paths), bool)
        problems = []
        with quiet_pillow():
            for row, pixels in enumerate(_decoded(paths, size, options)):
                if isinstance(pixels, Exception):
                    problems.append(pixels)
                    continue
                self.is_grey = self.is_grey and is_grey(pixels)
                self.has_16_bits[row] = pixels.dtype == "uint16"
                with naming_failed_write(tempfile.gettempdir(), more_room()):
                    self._file.write(pixels.tobytes())
                    self._file.flush()
        raise_for_unreadable(problems)
        self._starts = np.cumsum([0, *(1 + self.has_16_bits)]) * math.prod(self.shape)

    def read(self, rows: Array) -> Array:
        """Returns float32 from 0 to 1."""
        images = np.empty((len(rows), *self.shape), "float32")
        with self._lock:
            for row, image in zip(rows.tolist(), images, strict=True):
                pixels = np.empty(self.shape, "uint16" if self.has_16_bits[row] else "uint8")
                self._file.seek(self._starts[row])
                self._file.readinto(pixels.data)
                image[:] = from_0_to_1(pixels)
        return images


def _decoded(
    paths: Sequence[Path], size: tuple[int, int], options: dict[str, bool]
) -> Iterator[Array | Exception]:
    def pixels_or_error(path: Path) -> Array | Exception:
        try:
            return read_image(path, size, **options)
        except (OSError, ValueError) as error:
            # Return a new error, since the traceback of this one would keep the image in memory.
            return type(error)(str(error))

    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as pool:
        for start in range(0, len(paths), _FILES_AT_ONCE):
            yield from pool.map(pixels_or_error, paths[start : start + _FILES_AT_ONCE])


def is_grey(pixels: Array) -> bool:
    return bool(np.abs(pixels.astype("int32") - pixels[..., 1:2]).max() <= _GREY_TOLERANCE)
