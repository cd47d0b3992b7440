"""Listing a folder without what operating systems and editors leave in it."""

import unicodedata
from collections.abc import Iterator
from pathlib import Path

_SYSTEM_FILES = {"__macosx", "desktop.ini", "thumbs.db", "ehthumbs.db", "@eadir", "icon\r"}


def entries(folder: Path) -> list[Path]:
    visible = (
        each
        for each in folder.iterdir()
        if not each.name.startswith(".") and each.name.lower() not in _SYSTEM_FILES
    )
    return sorted(visible, key=plain_name)


def subfolders(folder: Path) -> list[Path]:
    return [each for each in entries(folder) if each.is_dir()]


def files(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Lists files at any depth. It follows symbolic links, but never round a loop."""
    above = (*above, folder.resolve())
    for entry in entries(folder):
        if not entry.is_dir():
            yield entry
        elif not any(each.is_relative_to(entry.resolve()) for each in above):
            yield from files(entry, above)


def plain_name(path: Path) -> str:
    """Returns a file's name as normalised text.

    macOS stores accents apart from their letters, and a name need not be valid UTF-8.
    """
    return unicodedata.normalize("NFC", path.name).encode(errors="backslashreplace").decode()
