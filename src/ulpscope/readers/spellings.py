"""How spreadsheets and other programs spell a table's numbers."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ulpscope.errors import InputError
from ulpscope.readers.cells import Cells, matches
from ulpscope.readers.limits import quoted
from ulpscope.readers.numbers import NUMBER_PATTERN, REAL, is_number, some_of, values_of

SAVE_BINARY = "or save the tensor with np.save"
MISSING = ("", "na", "n/a", "#n/a", "#num!", "<na>", "null", "none")
DATE = r"^(\d{1,4}[-/.]\d\d?[-/.]\d{1,4}($|[ T])|\d\d?:\d\d)"
_NUMERIC = re.compile(r"[-+]?[.,]?[0-9][0-9.,' ]*(?:[eE][-+]?[0-9]+)?")
_GROUPED = r"^[-+]?[1-9]\d{0,2}((,\d{3})+|('\d{3})+|( \d{3})+)(\.\d*)?$"
_PLAIN_SPELLINGS = {
    # What Microsoft's C library prints for NaN and for infinity.
    r"(?i)^-?(nan\(\w+\)|1\.#(IND|[QS]NAN)0*)$": "nan",
    r"^(-?)1\.#INF0*$": r"\1inf",
    # What csv.writer makes of a loss without .item().
    r"^tensor\(([-+.\w]+)([,.] .*)?\)$": r"\1",
}
_SWAPPED_MARKS = bytes.maketrans(b",.", b".,")


def is_numeric(cell: str) -> bool:
    is_respelled = any(re.match(pattern, cell) for pattern in _PLAIN_SPELLINGS)
    is_grouped = bool(_NUMERIC.fullmatch(cell)) and not re.match(DATE, cell)
    return is_number(cell) or is_grouped or is_respelled


def is_text(cell: str) -> bool:
    return not is_numeric(cell) and cell.lower() not in MISSING


def decimal_mark(table: Cells, cells: pa.StringArray) -> str:
    """One file has one decimal mark, and may group thousands with the other."""
    at = np.arange(0, len(cells), len(cells) // 512 | 1)
    if not (is_marked := matches(cells.take(at), "[,.]")).any():  # marks are rare, or absent
        at, is_marked = np.arange(len(cells)), matches(cells, "[,.]")
    if not len(at := at[is_marked]):
        return "."
    marked = cells.take(at)
    fits = [mark for mark in ".," if matches(_respelled(marked, mark), NUMBER_PATTERN).all()]
    first = cells[at[0]].as_py()
    if len(fits) == 2:
        raise InputError(
            f"line {table.line_of(at[0])}: the mark in {quoted(first)} may be a decimal mark or "
            f"group thousands: write another number of decimals, {SAVE_BINARY}"
        )
    return fits[0] if fits else "." if "." in first else ","


def plain_numbers(
    table: Cells, cells: pa.StringArray, mark: str, notes: list[str]
) -> tuple[pa.StringArray, pa.Array | None]:
    """Every cell as a plain number, and their values if those came as a by-product."""
    is_empty = pc.equal(pc.binary_length(cells), 0)
    missing = is_empty.true_count
    plain = _with_points(pc.if_else(is_empty, "nan", cells) if missing else cells, mark)
    values = None
    if all(map(REAL.fullmatch, some_of(plain))):
        try:
            values = values_of(plain)
        except pa.ArrowInvalid:
            values = None
    if values is None:
        missing = pc.is_in(pc.ascii_lower(cells), pa.array(MISSING)).true_count
        plain = _respelled(cells, mark)
        for at in np.flatnonzero(~matches(plain, NUMBER_PATTERN))[:1]:
            cell = cells[at].as_py()
            how = "" if is_text(cell) else f" with {mark!r} as its decimal mark"
            raise InputError(f"line {table.line_of(at)}: {quoted(cell)} is not a number{how}")
    if missing:
        notes.append(f"read {missing} empty, N/A or #NUM! cells as NaN")
    return plain, values


def _with_points(cells: pa.StringArray, mark: str) -> pa.StringArray:
    if mark == ".":
        return cells
    _, offsets, data = cells.buffers()
    text = data.to_pybytes()
    # Few files group thousands, and replacing one mark takes half the time of swapping two.
    text = text.translate(_SWAPPED_MARKS) if b"." in text else text.replace(b",", b".")
    swapped = pa.py_buffer(text)
    return pa.StringArray.from_buffers(len(cells), offsets, swapped, offset=cells.offset)


def _respelled(cells: pa.StringArray, mark: str) -> pa.StringArray:
    cells = _with_points(cells, mark)
    cells = pc.if_else(pc.is_in(pc.ascii_lower(cells), pa.array(MISSING)), "nan", cells)
    if (grouped := matches(cells, _GROUPED)).any():
        bare = cells
        for separator in ",' ":
            bare = pc.replace_substring(bare, separator, "")
        cells = pc.if_else(grouped, bare, cells)
    for pattern, plain in _PLAIN_SPELLINGS.items():
        if (found := matches(cells, pattern)).any():
            respelled = pc.replace_substring_regex(cells.filter(found), pattern, plain)
            cells = pc.replace_with_mask(cells, pa.array(found), respelled)
    return cells
