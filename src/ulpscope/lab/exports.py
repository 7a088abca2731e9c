"""A result as JSON or CSV, with everything needed to say where it came from."""

import csv
import io
from collections.abc import Iterator, Mapping
from typing import Any

from ulpscope import __version__
from ulpscope.lab.parameters import values_of
from ulpscope.lab.scenario import Result
from ulpscope.storage import json_data

FORMAT = "ulpscope-result"
VERSION = 1

Document = dict[str, Any]


def summary(name: str, params: Any, result: Result, environment: Mapping[str, str]) -> Document:
    return {
        "format": FORMAT,
        "version": VERSION,
        "scenario": name,
        "params": values_of(params),
        "source": str(result.provenance.source),
        "device": result.provenance.device_name,
        "environment": {"ulpscope": __version__, **environment},
        "finding": result.finding,
        "notes": list(result.notes),
        "metrics": dict(result.metrics),
    }


def with_tables(
    document: Document, result: Result, details: Mapping[str, Result] | None = None
) -> Document:
    """A detail's tables are named DETAIL.TABLE, and each row says where it came from."""
    tables = dict(result.tables)
    for detail, found in (details or {}).items():
        label = {"source": str(found.provenance.source), "device": found.provenance.device_name}
        for name, table in found.tables.items():
            missing = {column: text for column, text in label.items() if column not in table}
            tables[f"{detail}.{name}"] = table.assign(**missing)
    return {**document, "tables": {name: each.to_dict("records") for name, each in tables.items()}}


def to_csv(document: Document) -> str:
    """One value a line, so that tables of any shape and their source fit in one file."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(("section", "row", "name", "value"))
    writer.writerows(map(_inert, line) for line in _lines(json_data(document)))
    return text.getvalue()


def _lines(document: Document) -> Iterator[tuple[Any, ...]]:
    for key, entry in document.items():
        if key == "tables":
            for table, rows in entry.items():
                for index, row in enumerate(rows):
                    yield from ((f"tables.{table}", index, *cell) for cell in row.items())
        elif isinstance(entry, dict):
            yield from ((key, "", *cell) for cell in entry.items())
        elif isinstance(entry, list):
            yield from ((key, index, "text", value) for index, value in enumerate(entry))
        else:
            yield ("result", "", key, entry)


def _inert(cell: Any) -> Any:
    """Quote text that a spreadsheet would run as a formula."""
    if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")):
        try:
            float(cell)
        except ValueError:
            return f"'{cell}"
    return cell
