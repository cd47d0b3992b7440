"""The IDX files of MNIST and its relatives."""

import gzip
import math
import re
import zlib
from pathlib import Path

import numpy as np

from keras_capsules._types import Array
from keras_capsules.datasets._dataset import Dataset, from_arrays

# As in train-images-idx3-ubyte.gz, t10k-labels.idx1-ubyte and EMNIST's longer names.
_FILE_NAME = re.compile(
    r"(?P<prefix>[^.].*[-_])?(?P<split>train|t10k|test)[-_](?P<kind>images|labels)"
    r"([-_.]idx\d[-_]ubyte)?(\.gz)?",
    re.IGNORECASE,
)
_GZIP_MAGIC = b"\x1f\x8b"
_UNSIGNED_BYTES_MAGIC = b"\x00\x00\x08"


def read_folder(folder: Path) -> Dataset:
    """Reads a folder's four IDX files: images and labels, for training and testing."""
    train, test = _read_split(folder, "train"), _read_split(folder, "t10k")
    if train[0].shape[1:] != test[0].shape[1:]:
        raise ValueError(
            f"The training and test images in '{folder}' must have one size. "
            f"Received: {train[0].shape[1:]} and {test[0].shape[1:]}."
        )
    return from_arrays(folder.resolve().name, train, test)


def _read_split(folder: Path, split: str) -> tuple[Array, Array]:
    images_path, labels_path = (_find(folder, split, "images"), _find(folder, split, "labels"))
    images, labels = _read(images_path, ranks=(3, 4)), _read(labels_path, ranks=(1,))
    if len(images) != len(labels):
        raise ValueError(
            f"'{images_path}' holds {len(images)} images, but '{labels_path}' holds "
            f"{len(labels)} labels. Check that the two files belong together."
        )
    return images, labels


def _find(folder: Path, split: str, kind: str) -> Path:
    # Some archive tools unpack a file into a folder of the same name.
    nested = [path for path in folder.glob("*/*") if _FILE_NAME.fullmatch(path.parent.name)]
    by_prefix: dict[str | None, Path] = {}
    for path in [*sorted(folder.iterdir()), *sorted(nested)]:
        name = _FILE_NAME.fullmatch(path.name)
        if not (name and path.is_file() and name["kind"].lower() == kind):
            continue
        if name["split"].lower().replace("test", "t10k") == split:
            by_prefix.setdefault(name["prefix"], path)
    if not by_prefix:
        raise FileNotFoundError(
            f"'{folder}' has no {split}-{kind}-idx{3 if kind == 'images' else 1}-ubyte. "
            "An IDX folder holds train-images, train-labels, t10k-images and "
            "t10k-labels files, gzipped or not."
        )
    if len(by_prefix) > 1:
        raise ValueError(
            f"'{folder}' holds more than one data set: "
            f"{', '.join(path.name for path in by_prefix.values())}. Give each a folder."
        )
    return next(iter(by_prefix.values()))


def _read(path: Path, ranks: tuple[int, ...]) -> Array:
    data = path.read_bytes()
    # Browsers often unpack a download and keep its name, so the suffix proves nothing.
    if data.startswith(_GZIP_MAGIC):
        try:
            data = gzip.decompress(data)
        except (EOFError, OSError, zlib.error) as error:
            raise _damaged(path, f"its gzip stream is broken ({error})") from error
    if not data.startswith(_UNSIGNED_BYTES_MAGIC) or len(data) < 4:
        raise ValueError(
            f"'{path}' must be an IDX file of unsigned bytes, which starts with 00 00 08."
            f" Received: a file that starts with {data[:4].hex(' ') or 'nothing'}."
        )
    rank = data[3]
    if rank not in ranks:
        raise ValueError(
            f"'{path}' must have {' or '.join(map(str, ranks))} axes. Received: {rank}. "
            "Check that the image and label files have not been swapped."
        )
    header_size = 4 + 4 * rank
    if len(data) < header_size:
        raise _damaged(path, "it ends within its header")
    shape = np.frombuffer(data, ">u4", count=rank, offset=4).tolist()
    promised, held = math.prod(shape), len(data) - header_size
    if promised != held:
        raise _damaged(path, f"its header promises {promised} values, and it holds {held}")
    if held == 0:
        raise ValueError(f"'{path}' must hold at least one sample. Received: shape {shape}.")
    return np.frombuffer(data, "uint8", offset=header_size).reshape(shape)


def _damaged(path: Path, cause: str) -> ValueError:
    return ValueError(f"'{path}' is damaged: {cause}. Download or copy it again.")
