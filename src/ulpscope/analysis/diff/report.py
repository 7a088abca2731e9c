"""A report on two runs, which prints, shows in a notebook, and saves as a versioned JSON file."""

import os
import textwrap
from dataclasses import asdict, dataclass
from html import escape
from pathlib import Path

from ulpscope.analysis.compare.comparison import section
from ulpscope.analysis.diff.findings import Findings, LayerGap
from ulpscope.analysis.measures import ratio
from ulpscope.analysis.runs.running import listed_layers
from ulpscope.analysis.tables import Table, aligned
from ulpscope.storage import StoredFormat, to_json, write_whole
from ulpscope.text import number

DIFF = StoredFormat("diff", 1, "ulpscope.diff(a, b).save(path)")
LAYERS_NOTE = (
    "Gaps are relative L2 gaps between the two runs. Inherited is the largest gap before the "
    "layer. Allowed is what that gap and the layer's precision can explain."
)
_MOST_ROWS = 12


@dataclass(frozen=True, repr=False)
class DiffReport(Findings):
    """Print it, or `save` it and open the file on the Diagnose page."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write versioned JSON. It holds names and gaps, but no weights, inputs or outputs."""
        write_whole(Path(path), diff_json(self), "report")

    def __repr__(self) -> str:
        runs = (("A", self.a), ("B", self.b))
        lines = [f"{side}: {run.model} on {run.device} ({run.source})" for side, run in runs]
        lines += section("Before any arithmetic", difference_lines(self))
        lines += ["", textwrap.fill(f"{self.verdict}: {self.summary}", 100)]
        shown, count = _notable(self.layers), len(self.layers)
        part = f" ({len(shown)} of {count}; report.layers has all)" if len(shown) < count else ""
        lines += ["", f"Layers{part}", *aligned(layer_table(shown))]
        lines.append(textwrap.indent(textwrap.fill(LAYERS_NOTE, 98), "  "))
        return "\n".join(lines + section("Notes", (*unmatched_lines(self), *self.notes)))

    def _repr_html_(self) -> str:
        return f'<pre style="text-align: left">{escape(repr(self))}</pre>'


def diff_json(report: DiffReport) -> str:
    return to_json(DIFF.header | asdict(report))


def parse_diff(data: bytes) -> DiffReport:
    return DIFF.parse(data, DiffReport, strict=False)


def difference_lines(report: Findings) -> tuple[str, ...]:
    same = "No difference was found in inputs, weights, mode, dtype, flags or versions."
    return tuple(each.text for each in report.differences) or (same,)


def unmatched_lines(report: Findings) -> tuple[str, ...]:
    sides = {"A": report.only_in_a, "B": report.only_in_b}
    return tuple(f"Only in {side}: {listed_layers(x)}." for side, x in sides.items() if x)


def layer_table(layers: tuple[LayerGap, ...]) -> Table:
    header: Table = [("layer", "type", "inherited", "gap", "allowed", "verdict")]
    return header + [
        (x.label, x.kind, number(x.inherited), number(x.gap), number(x.allowed), x.outcome)
        for x in layers
    ]


def _notable(layers: tuple[LayerGap, ...]) -> tuple[LayerGap, ...]:
    """The rows around the first fault, or else those that come nearest to being one."""
    if len(layers) <= _MOST_ROWS:
        return layers
    faults = (at for at, x in enumerate(layers) if x.verdict in ("not-rounding", "non-finite"))
    if (fault := next(faults, None)) is not None:
        return layers[max(fault - 3, 0) : fault + 4]
    nearest = set(sorted(layers, key=lambda x: -ratio(x.gap, x.allowed))[:5])
    return tuple(layer for layer in layers if layer in nearest)
