"""A table's text, split into cells. The cells stay in one Arrow array: there may be millions."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ulpscope.readers.numbers import is_number
from ulpscope.text import counted

Indices = NDArray[np.integer]
# A spreadsheet's errors, such as #NUM! and #N/A, start like comments but are cells.
_COMMENT = r'^(#|"?sep=.?"?$)'
_ERROR_CELL = r"^#([A-Z/0]+[!?]|N/A)"
_PREVIEW = 64  # cells of a row are enough to tell a heading from data


class Row(NamedTuple):
    line: int
    width: int
    cells: list[str]  # the first few
    last: str


@dataclass(frozen=True)
class Cells:
    """Rows of cells, which may differ in length."""

    text: pa.StringArray
    starts: Indices  # of each row in `text`
    widths: Indices
    lines: Indices  # where each row stands in the file, from 1

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, rows: slice | NDArray[np.bool_]) -> "Cells":
        return Cells(self.text, self.starts[rows], self.widths[rows], self.lines[rows])

    def row(self, index: int) -> Row:
        start, width = int(self.starts[index]), int(self.widths[index])
        cells = self.text[start : start + min(width, _PREVIEW)].to_pylist()
        last = self.text[start + width - 1].as_py() if width else ""
        return Row(int(self.lines[index]), width, cells or [""], last)

    def columns(self, first: int, end: int | None = None) -> "Cells":
        widths = self.widths if end is None else np.minimum(self.widths, end)
        return Cells(self.text, self.starts + first, np.maximum(widths - first, 0), self.lines)

    def without(self, columns: list[int]) -> "Cells":
        """Of a table whose rows are equally long."""
        kept = np.delete(np.arange(self.widths[0], dtype=np.int32), columns)
        text = self.text.take((self.starts[:, None] + kept).ravel())
        starts = np.arange(len(self), dtype=np.int32) * len(kept)
        return Cells(text, starts, np.full_like(self.widths, len(kept)), self.lines)

    def flat(self) -> pa.StringArray:
        """Every cell, row after row."""
        if not len(self) or np.array_equal(self.starts[1:], (self.starts + self.widths)[:-1]):
            return self.text.slice(self.starts[0] if len(self) else 0, int(self.widths.sum()))
        ends = np.cumsum(self.widths, dtype=np.int32)
        shifts = np.repeat(self.starts - ends + self.widths, self.widths)
        return self.text.take(np.arange(ends[-1], dtype=np.int32) + shifts)

    def line_of(self, cell: int) -> int:
        """The line of the cell that has this index in `flat()`."""
        return int(self.lines[np.searchsorted(np.cumsum(self.widths), cell, side="right")])

    @cached_property
    def filled(self) -> tuple[Indices, Indices]:
        """For each row, the first column that holds something and the one past the last."""
        is_filled = pc.binary_length(self.text).to_numpy() > 0
        if is_filled.all():
            return np.zeros_like(self.widths), self.widths
        at = np.concatenate([[-1], np.flatnonzero(is_filled), [len(is_filled)]])
        first = at[np.searchsorted(at, self.starts)] - self.starts
        end = at[np.searchsorted(at, self.starts + self.widths) - 1] + 1 - self.starts
        return first, np.maximum(end, 0)


def delimiter_of(text: str) -> str:
    """Judged from the last rows of numbers alone: a title may hold any punctuation."""

    def is_data(line: str) -> bool:
        cells = [cell for cell in re.split(r'[\s;|,"]+', line[-200:]) if cell]
        return 2 * sum(map(is_number, cells)) >= len(cells) > 0 and is_number(cells[-1])

    lines = text[-(2**16) :].split("\n")
    lines = [line for line in lines if line.strip() and not line.lstrip().startswith("# ")]
    if len(text) > 2**16 and len(lines) > 1:
        lines = lines[1:]  # it was cut, perhaps inside quotes
    # With text beside the numbers, or a typo, no line may look like data.
    data = [line for line in lines[-100:] if is_data(line)] or lines[-2:]
    data = [re.sub(r'"[^"]*"', "", line) for line in data]
    if len(data) > 1 and re.match(r'\s*"?[^\W\d]', data[0]) and not _starts_with_number(data[0]):
        data = data[1:]  # "seed, 3"
    # A label may hold another delimiter, but seldom on every line.
    used = [each for each in "\t;|," if any(each in line for line in data)]
    last = [line for line in lines[-3:] if any(each in line for each in used)]
    return max(used, key=lambda each: all(each in line for line in data + last), default=" ")


def _starts_with_number(line: str) -> bool:
    return is_number(re.split(r"[\s;|,]", line.strip(), maxsplit=1)[0])


def _is_word(cell: str) -> bool:
    return cell.lstrip('"')[:1].isalpha() and not is_number(cell.strip('"'))


def split(text: str, delimiter: str, notes: list[str]) -> Cells:
    """The cells of each line that is neither blank nor a comment."""
    data = (text if text.endswith("\n") else text + "\n").encode(errors="replace")
    cells, ends, lines = _cut(data, b" \t" if delimiter == " " else delimiter.encode())
    if delimiter == " ":  # a run of spaces is one delimiter
        is_filled = pc.binary_length(cells).to_numpy() > 0
        if not is_filled.all():
            cells, ends = cells.filter(is_filled), np.cumsum(is_filled, dtype=np.int32)[ends - 1]
    elif b" " in data or (b"\t" in data and delimiter != "\t"):
        cells = pc.ascii_trim(cells, " \t")
    widths = np.diff(ends, prepend=np.int32(0))
    table = Cells(cells, ends - widths, widths, lines)

    lengths = pc.binary_length(cells).to_numpy()
    if not widths.all() or not lengths.all():
        is_blank = (widths == 0) | ((widths == 1) & (np.append(lengths, 0)[table.starts] == 0))
        table = table[~is_blank]
        kept = np.flatnonzero(~is_blank)
        if len(kept) and (blank := kept[-1] + 1 - kept[0] - len(kept)):
            notes.append(f"skipped {counted(blank, 'blank line')}")
    if b"#" in data or b"sep=" in data[:100]:
        firsts = table.columns(0, 1).flat()
        is_comment = matches(firsts, _COMMENT) & ~matches(firsts, _ERROR_CELL)
        if (
            len(rows := table[~is_comment])
            and rows.widths[-1] > 1
            and _is_word(rows.row(-1).cells[0])
        ):
            # Among labels, "#12" and "##ing" are labels too.
            is_comment &= (table.widths != rows.widths[-1]) | ~matches(firsts, r"^#\S")
        if is_comment.any():
            notes.append(f"skipped {counted(int(is_comment.sum()), 'comment line')}")
            table = table[~is_comment]
    return replace(table, text=pc.ascii_trim(cells, ' "')) if b'"' in data else table


def _cut(data: bytes, delimiters: bytes) -> tuple[pa.StringArray, Indices, Indices]:
    """The cells, how many have ended by the end of each row, and the line that each row starts on.

    A CSV library can't do this step: a title, or a row of another length, is an error to it, or is
    padded in silence.
    """
    codes = np.frombuffer(data, np.uint8)
    is_end = codes == delimiters[0]
    if delimiters[1:] and delimiters[1:] in data:
        is_end |= codes == delimiters[1]
    is_end |= codes == ord("\n")
    if b'"' in data:
        is_end &= ~_is_quoted(codes, is_end)
    at = np.flatnonzero(is_end)
    offsets = np.zeros(len(at) + 1, np.int32)
    np.add(at, 1, out=offsets[1:], casting="unsafe")
    with_ends = pa.StringArray.from_buffers(len(at), pa.py_buffer(offsets), pa.py_buffer(data))
    cells = pc.binary_slice(with_ends.view(pa.binary()), 0, -1).view(pa.string())
    ends = np.flatnonzero(codes[at] == ord("\n")).astype(np.int32) + 1
    lines = np.arange(1, len(ends) + 1, dtype=np.int32)
    if b'"' in data:
        lines[1:] = np.searchsorted(np.flatnonzero(codes == ord("\n")), at[ends[:-1] - 1]) + 2
    return cells, ends, lines


def matches(cells: pa.StringArray, pattern: str) -> NDArray[np.bool_]:
    found = pc.match_substring_regex(cells, pattern)
    return np.asarray(found.to_numpy(zero_copy_only=False))


def _is_quoted(codes: NDArray[np.uint8], is_end: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """A cell may span lines if all quotes are in their places. Otherwise a line ends its quotes."""
    is_quote = codes == ord('"')
    inside = np.logical_xor.accumulate(is_quote)
    at, is_edge = np.flatnonzero(is_quote), is_end | is_quote
    if not inside[-1] and is_edge[at[::2] - 1].all() and is_edge[at[1::2] + 1].all():
        return inside
    if not (is_end[at - 1] | (codes[at - 1] == ord(" "))).any():  # inches, as in 5" nail
        return np.zeros_like(inside)
    ends = np.flatnonzero(codes == ord("\n"))
    inside ^= np.repeat(np.append(False, inside[ends[:-1]]), np.diff(ends, prepend=-1))
    inside[ends] = False
    return inside
