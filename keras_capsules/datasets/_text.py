"""Reads texts from a folder of class folders."""

import os
import warnings
from pathlib import Path

import numpy as np

from keras_capsules._common.arguments import invalid
from keras_capsules._common.files import raise_for_unreadable
from keras_capsules._common.types import Array
from keras_capsules.datasets._dataset import Dataset, split_off_test
from keras_capsules.datasets._images.copies import Sample, warn_of_copies
from keras_capsules.datasets._images.splits import split_folders
from keras_capsules.datasets._walk import files, plain_name, subfolders

# With this many texts in a class, the 20% test split holds at least one of them.
_MIN_TO_SPLIT = 5


def load_text(folder: str | os.PathLike[str], *, encoding: str = "utf-8-sig") -> Dataset:
    """Loads labelled texts, one to a file, from a folder that has a folder for each class.

    The class folders may also stand under `train`, `val` and `test`, which are found as `load`
    finds them. Without a test split, the validation split serves as one; without either, a fixed,
    stratified fifth of the texts is set aside. Hidden and system files are skipped, and so are
    files beside the class folders.

    Args:
        folder: The top folder.
        encoding: That of all files. The default is UTF-8, with or without a byte order mark.

    Returns:
        A `Dataset` whose `x_train` and `x_test` are arrays of strings, and whose classes
        are in alphabetical order.

    Raises:
        OSError: A file cannot be read.
        ValueError: The folder has another layout, or files are not text in `encoding`.
    """
    root = Path(folder).expanduser()
    if not root.is_dir():
        raise invalid("folder", "a folder that has a folder of text files for each class", folder)
    class_names, splits = _listed(root)
    texts = _read_all([path for paths, _ in splits.values() for path in paths], encoding)
    warn_of_copies(
        Sample(str(path), texts[path].encode(errors="replace"), split, label)
        for split, (paths, labels) in splits.items()
        for path, label in zip(paths, labels, strict=True)
    )
    read = {
        split: (np.array([texts[each] for each in paths], object), labels)
        for split, (paths, labels) in splits.items()
    }
    validation = read.get("val", (None, None))
    return Dataset(root.resolve().name, class_names, *read["train"], *read["test"], *validation)


def _listed(root: Path) -> tuple[tuple[str, ...], dict[str, tuple[Array, Array]]]:
    """Returns the classes, and each split's paths and labels."""
    folders = split_folders(root, Path.is_file)
    if "train" not in folders:
        raise ValueError(
            f"'{root}' must have training texts. Received: only {' and '.join(folders)} texts."
        )
    if "val" in folders and not subfolders(folders["val"]):
        warnings.warn(f"Skipped '{folders.pop('val')}', which has no class folders.", stacklevel=3)
    fewest = _MIN_TO_SPLIT if len(folders) == 1 else 1
    found = {split: _classes(folder, fewest) for split, folder in folders.items()}
    names, splits = tuple(found["train"]), {}
    for split, classes in found.items():
        # The validation split may lack some classes.
        unmatched = set(classes) - set(names) if split == "val" else set(classes) ^ set(names)
        if unmatched:
            raise ValueError(
                f"The train and {split} folders of '{root}' must have the same class folders. "
                f"Received: {sorted(unmatched)} in only one of them. Add or remove those."
            )
        paths = np.array([path for each in classes.values() for path in each], object)
        labels = [names.index(name) for name in classes for _ in classes[name]]
        splits[split] = paths, np.array(labels, "int32")
    if len(splits) == 1:
        splits["train"], splits["test"] = split_off_test(*splits["train"])
    elif "test" not in splits:
        splits["test"] = splits.pop("val")
    return names, splits


def _classes(folder: Path, fewest: int) -> dict[str, list[Path]]:
    classes = {plain_name(each): list(files(each)) for each in subfolders(folder)}
    if len(classes) < 2:
        raise ValueError(
            f"'{folder}' must have a folder of text files for each of at least two classes. "
            f"Received: the folders {list(classes)}."
        )
    for name, paths in classes.items():
        if len(paths) < fewest:
            raise ValueError(
                f"The class folder '{folder / name}' must hold at least {fewest} text files. "
                f"Received: {len(paths)}. Add some, or remove the folder."
            )
    return classes


def _read_all(paths: list[Path], encoding: str) -> dict[Path, str]:
    texts, problems = {}, []
    for path in sorted(paths):
        try:
            texts[path] = _read(path, encoding)
        except LookupError:
            raise invalid("encoding", "one that Python knows, such as 'cp1252'", encoding) from None
        except (OSError, ValueError) as error:
            problems.append(error)
    raise_for_unreadable(problems)
    return texts


def _read(path: Path, encoding: str) -> str:
    try:
        text = path.read_text(encoding=encoding)
    except UnicodeError:
        text = None
    # UTF-16 can pass for UTF-8, with a zero between the letters.
    if text is None or "\0" in text:
        raise ValueError(
            f"'{path}' is not text in the encoding '{encoding}'. Remove it, save it as UTF-8, "
            "or name the files' `encoding`, such as 'cp1252' or 'utf-16'."
        )
    return text
