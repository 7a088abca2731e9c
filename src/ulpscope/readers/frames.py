"""What `print` shows for a pandas Series or a shortened DataFrame."""

import re
from dataclasses import replace

import pyarrow as pa

from ulpscope.analysis.sides import Side
from ulpscope.errors import InputError
from ulpscope.readers import limits
from ulpscope.readers.labels import is_text_column, note_on
from ulpscope.readers.limits import quoted
from ulpscope.readers.numbers import is_number, parse_numbers

_SERIES_FOOTER = re.compile(r"(?:(?:Name|Length|Freq): .*, )?dtype: (\w+)")
_FRAME_FOOTER = re.compile(r"\[\d+ rows x \d+ columns\]")
_DOTS = ("..", "...")


def read_pandas_printout(text: str) -> Side | None:
    """These end in a line that tells them from a table, and always have an index."""
    footer = text[-1000:].rstrip().rpartition("\n")[2].strip()
    series = _SERIES_FOOTER.fullmatch(footer)
    if not series and not _FRAME_FOOTER.fullmatch(footer):
        return None
    rows = [row for line in text.split("\n", limits.MAX_KEYS) if (row := line.split())][:-1]
    if text.count("\n") > limits.MAX_KEYS or any(row[-1] == "\\" for row in rows) or not rows:
        raise InputError("this pandas printout is too long or too wide: save it with to_csv")
    width = 1 if series else len(rows[-1]) - 1
    # Column names come first, then the index's name if it has one.
    rows = rows if series else rows[1:]
    rows = rows[1:] if rows and len(rows[0]) == 1 and rows[0][0] not in _DOTS else rows
    cuts = [(0, at) for at, row in enumerate(rows) if set(row) <= set(_DOTS)][:1]
    rows = [row for row in rows if not set(row) <= set(_DOTS)]
    if not rows or width < 1 or any(len(row) <= width for row in rows):
        raise InputError("this pandas printout is cut short: save it with to_csv")
    columns = [at for at in range(-width, 0) if rows[0][at] not in _DOTS]
    dots = [at for at in range(-width, 0) if at not in columns][:1]
    texts = [at for at in columns if is_text_column(pa.array([row[at] for row in rows]))]
    texts = texts if len(texts) < len(columns) else []
    columns = [at for at in columns if at not in texts]
    cuts += [(1, sum(column < at for column in columns)) for at in dots]
    tokens = [row[at].replace("<NA>", "nan") for row in rows for at in columns]
    for token in (each for each in tokens if not is_number(each)):
        raise InputError(f"{quoted(token)} is not a number")
    shape = (len(rows),) if series else (len(rows), len(columns))
    side = parse_numbers(tokens, shape, series[1] if series else None)
    notes = ["left out the first column, as an index"]
    notes += [note_on([str(at + width + 2) for at in texts])] if texts else []
    return replace(side, from_table=True, notes=tuple(notes), cuts=tuple(cuts))
