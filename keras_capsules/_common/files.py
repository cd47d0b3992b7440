"""Writing a file completely or not at all, and saying which file failed."""

import errno
import itertools
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

_TEMPORARY_PREFIX = ".draft-"
_WRITE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EROFS)


class WriteError(OSError):
    """A file could be opened, but not written to its end."""


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a temporary path to write to, which replaces `path` only if the block succeeds."""
    target = local_path("`path`", path).resolve()
    if target.is_dir():
        raise IsADirectoryError(f"`path` must name a file. Received: the folder '{path}'.")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        # It lies beside the target, since a rename is atomic only within one file system.
        temporary_folder = tempfile.TemporaryDirectory(prefix=_TEMPORARY_PREFIX, dir=target.parent)
    except OSError as error:
        raise OSError(
            f"Cannot write '{path}': {error.strerror or error} ('{target.parent}'). "
            "Choose a path in a folder that you can write to."
        ) from error
    with temporary_folder as folder, naming_failed_write(path):
        temporary = Path(folder, target.name)
        yield temporary
        # Flush before renaming, or a power cut could leave an empty file under the new name.
        with temporary.open("r+b") as file:
            os.fsync(file.fileno())
        temporary.replace(target)


@contextmanager
def naming_failed_write(path: object, fix: str = "Make room there.") -> Iterator[None]:
    """Adds the path to the error for a full disk or a broken device, which names no file."""
    try:
        yield
    except OSError as error:
        if error.errno not in _WRITE_ERRORS or isinstance(error, WriteError):
            raise
        named = WriteError(f"Cannot write to '{path}': {os.strerror(error.errno)}. {fix}")
        named.errno = error.errno
        raise named from error


def raise_for_unreadable(errors: Sequence[Exception]) -> None:
    """Raises one error that names all the files, so that the user can mend them all at once."""
    if len(errors) == 1:
        raise errors[0]
    if errors:
        kind = OSError if all(isinstance(each, OSError) for each in errors) else ValueError
        raise kind("\n".join([f"{len(errors)} files cannot be read.", *map(str, errors)]))


def remove_temporary_files(folder: Path) -> None:
    """Removes what a killed writer left behind. No other writer may be at work in `folder`."""
    for each in folder.glob(f"{_TEMPORARY_PREFIX}*"):
        shutil.rmtree(each, ignore_errors=True)


def local_path(name: str, path: str | os.PathLike[str]) -> Path:
    """Refuses a URL, which would otherwise become a local folder such as `gs:`."""
    if re.match(r"[a-z][a-z\d+]+:/", str(path)):
        raise ValueError(
            f"{name} must be on a file system. Received: '{path}'. Mount the bucket, and give "
            "its local path."
        )
    return Path(path).expanduser()


def unused_path(folder: Path, stem: str, suffix: str) -> Path:
    """Numbers the name if a file has it already."""
    endings = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    return next(path for x in endings if not (path := folder / f"{stem}{x}{suffix}").exists())
