"""Rows for a terminal, a spreadsheet or a program. Names stay text in each."""

import csv
import json
import sys
from collections.abc import Mapping, Sequence
from typing import Any, TextIO

from rich.cells import cell_len

from keras_capsules._common.text import printable

Rows = Sequence[Mapping[str, Any]]

# A spreadsheet runs a cell that starts with one of these.
_FORMULA_STARTS = tuple("=+-@＝＋－＠")  # noqa: RUF001


def print_table(rows: Rows) -> None:
    is_text = [isinstance(each, str) for each in rows[0].values()]
    lines = [list(rows[0]), *([_cell(each) for each in row.values()] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        gaps = (" " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True))
        cells = zip(line, gaps, is_text, strict=True)
        print("  ".join(cell + gap if left else gap + cell for cell, gap, left in cells).rstrip())


def print_csv(rows: Rows, file: TextIO | None = None) -> None:
    # Quotes keep a semicolon from starting a new cell where that is the usual separator.
    writer = csv.writer(file or sys.stdout, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(rows[0])
    writer.writerows([_inert(x) if isinstance(x, str) else x for x in row.values()] for row in rows)


def print_json(content: Any) -> None:
    print(json.dumps(content, indent=2))


def _inert(text: str) -> str:
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


def _cell(value: Any) -> str:
    if value is None:
        return "-"
    return f"{value:.4f}" if isinstance(value, float) else printable(value)
