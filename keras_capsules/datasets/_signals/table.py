"""One series from a CSV file, as loggers and spreadsheets save it: a row for each step."""

import itertools
import math
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from keras_capsules._common.arguments import spelled
from keras_capsules._common.types import Array
from keras_capsules.datasets._csv import Row, column_named, error_at, read_text, rows_of

SUFFIXES = (".csv", ".tsv", ".txt")

# A comma comes late, since it may be a decimal mark in a file with any of the first three.
_SEPARATORS = ";\t|, "
_ROWS_LOOKED_AT = 100
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_WITH_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_MISSING = {"", "nan", "-nan", "na", "n/a", "#n/a", "null", "none", "?", "-", "inf", "-inf"}
_TIME_UNITS = ("s", "ms", "us", "µs", "ns", "sec", "seconds")
# Headings of columns that count the steps, or repeat the folder's class, and so are no channels.
_NO_CHANNEL = re.compile(
    r"(t|epoch|elapsed|zeit|(unix|epoch|elapsed|date)? ?time ?(stamp)?)"
    rf"( ?({'|'.join(_TIME_UNITS)}))?"
    r"|date|seconds( elapsed)?|millis|index|idx|step|sample|frame|unnamed"
    r"|(label|class|activity)( ?id)?"
)
_UNIT = re.compile(r"|[(\[].*[)\]]|[mµunkh]?(s|g|m|V|A|T|N|Pa|Hz)(/s\S*)?|(°|deg|rad)\S*|%|sec|dps")
# A spreadsheet's errors, such as #DIV/0! and ###, are no comments.
_COMMENT = re.compile(r"#(?!([A-Z/0]+[!?]|N/A|#+)$)")
_LARGEST = float(np.finfo("float32").max)


@dataclass(frozen=True)
class Series:
    """One recording.

    Attributes:
        values: `(steps, channels)`.
        channel_names: None for a file without a header.
        zeros_cut: How many steps of zeros were taken for padding. They may be values after all.
    """

    origin: str
    values: Array
    channel_names: tuple[str, ...] | None = None
    zeros_cut: int = 0


def read_series(path: Path, columns: Sequence[str] | None) -> Series:
    """`columns` are headings or numbers from 1. None selects all but a column of times."""
    text = read_text(path, "path").replace("\N{MINUS SIGN}", "-")
    separator = _separator(text, path)
    rows = list(rows_of(text, separator, path))
    start = _first_step(rows, path)
    width = _usual_width(rows[start:])
    header = _header(rows[:start], width)
    steps = [x for x in rows[start:] if not _COMMENT.match(x.cells[0])]
    _check_split_decimals(rows[:start], steps, separator, path)
    width = max(width, len(_trimmed(header or [])))
    if ragged := [x for x in steps if not len(_trimmed(x.cells)) <= width <= len(x.cells)]:
        counts = [Row(x.number, [separator.join(x.cells)[:40]]) for x in ragged]
        problem = f"have more or fewer than the {width} cells of the others"
        raise error_at(path, counts, 0, problem, "Mend or remove them.")

    headings = [" ".join(each.split()) for each in (header or [""] * width)[:width]]
    if columns:
        chosen = [column_named("columns", each, headings, path) for each in columns]
    else:
        chosen = [at for at, x in enumerate(headings) if not (header and _is_no_channel(x))]
        chosen = [at for at in chosen if not (header and _holds_remarks(steps, at))]
    if not chosen:
        raise ValueError(f"'{path}' must have a column of values. Received: only {headings}.")
    if len(chosen) == width:
        _refuse_empty_steps(text, separator, steps, path)
    for at in set(range(width)) - set(chosen):
        _refuse_summaries(steps, at, path)
    mark = _decimal_mark([[row.cells[at] for row in steps] for at in chosen], separator, path)
    values = np.stack([_column(steps, at, headings[at], mark, path) for at in chosen], 1)
    return Series(str(path), values, tuple(headings[at] for at in chosen) if header else None)


def _separator(text: str, path: Path) -> str:
    """Chooses the one that leaves the most rows of numbers, and then the fewest other cells."""

    def merit(separator: str) -> tuple[int, int]:
        rows = list(itertools.islice(rows_of(text, separator, path), _ROWS_LOOKED_AT))
        steps = [x for x in rows if _is_step(x) and (separator == "," or len(x.cells) > 1)]
        return len(steps), -sum(not _is_number(x) for row in steps for x in row.cells if x)

    return max(_SEPARATORS, key=merit)


def _is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell.replace(",", ".")))


def _is_step(row: Row) -> bool:
    """A time and labels may stand beside the numbers, but "Subject 12" is a title."""
    texts = [x for x in row.cells if not _is_number(x) and x.lower() not in _MISSING]
    words = [each for each in texts if not each[0].isdecimal()]
    is_title = row.cells[0] in words and len(_trimmed(row.cells)) <= 2
    return sum(map(_is_number, row.cells)) >= max(1, len(words)) and not is_title


def _first_step(rows: list[Row], path: Path) -> int:
    start = next((at for at, row in enumerate(rows) if _is_step(row)), None)
    if start is None:
        raise ValueError(
            f"'{path}' must have a row of numbers for each step, with a column for each channel. "
            f"Received: {'none' if rows else 'an empty file'}. Replace it, or remove it."
        )
    # Settings such as "Gain,1,1" may stand above the header.
    settings = itertools.takewhile(lambda row: row.cells[0][:1].isalpha(), rows[:_ROWS_LOOKED_AT])
    usual = _usual_width(rows[start:])
    header = next((at for at, x in enumerate(settings) if _could_be_header(x.cells, usual)), -1)
    start = next((at for at in range(header + 1, len(rows)) if _is_step(rows[at])), start)
    first, rest = rows[start].cells, [x for row in rows[start + 1 : start + 4] for x in row.cells]
    has_decimals = any(not each.lstrip("-").isdecimal() for each in rest if each)
    is_numbered, is_wide = header < 0 and _numbers_the_columns(first), len(_trimmed(first)) > 1
    if rest and is_numbered and (first[0] == "" or (has_decimals and is_wide)):
        return start + 1
    if rest and not start and (is_numbered or (has_decimals and is_wide and _rises(first))):
        _warn_of_a_guess(path, f"begins with {','.join(first)[:40]}, which is read as a step")
    # A damaged first step must not pass for a header or a title.
    width = len(_trimmed(rows[start].cells))
    headers = [at for at in range(start) if _could_be_header(rows[at].cells, width)]
    if headers:
        return headers[-1] + 1
    while start and _is_damaged_step(rows[start - 1].cells, width):
        start -= 1
    return start


def _is_damaged_step(cells: list[str], width: int) -> bool:
    """With only two cells, it could as well be a note such as "rate,50"."""
    has_numbers = len(_trimmed(cells)) == width > 2 and any(map(_is_number, cells))
    return has_numbers or all(each.lower() in _MISSING for each in cells)


def _holds_remarks(steps: list[Row], at: int) -> bool:
    cells = [row.cells[at] for row in steps if row.cells[at].lower() not in _MISSING]
    return bool(cells) and all(each[0].isalpha() for each in cells)


def _check_split_decimals(above: list[Row], steps: list[Row], separator: str, path: Path) -> None:
    """One column with decimal commas looks like two of whole numbers, but for its one heading."""
    if separator != "," or (above and len(_trimmed(above[-1].cells)) > 1):
        return
    lines = [",".join(row.cells) for row in steps]
    if all(re.fullmatch(r"-?\d+(,\d+)?", x) for x in lines) and any("," in x for x in lines):
        if above or any(re.search(r",0\d", each) for each in lines):
            raise ValueError(
                f"It is ambiguous whether '{path}' has one column with decimal commas, or two "
                "columns. Write decimals with a point, or give each column a heading."
            )
        _warn_of_a_guess(path, "is read as two columns, and not as one with decimal commas")


def _warn_of_a_guess(path: Path, guess: str) -> None:
    # Without the file's own name, Python shows this once for a folder.
    message = f"A file in '{path.parent}' {guess}. To be sure, give each column a heading in words."
    warnings.warn(message, stacklevel=1)


def _refuse_empty_steps(text: str, separator: str, steps: list[Row], path: Path) -> None:
    """Without a column of times, pandas and spreadsheets write a missing step as an empty row."""
    has_one_column = len(steps[0].cells) == 1
    empty = [
        Row(row.number, [""])
        for row in rows_of(text, separator, path, with_empty=True)
        if steps[0].number < row.number < steps[-1].number and not any(row.cells)
        if has_one_column or (len(row.cells) > 1 and separator != " ")
    ]
    is_double_spaced = [x.number for x in empty] == [x.number + 1 for x in steps[:-1]]
    if empty and not (is_double_spaced and len(empty) > 1):
        fix = "Fill them in, for example by interpolation, or remove them."
        raise error_at(path, empty, 0, "are empty, and may be missing steps", fix)


def _refuse_summaries(steps: list[Row], at: int, path: Path) -> None:
    """A spreadsheet's row of sums or means has a word or nothing in the column of times."""
    others = [row for row in steps if not row.cells[at].lstrip("+-.")[:1].isdecimal()]
    if 0 < len(others) < len(steps) / 2 and others == steps[-len(others) :]:
        raise error_at(path, others, at, "seem to sum up the steps", "Remove them.")


def _could_be_header(cells: list[str], width: int) -> bool:
    has_values = any(map(_is_number, cells)) or all(each.lower() in _MISSING for each in cells)
    return not has_values and len(_trimmed(cells)) >= width and sum(map(bool, cells)) >= width - 1


def _numbers_the_columns(cells: list[str]) -> bool:
    """pandas does so for an unnamed table, with or without an index before them."""
    numbered = _trimmed(cells[not cells[0] :])
    return numbered == list(map(str, range(len(numbered))))


def _rises(cells: list[str]) -> bool:
    """True for headings such as 1,2,3, or the wavelengths of a spectrometer."""
    return all(map(str.isdecimal, cells)) and all(np.diff(list(map(int, cells))) > 0)


def _usual_width(steps: list[Row]) -> int:
    """Ignores empty cells at the end of every row, which a last separator leaves."""
    usual = int(np.bincount([len(row.cells) for row in steps]).argmax())
    return min(usual, max(len(_trimmed(row.cells)) for row in steps if len(row.cells) == usual))


def _header(above: list[Row], width: int) -> list[str] | None:
    """Returns the first of the rows that fit the columns. A second one gives their units."""
    fitting = [row.cells for row in above if _could_be_header(row.cells, width)]
    fitting += [row.cells for row in above[-1:] if _numbers_the_columns(row.cells)]
    if not fitting:
        return None
    is_units = len(fitting) > 1 and (
        len(set(fitting[-1])) < len(set(fitting[-2])) or all(map(_UNIT.fullmatch, fitting[-1]))
    )
    first, *others = fitting[-2 if is_units else -1]
    # NumPy writes "# " before a header, and a space may be the separator.
    return (
        others if first == "#" and len(_trimmed(others)) == width else [first.lstrip("# "), *others]
    )


def _trimmed(cells: list[str]) -> list[str]:
    return cells[: max((at + 1 for at, each in enumerate(cells) if each), default=0)]


def _is_no_channel(heading: str) -> bool:
    name, unit = (each.strip(" )]") for each in (*re.split(r"[(\[]", heading, maxsplit=1), "")[:2])
    words = " ".join(re.findall(r"[^\W\d_]+|\d+", name.lower().removesuffix(": 0")))
    if words == "t":
        # This may as well be a temperature.
        return unit in _TIME_UNITS or (name == "t" and not unit)
    return heading in ("", "#") or bool(_NO_CHANNEL.fullmatch(words))


def _decimal_mark(columns: list[list[str]], separator: str, path: Path) -> str:
    with_comma = [x for cells in columns for x in cells if "," in x and _is_number(x)]
    is_mixed = any("." in x for cells in columns for x in cells)
    is_quoted = separator == "," and all(map(_WITH_THOUSANDS.fullmatch, with_comma))
    doubtful = with_comma if is_mixed or is_quoted else []
    if doubtful := doubtful or next(filter(None, map(_thousands_among, columns)), []):
        mark = "comma" if "," in doubtful[0] else "point"
        raise ValueError(
            f"It is ambiguous whether the {mark} in {doubtful[0]!r} of '{path}' marks decimals or "
            "thousands. Save the numbers without separators of thousands."
        )
    return "," if with_comma else "."


def _thousands_among(cells: list[str]) -> list[str]:
    """Beside 937, 1,075 is hardly a number near 1."""
    marked = [each for each in cells if "," in each or "." in each]
    has_hundreds = any(re.fullmatch(r"[+-]?[1-9]\d\d", each) for each in cells)
    are_small = all(_WITH_THOUSANDS.fullmatch(x) and len(x.lstrip("+-")) < 7 for x in marked)
    return marked if has_hundreds and are_small else []


def _column(steps: list[Row], at: int, heading: str, mark: str, path: Path) -> Array:
    name = f"the column {heading!r}" if heading else f"column {at + 1}"
    if missing := [row for row in steps if row.cells[at].lower() in _MISSING]:
        fix = "Fill them in, for example by interpolation."
        raise error_at(path, missing, at, f"have a missing value in {name}", fix)
    cells = (row.cells[at].replace(mark, ".") for row in steps)
    values = np.array([float(each) if _NUMBER.fullmatch(each) else math.inf for each in cells])
    if wrong := [steps[row] for row in np.flatnonzero(np.abs(values) > _LARGEST)]:
        fix = f"Mend them, or choose the channels with {spelled('columns')}."
        raise error_at(path, wrong, at, f"have no plain number in {name}", fix)
    return values.astype("float32")
