"""Finds the image that a cell of a table names."""

import re
import unicodedata
from collections import defaultdict
from pathlib import Path, PureWindowsPath

from keras_capsules.datasets._images.decode import is_meant_as_image
from keras_capsules.datasets._walk import files


class FileIndex:
    """The images under a folder, by name. Letter case and the kind of slash do not matter."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.paths = [each for each in files(root) if is_meant_as_image(each)]
        self._root_parts = _parts(str(root.resolve()))
        self._by_name: dict[str, list[tuple[tuple[str, ...], Path]]] = defaultdict(list)
        for path in self.paths:
            *folders, name = _parts(str(path.relative_to(root)))
            # A table may leave out the suffix.
            for key in {name, comparable(path.stem)}:
                self._by_name[key].append((tuple(folders), path))

    def find(self, cell: str, table_folder: tuple[str, ...]) -> list[Path]:
        """Returns the best matches. `table_folder` is what `folder_of` gave for the table."""
        if not (parts := _parts(cell)):
            return []
        # A whole path may be from another machine, where only its end was the same.
        is_whole, given = bool(PureWindowsPath(cell).root), parts[:-1]
        ranked = defaultdict(list)
        for folders, path in self._by_name.get(comparable(parts[-1]), ()):
            if _ends_with(given, folders) if is_whole else self._is_below(given, folders):
                rank = (
                    len(folders) * is_whole,
                    folders == (*table_folder, *given),
                    folders == given,
                    folders[: len(table_folder)] == table_folder,
                    cell.endswith(path.name),
                )
                ranked[rank].append(path)
        return ranked[max(ranked)] if ranked else []

    def folder_of(self, table: Path) -> tuple[str, ...]:
        """Returns where a table lies under the root. Names are first looked up from there."""
        folder, depth = _parts(str(table.resolve().parent)), len(self._root_parts)
        return folder[depth:] if folder[:depth] == self._root_parts else ()

    def _is_below(self, given: tuple[str, ...], folders: tuple[str, ...]) -> bool:
        return _ends_with((*self._root_parts, *folders), given)


def comparable(text: str) -> str:
    """Undoes what spreadsheets and typists do to a name: Cat is cat, and 007 and 7.0 are 7."""
    text = _folded(text)
    number = re.fullmatch(r"0*(\d+)(\.0*)?", text)
    return number[1] if number else text


def _folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def _parts(path: str) -> tuple[str, ...]:
    return tuple(x for x in map(_folded, re.split(r"[/\\]", path)) if x not in ("", ".", ".."))


def _ends_with(parts: tuple[str, ...], end: tuple[str, ...]) -> bool:
    return not end or parts[-len(end) :] == end
