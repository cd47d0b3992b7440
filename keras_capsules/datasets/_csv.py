"""The rows of a CSV file, and errors that name them."""

import csv
import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from keras_capsules._common.arguments import invalid

# What spreadsheets write. Among all encodings, a few accents are too little to tell by.
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_ROWS_NAMED = 10
_MAX_BYTES = 2**28


class Row(NamedTuple):
    """`number` is the one that a spreadsheet shows."""

    number: int
    cells: list[str]


def read_text(path: Path, argument: str) -> str:
    from charset_normalizer import from_bytes

    if not path.is_file():
        raise invalid(argument, "a CSV file", str(path), "No such file exists.")
    if path.stat().st_size > _MAX_BYTES:
        raise invalid(argument, f"a file of at most {_MAX_BYTES:,} bytes", str(path), "Split it.")
    text = from_bytes(path.read_bytes(), cp_isolation=_ENCODINGS).best()
    if text is None or "\0" in str(text):
        raise invalid(argument, "a CSV file", str(path), "Save it as CSV in UTF-8.")
    return str(text)


def rows_of(text: str, separator: str, path: Path, *, with_empty: bool = False) -> Iterator[Row]:
    lines = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    try:
        for number, cells in enumerate(lines, 1):
            if any(cells := [each.strip() for each in cells]) or with_empty:
                yield Row(number, cells)
    except csv.Error as error:
        raise ValueError(
            f"'{path}' cannot be read at line {lines.line_num}: {error}. Check it for a quote that "
            "is not closed."
        ) from error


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
