"""The labels in a table: which columns hold them, and what each cell means."""

import re
from collections import Counter
from collections.abc import Sequence

from keras_capsules._common.arguments import spelled
from keras_capsules.datasets._csv import column_named, error_at, listed
from keras_capsules.datasets._images.file_index import comparable
from keras_capsules.datasets._images.splits import SPLIT_WORDS
from keras_capsules.datasets._images.table import (
    LABEL_HEADING,
    Table,
    letters,
)

_BLANK = {"", "na", "n/a", "#n/a", "nan", "null", "?", "-"}
_YES, _NO = {"1", "true", "yes", "y", "x"}, {"0", "false", "no", "n", ""}
_SPLIT_HEADINGS = {"split", "set", "subset", "partition", "usage", "dataset"}


def labels_of_rows(table: Table, names: Sequence[str] | None) -> list[list[str]]:
    if names is None:
        columns = _label_columns(table)
    else:
        columns = [column_named("label_columns", x, table.headings, table.path) for x in names]
    _check_no_cell_is_lost(table, columns)
    if _is_one_for_each_class(table, columns):
        return [
            [table.headings[at] for at in columns if comparable(row.cells[at]) in _YES]
            for row in table.rows
        ]
    by_column = [_labels_in(table, at) for at in columns]
    return [[x for labels in row for x in labels] for row in zip(*by_column, strict=True)]


def splits_of_rows(table: Table) -> list[str] | None:
    """Returns train, val or test for each row, if a column tells."""
    if (column := _split_column(table)) is None:
        return None
    if wrong := [row for row in table.rows if row.cells[column].lower() not in SPLIT_WORDS]:
        raise error_at(table.path, wrong, column, "name no split", "Write train, val or test.")
    return [SPLIT_WORDS[each.lower()] for each in table.column(column)]


def _split_column(table: Table) -> int | None:
    for at, heading in enumerate(table.headings):
        has_splits = any(each.lower() in SPLIT_WORDS for each in table.column(at))
        if letters(heading) in _SPLIT_HEADINGS and has_splits:
            return at
    return None


def _label_columns(table: Table) -> list[int]:
    taken, has_header = (table.file_column, _split_column(table)), any(table.headings)
    # Under a header, a column without a heading holds row numbers.
    others = [
        at
        for at, heading in enumerate(table.headings)
        if at not in taken and (heading or not has_header) and any(table.column(at))
    ]
    worded = [at for at in others if LABEL_HEADING.fullmatch(letters(table.headings[at]))]
    empty = [at for at, x in enumerate(table.headings) if LABEL_HEADING.fullmatch(letters(x))]
    if empty and not worded and not _is_one_for_each_class(table, others):
        raise ValueError(
            f"In '{table.path}', {listed(table.headings, empty)} has no labels. Fill it in, or "
            f"choose another column with {spelled('label_columns')}."
        )
    if len(others) == 1 or (not worded and _is_one_for_each_class(table, others)):
        return others
    # Columns such as "Label 1" and "Label 2" belong together.
    is_distinct = len({table.headings[at].lower() for at in worded}) == len(worded)
    if len({letters(table.headings[at]) for at in worded}) == 1 and is_distinct:
        return worded
    if not others:
        raise ValueError(f"'{table.path}' names images, but has no column of labels. Add one.")
    raise ValueError(
        f"It is ambiguous which column of '{table.path}' holds the labels: "
        f"{listed(table.headings, worded or others)}. Row {table.rows[0].number} reads "
        f"{table.rows[0].cells}. Choose one or several with {spelled('label_columns')}."
    )


def _is_one_for_each_class(table: Table, columns: Sequence[int]) -> bool:
    marks = {comparable(cell) for at in columns for cell in set(table.column(at))}
    return len(columns) > 1 and all(table.headings[at] for at in columns) and marks <= _YES | _NO


def _check_no_cell_is_lost(table: Table, columns: Sequence[int]) -> None:
    """Refuses what labels become when they hold the separator and have no quotes."""
    if any(table.headings):
        end = max(*columns, *(at for at, heading in enumerate(table.headings) if heading)) + 1
        if long := [row for row in table.rows if any(row.cells[end:])]:
            fix = "To give an image several labels, write them as cat|dog."
            raise error_at(table.path, long, table.file_column, "outrun the header", fix)
    for at in range(len(table.headings)):
        # An open quote swallows the rows after it.
        images = r"\n.*\.(jpe?g|png|ppm|bmp|tiff?|webp)\b"
        pattern = r"\n" if at in columns else images
        if broken := [row for row in table.rows if re.search(pattern, row.cells[at], re.I)]:
            fix = "Close their quotes, and write several labels as cat|dog."
            raise error_at(table.path, broken, table.file_column, "run over several lines", fix)


def _labels_in(table: Table, column: int) -> list[list[str]]:
    cells = ["" if each.lower() in _BLANK else each for each in table.column(column)]
    # Where the comma is the decimal sign, a spreadsheet writes 16,0 for 16.
    if all(re.fullmatch(r"(\d+,0+)?", each) for each in cells):
        cells = [each.partition(",")[0] for each in cells]
    pieces = {cell: _pieces(cell) for cell in set(cells)}
    uses = Counter(
        x for each in {frozenset(map(comparable, x)) for x in pieces.values()} for x in each
    )
    # In "tench, Tinca tinca" the comma is part of one name, since neither half occurs elsewhere.
    alone, recurs = set(map(comparable, pieces)), max(uses.values(), default=0) > 1
    is_marked = any(re.search(r"[|\[]", each) for each in pieces)
    if recurs and not is_marked:
        is_decimal = all(re.fullmatch(r"(\d+(,\d+)?)?", each) for each in pieces)
        # Likewise in "rose, red" and "tulip, red", where no half is ever a label by itself.
        is_name = not any(comparable(x) in alone for y in pieces.values() if len(y) > 1 for x in y)
        rows = [row for row, cell in zip(table.rows, cells, strict=True) if "," in cell]
        if rows and (is_decimal or is_name):
            fix = "Write cat|dog for several, or leave the comma out of a name, as in 1.5."
            raise error_at(table.path, rows, column, "could hold one label or several", fix)
    if recurs or is_marked:
        return [pieces[each] for each in cells]
    lists = {x for x in pieces if " " in x and alone.issuperset(comparable(x).split())}
    if lists:
        rows = [row for row in table.rows if row.cells[column] in lists]
        problem = "could hold one label or several, since each word is a label too"
        raise error_at(table.path, rows, column, problem, "Write cat|dog, or hot_dog.")
    return [[each] if each else [] for each in cells]


def _pieces(cell: str) -> list[str]:
    """Splits cat|dog, cat;dog and "cat, dog", and the ['cat', 'dog'] that pandas writes."""
    is_list = cell.startswith("[") and cell.endswith("]")
    pieces = (each.strip() for each in re.split("[|;,]", cell[1:-1] if is_list else cell))
    return [each.strip("'\"") if is_list else each for each in pieces if each]
