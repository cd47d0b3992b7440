"""A CSV file about images, as a spreadsheet saves it: its separator, its header and its rows."""

import csv
import io
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from keras_capsules._common.arguments import invalid, spelled
from keras_capsules.datasets._images.decode import is_meant_as_image
from keras_capsules.datasets._images.file_index import FileIndex

FILE_HEADING = re.compile(r"(file|image|img|photo|picture)+s?(name|path|id)?|path|name|id")
LABEL_HEADING = re.compile(
    r"(label|class|category|tag|target)(s|es|id|ids|name|names)?|categories|species"
)

_SEPARATORS = ",;\t| "
# What spreadsheets write. Among all encodings, a few accents are too little to tell by.
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_ROWS_LOOKED_AT = 200
_ROWS_NAMED = 10
_MAX_BYTES = 2**28


class Row(NamedTuple):
    """`number` is the one that a spreadsheet shows."""

    number: int
    cells: list[str]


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
    text, folder = _text(path), index.folder_of(path)

    def find(cell: str) -> list[Path]:
        return index.find(cell, folder)

    def rows_with_a_file(separator: str) -> int:
        start = itertools.islice(_rows(text, separator, path), _ROWS_LOOKED_AT)
        return sum(len(row.cells) > 1 and any(map(find, row.cells)) for row in start)

    # Names of files tell the separator, also under a title or where labels hold commas.
    separator = max(_SEPARATORS, key=rows_with_a_file)
    if not rows_with_a_file(separator):
        raise ValueError(
            f"'{path}' must have a column that names images under '{index.root}', and one of "
            f"labels. No row does; it starts {text[:80]!r}. Check that the two belong together."
        )
    rows = list(_rows(text, separator, path))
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


def error_at(path: Path, rows: Sequence[Row], column: int, problem: str, fix: str) -> ValueError:
    listed = ", ".join(f"row {row.number} ({row.cells[column]!r})" for row in rows[:_ROWS_NAMED])
    more = ", ..." * (len(rows) > _ROWS_NAMED)
    return ValueError(f"{len(rows)} row(s) of '{path}' {problem}: {listed}{more}. {fix}")


def column_named(argument: str, name: str, headings: Sequence[str], path: Path) -> int:
    """Finds a column by its heading, or else by its number from 1."""
    wanted = " ".join(name.casefold().split())
    found = [at for at, each in enumerate(headings) if each.casefold() == wanted]
    if not found and name.isdecimal() and 0 < int(name) <= len(headings):
        return int(name) - 1
    if len(found) != 1:
        allowed = f"the heading or the number of one column of '{path}'"
        raise invalid(argument, allowed, name, f"It has {listed(headings, range(len(headings)))}.")
    return found[0]


def listed(headings: Sequence[str], columns: Sequence[int]) -> str:
    return ", ".join(repr(headings[at]) if headings[at] else f"column {at + 1}" for at in columns)


def letters(heading: str) -> str:
    """Returns "classid" for "Class ID", and "label" for "label_2"."""
    return re.sub("[^a-z]", "", heading.lower())


def _text(path: Path) -> str:
    from charset_normalizer import from_bytes

    if not path.is_file():
        raise invalid("labels", "a CSV file", str(path), "No such file exists.")
    if path.stat().st_size > _MAX_BYTES:
        raise invalid("labels", f"a file of at most {_MAX_BYTES:,} bytes", str(path), "Split it.")
    text = from_bytes(path.read_bytes(), cp_isolation=_ENCODINGS).best()
    if text is None or "\0" in str(text):
        raise invalid("labels", "a CSV file", str(path), "Save it as CSV in UTF-8.")
    return str(text)


def _rows(text: str, separator: str, path: Path) -> Iterator[Row]:
    lines = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    try:
        for number, cells in enumerate(lines, 1):
            if any(cells := [each.strip() for each in cells]):
                yield Row(number, cells)
    except csv.Error as error:
        raise ValueError(
            f"'{path}' cannot be read at line {lines.line_num}: {error}. Check it for a quote that "
            "is not closed."
        ) from error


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
