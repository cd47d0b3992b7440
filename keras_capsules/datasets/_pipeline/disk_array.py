"""Rows of numbers in a temporary file, so that memory does not grow with their count."""

import math
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterable

import numpy as np

from keras_capsules._common.arguments import spelled
from keras_capsules._common.files import naming_failed_write
from keras_capsules._common.types import Array

_STORED = np.dtype("float16")


class DiskArray:
    """Holds `batches` in half precision, and gives float32 for an array of row numbers."""

    def __init__(self, shape: tuple[int, ...], batches: Iterable[Array]) -> None:
        self.shape, self._row_bytes = shape, math.prod(shape[1:]) * _STORED.itemsize
        check_room("The stored features", shape[0] * self._row_bytes)
        self._file, self._lock = tempfile.TemporaryFile(), threading.Lock()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        largest = np.finfo(_STORED).max
        for batch in batches:
            with naming_failed_write(tempfile.gettempdir(), more_room()):
                self._file.write(np.clip(batch, -largest, largest).astype(_STORED).tobytes())
                self._file.flush()

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Array) -> Array:
        values = np.empty((len(rows), *self.shape[1:]), _STORED)
        with self._lock:
            for row, target in zip(rows.tolist(), values, strict=True):
                self._file.seek(row * self._row_bytes)
                self._file.readinto(target.data)
        return values.astype("float32")


def check_room(what: str, needed: int) -> None:
    folder = tempfile.gettempdir()
    if needed > (free := shutil.disk_usage(folder).free):
        raise OSError(
            f"{what} need {needed / 1e9:.1f} GB in '{folder}', which has {free / 1e9:.1f} GB free. "
            f"{more_room()}"
        )


def more_room() -> str:
    return f"Lower {spelled('image_size')}, or set TMPDIR to a larger disk."
