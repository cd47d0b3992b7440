"""Tells the folders of training, validation and test splits from those of classes."""

import itertools
import re
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from keras_capsules.datasets._walk import entries, files, plain_name, subfolders

SPLIT_WORDS = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}

_MOSTLY = 4

IsSample = Callable[[Path], bool]


def split_folders(root: Path, is_sample: IsSample) -> dict[str, Path]:
    """Returns the folder of class folders for each split. Unsplit data counts as `"train"`.

    A folder is a split if it has the name of one and holds class folders. A class may be called
    "train" or "valid" too, but holds samples. Where both readings fit, a warning says which
    was taken.
    """
    root = _unwrapped(root, is_sample)
    folders = subfolders(root)
    named = {each: split for each in folders if (split := split_in_name(each))}
    # Beside a folder called test, one called test_unlabeled is no split.
    exact = {split for each, split in named.items() if each.name.lower() in SPLIT_WORDS}
    named = {
        x: split
        for x, split in named.items()
        if split not in exact or x.name.lower() in SPLIT_WORDS
    }
    others = [each for each in folders if each not in named]
    if not _are_splits(named, others, is_sample):
        _warn_if_like_splits(folders, named, is_sample)
        return {"train": root}
    splits = {split: _unwrapped(each, is_sample) for each, split in named.items()}
    if len(splits) < len(named):
        raise ValueError(
            f"'{root}' must have one folder for each split. Received: "
            f"{', '.join(each.name for each in named)}. Move or merge those that are too many."
        )
    if others:
        warnings.warn(
            f"Skipped {_names(others)} in '{root}', since the splits are {_names(list(named))}. To "
            "use one as a split, call it val or test. If all are classes, rename those splits.",
            stacklevel=2,
        )
    return splits


def _are_splits(named: dict[Path, str], others: list[Path], is_sample: IsSample) -> bool:
    holds_classes = any(_holds_classes(each, is_sample) for each in named)
    is_called_train = any(each.name.lower() == "train" for each in named)
    if not others:
        return holds_classes or is_called_train
    if not holds_classes or len(set(named.values())) > 1:
        return holds_classes
    # The folder "train" may lie beside "evaluation", or beside classes such as "bus" and "car".
    inner = {plain_name(each) for folder in named for each in subfolders(folder)}
    if any(plain_name(each) in inner for folder in others for each in subfolders(folder)):
        return "train" in named.values()
    are_alike = len(others) > 1 and all(_holds_classes(each, is_sample) for each in others)
    return is_called_train and not are_alike


def _warn_if_like_splits(folders: list[Path], named: dict[Path, str], is_sample: IsSample) -> None:
    counts = Counter(plain_name(inner) for each in folders for inner in subfolders(each))
    if len(repeated := [name for name in counts if counts[name] > 1]) > 1:
        doubt = f"several hold the folders {repeated[:5]}"
    elif nested := [each for each in named if _holds_classes(each, is_sample)]:
        doubt = f"'{nested[0].name}' could be a split of {_names(subfolders(nested[0]))}"
    elif len(named) == len(folders) and len(set(named.values())) > 1:
        doubt = "they have the names of splits"
    else:
        return
    warnings.warn(
        f"The classes are taken to be {_names(folders)}, though {doubt}. Splits must be called "
        "train, val and test, stand above the classes, and have no other folder beside them.",
        stacklevel=2,
    )


def split_in_name(folder: Path) -> str | None:
    """Reads names such as Training, test_set, seg_train and valdata."""
    words = re.findall("[a-z]+", folder.name.lower())
    stems = (re.sub("(set|data|images)$", "", each) for each in words)
    return next((SPLIT_WORDS[each] for each in stems if each in SPLIT_WORDS), None)


def _unwrapped(folder: Path, is_sample: IsSample) -> Path:
    """Unpacking an archive often puts one more folder on top."""
    inner = subfolders(folder)
    if len(inner) == 1 and _holds_classes(inner[0], is_sample) and not inner[0].is_symlink():
        return _unwrapped(inner[0], is_sample)
    return folder


def _holds_classes(folder: Path, is_sample: IsSample) -> bool:
    """Whether most of the samples in it lie in subfolders. A few notes may lie beside those."""
    loose = sum(not each.is_dir() and is_sample(each) for each in entries(folder))
    inner = subfolders(folder)
    deeper = (path for each in inner for path in files(each) if is_sample(path))
    is_mostly_deeper = next(itertools.islice(deeper, _MOSTLY * loose, None), None) is not None
    return len(inner) > loose or (len(inner) > 1 and is_mostly_deeper)


def _names(folders: list[Path]) -> list[str]:
    return [each.name for each in folders[:5]] + ["..."] * (len(folders) > 5)
