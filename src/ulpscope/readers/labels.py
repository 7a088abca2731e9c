"""The columns of a table that hold text, such as labels, ids and dates."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ulpscope.readers import limits
from ulpscope.readers.cells import Cells, matches
from ulpscope.readers.numbers import NUMBER_PATTERN
from ulpscope.readers.spellings import DATE, MISSING

# A measured value, though perhaps with a unit, a typo or tensor(...) around it.
_MEASURED = r"^([\w.]*[(\[]|[-+－$€£'=])*(\d[\d,' ]*)?(\d\.#|[.,]\d)"
# A whole number with a unit, or a spreadsheet's error, is no label either.
_SPOILT = (
    r"^([\w.]*[(\[]|[-+－$€£'=])*\d[\d,' ]*([eE][-+]?\d+)?(\.\W*|[^\d.]{0,4})$|^#[A-Z/0]+[!?]$"
    r"|(?i)^[-+](nan|inf)|^(nan|tensor)\("
)
_IN_NUMBERS = b'0123456789.,;|+-eE" \t\n'


def is_text_column(cells: pa.StringArray) -> bool:
    """Most of it is labels. Some may be digits, but one measured value makes the rest typos."""
    is_label = _are_labels(cells)
    is_measured = matches(cells, _MEASURED) & ~is_label
    present = len(cells) - pc.is_in(pc.ascii_lower(cells), pa.array(MISSING)).true_count
    return bool(2 * is_label.sum() > present and not is_measured.any())


def text_columns(body: Cells) -> list[int]:
    """Of a table whose rows are equally long."""
    cells, width = body.flat(), int(body.widths[0])
    # Patterns are slow, and a long table seldom has a sign that numbers don't use.
    if not _bytes_of(cells).translate(None, _IN_NUMBERS):
        cells = body[-1:].flat()
    suspects = np.flatnonzero(_are_labels(cells).reshape(-1, width).any(axis=0)).tolist()
    limits.check_keys(len(suspects))
    found = [at for at in suspects if is_text_column(body.columns(at, at + 1).flat())]
    return found if len(found) < width else []


def note_on(columns: list[str]) -> str:
    listed = ", ".join(columns[:8]) + (", ..." if len(columns) > 8 else "")
    which = "column" if len(columns) == 1 else "columns"
    return f"left out the text in {which} {listed}, and kept the rows in their order"


def _are_labels(cells: pa.StringArray) -> NDArray[np.bool_]:
    is_label = ~matches(cells, NUMBER_PATTERN)
    others = cells.filter(is_label)
    is_missing = pc.is_in(pc.ascii_lower(others), pa.array(MISSING)).to_numpy(zero_copy_only=False)
    is_spoilt = matches(others, _MEASURED) | matches(others, _SPOILT)
    is_label[is_label] = matches(others, DATE) | ~(is_missing | is_spoilt)
    return is_label


def _bytes_of(cells: pa.StringArray) -> bytes:
    _, offsets, data = cells.buffers()
    start, end = np.frombuffer(offsets, np.int32)[[cells.offset, cells.offset + len(cells)]]
    return bytes(data[start:end]) if data else b""
