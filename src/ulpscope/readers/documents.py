"""JSON, and what `print` shows for a pandas Series or a shortened DataFrame."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ulpscope.analysis.sides import Side
from ulpscope.errors import InputError
from ulpscope.readers import limits
from ulpscope.readers.limits import Entry, quoted
from ulpscope.readers.numbers import is_number, parse_numbers

_SERIES_FOOTER = re.compile(r"(?:(?:Name|Length|Freq): .*, )?dtype: (\w+)")
_FRAME_FOOTER = re.compile(r"\[\d+ rows x \d+ columns\]")
_DOTS = ("..", "...")
_WORDS = {None: b"nan", True: b"1", False: b"0"}


def read_json(text: str) -> dict[str, Entry] | None:
    """The arrays by key, or None if this is not JSON that holds any."""
    if not re.match(r"\s*[\[{]", text):
        return None
    try:
        # Numbers stay as digits, which tell how much printing lost, and as bytes, unlike strings.
        keep = str.encode
        document = json.loads(text, parse_float=keep, parse_int=keep, parse_constant=keep)
    except (ValueError, RecursionError):
        return None
    entries: dict[str, Entry] = {}
    for key, tokens, shape in _arrays(document):
        while key in entries:  # {"a.b": x, "a": {"b": y}}
            key += f" ({len(entries) + 1})"
        entries[key] = Entry(shape, partial(parse_numbers, tokens, shape))
    return entries


def _arrays(document: Any) -> Iterator[tuple[str, list[bytes], tuple[int, ...]]]:
    queue = [("", document)]
    for key, item in queue:
        if isinstance(item, list) and item and all(isinstance(each, dict) for each in item):
            item = _as_columns(item)
        if isinstance(item, dict):
            queue += [(f"{key}.{name}"[:200] if key else name[:200], item[name]) for name in item]
            limits.check_keys(len(queue))
        elif item is not None and (array := _as_array(item, key)):
            yield key, *array


def _as_columns(records: list[dict[str, Any]]) -> dict[str, Any]:
    """A log of like records, such as [{"loss": 0.5}, {"loss": 0.4}], is one array for each name."""
    if all(record.keys() == records[0].keys() for record in records):
        return {name: [record[name] for record in records] for name in records[0]}
    return {str(index): record for index, record in enumerate(records)}


def _as_array(item: Any, key: str) -> tuple[list[bytes], tuple[int, ...]] | None:
    where = f"{quoted(key)}: " if key else ""
    array = np.array(item, dtype=object)
    limits.check_shape(array.shape)
    cells = array.ravel().tolist()
    kinds = set(map(type, cells))
    if list in kinds:
        raise InputError(f"{where}the rows differ in length, or it mixes numbers and lists")
    if kinds <= {bytes}:
        return cells, array.shape
    is_quoted = array.ndim and kinds == {str} and all(map(is_number, cells))
    if not kinds & {bytes, bool} and not is_quoted:
        return None  # names and other text
    for cell in cells:
        if isinstance(cell, dict) or (isinstance(cell, str) and not is_number(cell)):
            raise InputError(f"{where}{quoted(str(cell))} is not a number")
    return [_WORDS.get(cell, cell) for cell in cells], array.shape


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
    cuts += [(1, at + width) for at in range(-width, 0) if at not in columns][:1]
    tokens = [row[at].replace("<NA>", "nan") for row in rows for at in columns]
    for token in (each for each in tokens if not is_number(each)):
        raise InputError(f"{quoted(token)} is not a number")
    shape = (len(rows),) if series else (len(rows), len(columns))
    side = parse_numbers(tokens, shape, series[1] if series else None)
    notes = ("left out the first column, as an index",)
    return replace(side, from_table=True, notes=notes, cuts=tuple(cuts))
