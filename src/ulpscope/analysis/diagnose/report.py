"""A report: findings that print, show in a notebook, and save as a versioned JSON file."""

import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from ulpscope.analysis.diagnose.findings import Findings
from ulpscope.analysis.diagnose.printing import as_html, as_text
from ulpscope.storage import StoredFormat, to_json, write_whole

REPORT = StoredFormat("report", 2, "ulpscope.diagnose(...).save(path)")


@dataclass(frozen=True, repr=False)
class Report(Findings):
    """Print it, show it in a notebook, or `save` it and open the file on the Diagnose page."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write versioned JSON. It holds names and errors, but no weights, inputs or outputs."""
        write_whole(Path(path), report_json(self), "report")

    def __repr__(self) -> str:
        return as_text(self)

    def _repr_html_(self) -> str:
        return as_html(self)


def report_json(report: Report) -> str:
    return to_json(REPORT.header | asdict(report))


def parse_report(data: bytes) -> Report:
    report = REPORT.parse(data, Report, strict=False)
    # Version 1 had no `certain`, and called outputs identical even where it had only guessed.
    is_guess = report.verdict == "identical" and report.source == "estimated"
    return replace(report, certain=False) if is_guess else report
