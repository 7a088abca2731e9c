"""Which rows of a table are its heading, and whether its first column is an index."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from ulpscope.errors import InputError
from ulpscope.readers.cells import Cells, Row
from ulpscope.readers.limits import quoted
from ulpscope.readers.numbers import REAL, WHOLE, some_of
from ulpscope.readers.spellings import SAVE_BINARY, is_numeric, is_text

_INDEX_NAME = re.compile(r"|index|idx|id|row|#|unnamed: ?0", re.IGNORECASE)
# A number with a unit or a typo, or a spreadsheet's error. It must not pass for a label.
_SPOILT_NUMBER = re.compile(r"[-+－($€£'=]*[.,]?\d[^ ]*|#[A-Z/0]+[!?]|[-+](?i:nan|inf).*")
_LONGEST_HEADING = 1000  # rows
_PREVIEW = 200  # rows


@dataclass(frozen=True)
class Heading:
    count: int  # of the rows above the numbers
    header: Row | None  # the last of them
    # Whether a lone 0 above one column may as well be a value as pandas' name for the column.
    is_unsure: bool = False


def heading_of(table: Cells) -> Heading:
    last = table.row(-1)
    width = last.width
    is_labelled = width > 1 and is_text(last.cells[0])

    def is_heading(index: int) -> bool:
        row = table.row(index)
        cells = row.cells
        is_under_names = index > 0 and _names_all(table.row(index - 1), width)
        if not any(map(is_numeric, cells)):
            return any(map(_is_label, cells)) and not (is_under_names and _is_like(row, last))
        if is_under_names and cells[0]:
            return False  # so a typo in the first row is an error, and never a second header
        if _numbers_its_columns(row, table[index + 1 :]):
            return True
        if not cells[0] and row.width == width > 1 and _is_over_an_index(table[index + 1 :]):
            return True  # column names that are numbers
        if is_labelled:
            return row.width != width
        is_full = row.width == width and all(cells) and (is_numeric(row.last) or is_text(last.last))
        return _is_label(cells[0]) and not is_full

    count = next((i for i in range(min(len(table), _LONGEST_HEADING)) if not is_heading(i)), None)
    if count is None:
        first = table.row(0)
        raise InputError(
            f"it holds no row of numbers: line {first.line} starts {quoted(first.cells[0])}"
        )
    first, rest = table.row(count), table[count + 1 :]
    header = table.row(count - 1) if count else None
    is_named = header is not None and header.width == width and all(header.cells[width > 1 :])
    if not len(rest) or is_named or not _counts(first.cells):
        return Heading(count, header)
    # The first row counts from 0, as pandas' default column names do.
    if first.width == width == 1:
        return _of_one_column(Heading(count, header), first, rest)
    if first.width == width - 1 or not _has_bare_integers(rest):
        return Heading(count + 1, first)
    raise _header_or_data(first)


def _names_all(row: Row, width: int) -> bool:
    return row.width == width > 1 and all(map(is_text, row.cells[1:]))


def _is_like(row: Row, last: Row) -> bool:
    """Whether a row has text only where the last one does, though its numbers may be missing."""
    if row.width != last.width or not any(map(is_text, last.cells)):
        return False
    return all(is_text(b) or not is_text(a) for a, b in zip(row.cells, last.cells, strict=True))


def _numbers_its_columns(row: Row, below: Cells) -> bool:
    """Whether these are pandas' column numbers, beside the names of an index or of text columns."""
    numbered = [at for at, cell in enumerate(row.cells) if is_numeric(cell)]
    names = [cell for at, cell in enumerate(row.cells) if at not in numbered]
    if not names or not all(names[bool(numbered[0]) :]):
        return False
    if not _counts(row.cells[at] for at in numbered):
        return False
    if not row.cells[0]:
        return True
    if _has_bare_integers(below.columns(numbered[0], numbered[-1] + 1)):
        # Among integers, "cat,0,1" is as likely a row of data, unless the first column is numbers.
        return bool(numbered[0]) and not is_text(below.row(0).cells[0])
    if numbered == [0]:
        raise _header_or_data(row)
    return True


def _header_or_data(row: Row) -> InputError:
    return InputError(
        f"line {row.line} counts from 0, so it may be pandas' header or a row of data: "
        f"put a row of column names first, {SAVE_BINARY}"
    )


def _of_one_column(above: Heading, first: Row, rest: Cells) -> Heading:
    cells = some_of(rest.flat())
    whole = [bool(WHOLE.fullmatch(cell)) for cell in cells]
    if any(whole) and not all(whole):
        return above  # pandas writes no bare integer among floats
    # A writer that gives another whole number as 2.0 would have given a zero as 0.0.
    if any(re.fullmatch(r"-?\d+[.,]0", cell) for cell in cells):
        return Heading(above.count + 1, first)
    return Heading(above.count + 1, first, is_unsure=True)


def has_index(header: Row | None, table: Cells) -> bool:
    width = int(table.widths[0])
    if width < 2:
        return False
    column = table.columns(0, 1).flat()
    if header and header.width == width and _INDEX_NAME.fullmatch(header.cells[0]):
        return True
    if header and header.width == width - 1 and _counts(header.cells):
        return True
    if len(table) < 2 or not any(_counts_rows(column, start) for start in (0, 1)):
        return False
    if not _has_bare_integers(table.columns(1)):
        return True
    if len(table) < 3 or (header and header.width == width):
        return False
    raise InputError(
        "the first column counts the rows, so it may be an index or data: add a header that "
        f'calls it "index" or gives it another name, {SAVE_BINARY}'
    )


def _is_label(cell: str) -> bool:
    return is_text(cell) and not _SPOILT_NUMBER.fullmatch(cell)


def _counts(cells: Iterable[str], start: int = 0) -> bool:
    return all(cell == str(i) for i, cell in enumerate(cells, start))


def _counts_rows(column: pa.StringArray, start: int) -> bool:
    if not _counts(column[:_PREVIEW].to_pylist(), start):
        return False
    return bool(column.equals(pa.array(np.arange(start, start + len(column))).cast(pa.string())))


def _has_bare_integers(table: Cells) -> bool:
    return any(map(WHOLE.fullmatch, some_of(table[:_PREVIEW].flat())))


def _is_over_an_index(below: Cells) -> bool:
    """Whether the first column counts from 0, in any spelling."""
    column = below[:_PREVIEW].columns(0, 1).flat().to_pylist()
    numbers = (cell.replace(",", ".") for cell in column)
    return len(column) > 1 and all(
        REAL.fullmatch(cell) and float(cell) == count for count, cell in enumerate(numbers)
    )
