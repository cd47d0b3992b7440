"""Chooses the reader for a name or a path."""

import os
from pathlib import Path

from keras_capsules._arguments import invalid
from keras_capsules.datasets._dataset import Dataset
from keras_capsules.datasets._idx import read_folder
from keras_capsules.datasets._named import DOWNLOADS, downloaded, embedded_digits


def load(name_or_path: str | os.PathLike[str] = "digits") -> Dataset:
    """Loads labelled images, scaled to 0..1 and with a channel axis.

    Args:
        name_or_path: `"digits"` for scikit-learn's embedded 8x8 digits; `"mnist"`,
            `"fashion-mnist"` or `"cifar10"` to use Keras's downloader and cache; or a
            folder of IDX files, gzipped or not. A name wins over a folder of that
            name, so write `"./mnist"` for the folder.

    Raises:
        OSError: A download failed, or a file is missing.
        ValueError: The argument is unknown, or a file is damaged.

    Example:
        >>> data = kc.datasets.load("digits")
        >>> data.x_train.shape, data.num_classes
        ((1437, 8, 8, 1), 10)
    """
    if isinstance(name_or_path, str):
        name = name_or_path.lower().replace("_", "-").replace("cifar-10", "cifar10")
        if name == "digits":
            return embedded_digits()
        if name in DOWNLOADS:
            return downloaded(name)
    fix = ""
    if isinstance(name_or_path, str | os.PathLike) and os.fspath(name_or_path):
        path = Path(name_or_path).expanduser()
        if path.is_dir():
            return read_folder(path)
        fix = "Pass the folder, not a file." if path.exists() else "No such folder exists."
    names = ", ".join(map(repr, ["digits", *DOWNLOADS]))
    raise invalid("name_or_path", f"{names} or a folder of IDX files", name_or_path, fix)
