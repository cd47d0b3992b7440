"""A CSV file about images, as a spreadsheet saves it: its separator, its header and its rows."""

import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from keras_capsules._common.arguments import spelled
from keras_capsules.datasets._csv import Row, column_named, error_at, listed, read_text, rows_of
from keras_capsules.datasets._images.decode import is_meant_as_image
from keras_capsules.datasets._images.file_index import FileIndex

FILE_HEADING = re.compile(r"(file|image|img|photo|picture)+s?(name|path|id)?|path|name|id")
LABEL_HEADING = re.compile(
    r"(label|class|category|tag|target)(s|es|id|ids|name|names)?|categories|species"
)

_SEPARATORS = ",;\t| "
_ROWS_LOOKED_AT = 200


@dataclass(frozen=True)
class Table:
    """Rows of one width, with the image that each names. Without a header, headings are empty."""

    path: Path
    headings: list[str]
    rows: list[Row]
    file_column: int
    images: list[Path]

    def column(self, index: int) -> list[str]:
        return [row.cells[index] for row in self.rows]


def read_table(path: Path, index: FileIndex, file_column: str | None) -> Table:
    text, folder = read_text(path, "labels"), index.folder_of(path)

    def find(cell: str) -> list[Path]:
        return index.find(cell, folder)

    def rows_with_a_file(separator: str) -> int:
        start = itertools.islice(rows_of(text, separator, path), _ROWS_LOOKED_AT)
        return sum(len(row.cells) > 1 and any(map(find, row.cells)) for row in start)

    # Names of files tell the separator, also under a title or where labels hold commas.
    separator = max(_SEPARATORS, key=rows_with_a_file)
    if not rows_with_a_file(separator):
        raise ValueError(
            f"'{path}' must have a column that names images under '{index.root}', and one of "
            f"labels. No row does; it starts {text[:80]!r}. Check that the two belong together."
        )
    rows = list(rows_of(text, separator, path))
    width = max(len(row.cells) for row in rows)
    headings, rows = _header_and_body(
        [Row(number, cells + [""] * (width - len(cells))) for number, cells in rows], find
    )
    if file_column is None:
        column = _column_of_files(path, headings, rows[:_ROWS_LOOKED_AT], find)
    else:
        column = column_named("file_column", file_column, headings, path)
    found = [find(row.cells[column]) for row in rows]
    if missing := [row for row, each in zip(rows, found, strict=True) if not each]:
        problem = f"name no image under '{index.root}'"
        raise error_at(path, missing, column, problem, "Mend or remove them.")
    if vague := [row for row, each in zip(rows, found, strict=True) if len(each) > 1]:
        fix = "Write the folder and the suffix too."
        raise error_at(path, vague, column, "fit several images", fix)
    return Table(path, headings, rows, column, [each for (each,) in found])


def letters(heading: str) -> str:
    """Returns "classid" for "Class ID", and "label" for "label_2"."""
    return re.sub("[^a-z]", "", heading.lower())


def _header_and_body(
    rows: list[Row], find: Callable[[str], list[Path]]
) -> tuple[list[str], list[Row]]:
    """Leaves out titles above the header, and its repeats where files were joined."""

    def is_data(row: Row) -> bool:
        # A heading such as "1" or "cat" may be the stem of a file's name too.
        is_header = any(FILE_HEADING.fullmatch(letters(x)) and not find(x) for x in row.cells)
        has_suffix = any(is_meant_as_image(Path(each)) for each in row.cells)
        return has_suffix or (any(map(find, row.cells)) and not is_header)

    start = next((at for at, row in enumerate(rows) if is_data(row)), len(rows))
    wide = [at for at, row in enumerate(rows[:start]) if sum(map(bool, row.cells)) > 1]
    if not wide:
        return [""] * len(rows[0].cells), rows[start:]
    worded = [at for at in wide if any(FILE_HEADING.fullmatch(letters(x)) for x in rows[at].cells)]
    headings = rows[at := (worded or wide)[-1]].cells
    body = [row for row in rows[at + 1 :] if row.cells != headings]
    return [" ".join(each.split()) for each in headings], body


def _column_of_files(
    path: Path, headings: list[str], rows: list[Row], find: Callable[[str], list[Path]]
) -> int:
    """Goes by content. Row numbers and class numbers may name files too, as 7 does 7.png."""
    merits = []
    for at, heading in enumerate(headings):
        cells = {row.cells[at] for row in rows if find(row.cells[at])}
        has_suffix = any(is_meant_as_image(Path(each)) for each in cells)
        is_worded = bool(cells and FILE_HEADING.fullmatch(letters(heading)))
        merits.append((has_suffix, is_worded, len(cells)))
    best = [at for at, each in enumerate(merits) if each == max(merits)]
    if len({tuple(tuple(find(row.cells[at])) for row in rows) for at in best}) > 1:
        raise ValueError(
            f"It is ambiguous which column of '{path}' names the images: "
            f"{listed(headings, best)}. Choose one with {spelled('file_column')}."
        )
    return best[0]
