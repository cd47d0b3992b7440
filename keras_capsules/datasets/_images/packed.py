"""Binary files that may be gzipped, and whose headers may lie."""

import contextlib
import gzip
import io
import math
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from keras_capsules._common.types import Array
from keras_capsules.datasets._images.pixels import check_declared_size

_GZIP_MAGIC = b"\x1f\x8b"


@contextlib.contextmanager
def unpacked(path: Path) -> Iterator[io.BufferedIOBase]:
    with path.open("rb") as file:
        # Browsers often unpack a download and keep its name, so the suffix proves nothing.
        is_gzipped = file.peek(2).startswith(_GZIP_MAGIC)
        try:
            yield gzip.GzipFile(fileobj=file) if is_gzipped else file
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise damaged(path, f"its gzip stream is broken ({error})") from error


def read_integers(file: io.BufferedIOBase, path: Path, dtype: str, count: int) -> list[int]:
    """Reads part of a header."""
    if len(content := file.read(4 * count)) < 4 * count:
        raise damaged(path, "it ends within its header")
    return list(np.frombuffer(content, dtype).tolist())


def read_values(file: io.BufferedIOBase, path: Path, dtype: str, shape: list[int]) -> Array:
    """Reads the rest of a file, which must fill `shape` exactly."""
    check_declared_size(path, tuple(shape))
    promised, width = math.prod(shape), np.dtype(dtype).itemsize
    content = file.read(promised * width + 1)
    if len(content) != promised * width:
        held = len(content) // width if len(content) < promised * width else "more"
        raise damaged(path, f"its header promises {promised} values, and it holds {held}")
    if not promised:
        raise ValueError(f"'{path}' must hold at least one sample. Received: shape {shape}.")
    return np.frombuffer(content, dtype).reshape(shape)


def check_counts(images: Array, labels: Array, images_path: object, labels_path: object) -> None:
    if len(images) != len(labels):
        raise ValueError(
            f"'{images_path}' holds {len(images)} images, but '{labels_path}' holds "
            f"{len(labels)} labels. Check that the two belong together."
        )


def damaged(path: Path, cause: str) -> ValueError:
    return ValueError(f"'{path}' is damaged: {cause}. Download or copy it again.")
