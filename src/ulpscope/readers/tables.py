"""CSV, TSV and columns of numbers, as people and their spreadsheets save them.

Whatever is skipped or assumed is noted. Where two readings are plausible, neither is chosen.
"""

import csv
import re
from collections.abc import Iterable
from dataclasses import replace
from itertools import dropwhile
from typing import NamedTuple

from ulpscope.errors import InputError
from ulpscope.readers.limits import Entry, quoted
from ulpscope.readers.numbers import REAL, WHOLE, is_number, parse_numbers
from ulpscope.readers.printouts import SHORTENED

_MISSING = ("", "na", "n/a", "#n/a", "<na>", "null", "none")
_INDEX_NAME = re.compile(r"|index|idx|id|row|#|unnamed: ?0", re.IGNORECASE)
_NUMERIC = re.compile(r"[-+]?[.,]?[0-9][0-9.,' ]*(?:[eE][-+]?[0-9]+)?")
_SPOILT_NUMBER = re.compile(r"[-+($€£'=]*[.,]?[0-9][^ ]*")
_SAVE_BINARY = "or save the tensor with np.save"


class Row(NamedTuple):
    line: int
    cells: list[str]


def read_table(text: str) -> Entry:
    notes: list[str] = []
    rows, delimiter = _split(text, notes)
    header, rows = _take_header(rows, notes)
    if delimiter == "," and len(header) != 2:
        rows = _rejoin_decimal_commas(rows)
    width = len(rows[0].cells)
    for row in rows:
        if len(row.cells) != width:
            _check_numeric(row, skip=1 if len(row.cells) > 1 else 0)
            raise InputError(
                f"line {row.line} has {len(row.cells)} cells, but line {rows[0].line} has {width}"
            )
    if _has_index(header, rows):
        notes.append("left out the first column, as an index")
        rows = [Row(row.line, row.cells[1:]) for row in rows]
    tokens = _with_decimal_points(rows, delimiter, notes)
    shape = tuple(length for length in (len(rows), len(rows[0].cells)) if length != 1)
    side = replace(parse_numbers(tokens, shape), from_table=True, notes=tuple(notes))
    return Entry(shape, lambda: side)


def _delimiter_of(lines: list[str]) -> str:
    """Judged from the rows of numbers alone: a title may hold any punctuation."""

    def is_data(line: str) -> bool:
        cells = [cell for cell in re.split(r'[\s;|,"]+', line) if cell]
        return 2 * sum(map(is_number, cells)) >= len(cells) > 0 and is_number(cells[-1])

    data = [re.sub(r'"[^"]*"', "", line) for line in lines[-200:] if is_data(line)]
    data = data or lines[-1:]  # so that an error can name the cell that is not a number
    if len(data) > 1 and _is_text(re.split(r"[\s;|,]", data[0].strip())[0]):
        data = data[1:]  # "seed, 3"
    return next((each for each in "\t;|," if any(each in line for line in data)), " ")


def _split(text: str, notes: list[str]) -> tuple[list[Row], str]:
    """The rows that hold something, less columns that are empty at either edge."""
    lines = [
        (number, line)
        for number, line in enumerate(text.split("\n"), 1)
        if line.strip() and not re.match(r'\s*(#(?![A-Z/0]+[!?]|N/A)|"?sep=."?\s*$)', line)
    ]
    delimiter = _delimiter_of([line for _, line in lines])
    rows = []
    for number, line in lines:
        try:
            line = line.strip() if delimiter == " " else line
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        except csv.Error:
            raise InputError(f"line {number} is not a row of numbers") from None
        rows.append(Row(number, [cell.strip() for cell in cells]))

    filled = [row for row in rows if any(row.cells)]
    if not filled:
        raise InputError("it holds no numbers")
    inside = [r for r in rows if not any(r.cells) and filled[0].line < r.line < filled[-1].line]
    if max(len(row.cells) for row in rows) == 1:
        filled = rows  # pandas writes a lone NaN as ""
    elif inside:
        notes.append(f"skipped {len(inside)} empty rows (pandas writes a row of NaN that way)")
    used = [i for row in filled for i, cell in enumerate(row.cells) if cell]
    first, last = min(used), max(used)
    return [Row(row.line, row.cells[first : last + 1]) for row in filled], delimiter


def _is_numeric(cell: str) -> bool:
    return is_number(cell) or bool(_NUMERIC.fullmatch(cell))


def _is_text(cell: str) -> bool:
    return not _is_numeric(cell) and cell.lower() not in _MISSING


def _counts(cells: Iterable[str], starts: tuple[int, ...] = (0,)) -> bool:
    cells = list(cells)
    return any(all(cell == str(i) for i, cell in enumerate(cells, start)) for start in starts)


def _has_bare_integers(rows: list[Row], skip: int = 0) -> bool:
    return any(WHOLE.fullmatch(cell) for row in rows for cell in row.cells[skip:])


def _take_header(rows: list[Row], notes: list[str]) -> tuple[list[str], list[Row]]:
    """The last of the rows above the numbers, and the rows of numbers."""
    width = len(rows[-1].cells)
    labelled = width > 1 and _is_text(rows[-1].cells[0])

    def is_heading(cells: list[str]) -> bool:
        filled = [cell for cell in cells if cell]
        if not any(map(_is_numeric, cells)):
            return any(_is_text(x) and not _SPOILT_NUMBER.fullmatch(x) for x in filled)
        if len(cells) > 1 and not _is_numeric(cells[0]) and _counts(cells[1:]):
            return True  # pandas' column numbers, after the index's name
        if not cells[0] and len(cells) == width > 1 and _is_over_an_index(cells, rows):
            return True  # column names that are numbers
        if labelled:
            return len(cells) != width
        return _is_text(cells[0]) and (len(filled) != width or not _is_numeric(cells[-1]))

    count = next((i for i, row in enumerate(rows) if not is_heading(row.cells)), None)
    if count is None:
        raise InputError(
            f"it holds no row of numbers: line {rows[0].line} starts {quoted(rows[0].cells[0])}"
        )
    first, rest = rows[count], rows[count + 1 :]
    header = rows[count - 1].cells if count else []
    named = width > 1 and len(header) == width and all(header[1:])
    if rest and not named and _counts(first.cells):  # pandas numbers the columns by default
        if len(first.cells) == width - 1 or not _has_bare_integers(rest):
            header, count = first.cells, count + 1
        elif len(first.cells) > 1:
            raise InputError(
                f"line {first.line} counts from 0, so it may be pandas' header or a row of data: "
                f"put a row of column names first, {_SAVE_BINARY}"
            )
    if count:
        notes.append(f"skipped the heading above line {rows[count].line}")
    return header, rows[count:]


def _is_over_an_index(cells: list[str], rows: list[Row]) -> bool:
    """Whether the first column of the rows below counts from 0, in any spelling."""
    below = [row.cells[0] for row in dropwhile(lambda row: row.cells is not cells, rows)][1:]
    numbers = (cell.replace(",", ".") for cell in below)
    return len(below) > 1 and all(
        REAL.fullmatch(cell) and float(cell) == count for count, cell in enumerate(numbers)
    )


def _rejoin_decimal_commas(rows: list[Row]) -> list[Row]:
    """One column of "0,25" looks like two columns of integers."""
    pairs = [row.cells for row in rows if len(row.cells) != 1 or "." in row.cells[0]]
    if not pairs or not all(
        re.fullmatch(r"[-+]?\d+,\d+([eE][-+]?\d+)?", ",".join(p)) for p in pairs
    ):
        return rows
    if any(pair[0] == "-0" or re.match(r"0\d", pair[-1]) for pair in pairs):
        return [Row(row.line, [",".join(row.cells)]) for row in rows]
    raise InputError(
        f"line {rows[0].line}: {quoted(','.join(rows[0].cells))} may be two integers or one number "
        f"with a decimal comma: use decimal points, name both columns in a header, {_SAVE_BINARY}"
    )


def _has_index(header: list[str], rows: list[Row]) -> bool:
    width, column = len(rows[0].cells), [row.cells[0] for row in rows]
    if width < 2:
        return False
    if all(_is_text(cell) and not _SPOILT_NUMBER.fullmatch(cell) for cell in column):
        return True
    if len(header) == width and _INDEX_NAME.fullmatch(header[0]):
        return True
    if len(header) == width - 1 and _counts(header):
        return True
    if len(rows) < 2 or not _counts(column, (0, 1)):
        return False
    if not _has_bare_integers(rows, skip=1):
        return True
    if len(rows) < 3 or len(header) == width:
        return False
    raise InputError(
        "the first column counts the rows, so it may be an index or data: add a header that "
        f'calls it "index" or gives it another name, {_SAVE_BINARY}'
    )


def _check_numeric(row: Row, skip: int = 0) -> None:
    for cell in row.cells[skip:]:
        if cell in ("...", ".."):
            raise InputError(SHORTENED)
        if _is_text(cell):
            raise InputError(f"line {row.line}: {quoted(cell)} is not a number")


def _with_decimal_points(rows: list[Row], delimiter: str, notes: list[str]) -> list[str]:
    """Every cell as a plain number. One file has one decimal mark, and may group thousands."""
    for row in rows:
        _check_numeric(row)
    cells = [(row.line, cell) for row in rows for cell in row.cells]
    marked = [(line, cell) for line, cell in cells if "," in cell or "." in cell]
    mark = "."
    if delimiter == ";" or any("," in cell for _, cell in marked):
        fits = [each for each in ".," if all(_plain(cell, each) for _, cell in marked)]
        if len(fits) == 2 and marked:
            line, cell = marked[0]
            raise InputError(
                f"line {line}: the mark in {quoted(cell)} may be a decimal mark or group "
                f"thousands: write another number of decimals, {_SAVE_BINARY}"
            )
        mark = fits[0] if fits else "." if "." in marked[0][1] else ","
    if missing := sum(cell.lower() in _MISSING for _, cell in cells):
        notes.append(f"read {missing} empty or N/A cells as NaN, as pandas writes it")
    tokens = []
    for line, cell in cells:
        if (token := _plain(cell, mark)) is None:
            raise InputError(
                f"line {line}: {quoted(cell)} is not a number with {mark!r} as its decimal mark"
            )
        tokens.append(token)
    return tokens


def _plain(cell: str, mark: str) -> str | None:
    if cell.lower() in _MISSING:
        return "nan"
    if mark == "," or not is_number(cell):
        cell = cell.translate(str.maketrans(",.", ".,")) if mark == "," else cell
        if re.fullmatch(r"[-+]?[1-9]\d{0,2}([,' ])\d{3}(\1\d{3})*(\.\d*)?", cell):
            cell = re.sub("[,' ]", "", cell)
    return cell if is_number(cell) else None
