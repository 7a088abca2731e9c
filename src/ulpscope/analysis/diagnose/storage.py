"""A report as a versioned JSON file. Reading one trusts nothing in it."""

import json
import math
from dataclasses import asdict, is_dataclass
from functools import cache
from types import NoneType
from typing import Any, Literal, get_args, get_origin, get_type_hints

from ulpscope.analysis.compare.comparison import json_ready
from ulpscope.analysis.diagnose.report import Report
from ulpscope.devices.provenance import Source
from ulpscope.errors import InputError

FORMAT = "ulpscope-report"
VERSION = 1
MAX_BYTES = 20_000_000
_KINDS = {str: "text", bool: "true or false", int: "a whole number", dict: "an object"}


def report_json(report: Report) -> str:
    document = {"format": FORMAT, "version": VERSION, **json_ready(asdict(report))}
    return json.dumps(document, indent=1, allow_nan=False) + "\n"


def parse_report(data: bytes) -> Report:
    if len(data) > MAX_BYTES:
        raise InputError(f"the report is larger than the limit of {MAX_BYTES // 10**6} MB")
    try:
        document = json.loads(data)
    except (ValueError, RecursionError):
        raise InputError("the report is damaged or cut short: it is not valid JSON") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise InputError("this is not a report: make one with ulpscope.diagnose(...).save(path)")
    version = _decode(document.get("version"), int, "version")
    if version > VERSION:
        raise InputError(
            f"the report has format version {version}, and this ulpscope reads up to version "
            f"{VERSION}: upgrade ulpscope"
        )
    report: Report = _decode(document, Report, "report")
    if report.source not in list(Source):
        raise _damaged("report.source", f"one of {', '.join(Source)}")
    return report


def _decode(value: Any, kind: Any, where: str) -> Any:
    """`value` as the annotation `kind` describes it."""
    origin, parts = get_origin(kind), get_args(kind)
    if NoneType in parts:
        return None if value is None else _decode(value, parts[0], where)
    if isinstance(kind, type) and is_dataclass(kind):
        given, hints = _decode(value, dict, where), _hints(kind)
        return kind(*(_decode(given.get(n), hints[n], f"{where}.{n}") for n in hints))
    if origin is Literal:
        if value not in parts:
            raise _damaged(where, f"one of {', '.join(parts)}")
        return value
    if origin is tuple:
        if not isinstance(value, list):
            raise _damaged(where, "a list")
        return tuple(_decode(each, parts[0], f"{where}[{i}]") for i, each in enumerate(value))
    if origin is dict:
        entries = _decode(value, dict, where).items()
        return {_decode(key, str, where): _decode(each, parts[1], where) for key, each in entries}
    if kind is float:
        if value == "inf":
            return math.inf
        if type(value) not in (int, float) or not 0 <= value <= 1.7e308:
            raise _damaged(where, "a number that is not negative")
        return float(value)
    if type(value) is not kind:
        raise _damaged(where, _KINDS[kind])
    # JSON can spell half a surrogate pair, which no encoder will write.
    return value.encode(errors="replace").decode() if kind is str else value


@cache
def _hints(kind: type) -> dict[str, Any]:
    return get_type_hints(kind)


def _damaged(where: str, expected: str) -> InputError:
    return InputError(f"the report is damaged: {where} must be {expected}")
