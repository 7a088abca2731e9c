"""A verdict with the binned tables that its charts need. It keeps none of the tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pandas as pd

from ulpscope import __version__
from ulpscope.analysis.compare import evidence
from ulpscope.analysis.compare.comparison import Comparison, compare_with_gaps
from ulpscope.analysis.compare.gaps import Gaps
from ulpscope.analysis.measures import log_histogram
from ulpscope.analysis.sides import Side
from ulpscope.analysis.verdicts import Precision
from ulpscope.lab import Provenance
from ulpscope.lab.exports import Document
from ulpscope.readers import aligned

_NAMES = ("A", "B", "Reference")


@dataclass(frozen=True)
class Judged:
    comparison: Comparison
    shape: tuple[int, ...]
    differing: int
    total: int
    histogram: pd.DataFrame
    gap_map: pd.DataFrame
    notes: tuple[str, ...]  # what the readers skipped or assumed


def judge_sides(
    sides: Sequence[Side], precision: Precision | None = None, scale: float | None = None
) -> Judged:
    """`sides` is A and B, and may end with a reference."""
    return _judged(*compare_with_gaps(*aligned(sides), precision=precision, scale=scale), sides)


def judge_by_name(
    files: Sequence[Mapping[str, Side]],
    precision: Precision | None = None,
    scale: float | None = None,
) -> Judged:
    """A verdict for each name. The charts' tables are those of the worst."""
    comparison, gaps = compare_with_gaps(*files, precision=precision, scale=scale)
    worst = [side for file in files for name, side in file.items() if name == comparison.name]
    return _judged(comparison, gaps, worst)


def _judged(comparison: Comparison, gaps: Gaps, sides: Sequence[Side]) -> Judged:
    notes = tuple(
        f"{name}: {'; '.join(side.notes)}."
        for name, side in zip(_NAMES, sides, strict=False)
        if side.notes
    )
    differing = gaps.differing + len(gaps.clashes)
    bins = log_histogram({"gap": gaps.gap})
    bins = bins[(bins["kind"] == "bin") & (bins["count"] > 0)]
    tables = bins[["low", "high", "count"]], evidence.gap_map(gaps)
    return Judged(comparison, gaps.shape, differing, gaps.gap.size, *tables, notes)


def as_document(judged: Judged, provenance: Provenance | None) -> Document:
    """What `ulpscope compare --json` prints, with the source and the charts' tables."""
    document = judged.comparison.to_dict()
    tables = {"gaps": judged.histogram, "map": judged.gap_map}
    if parts := judged.comparison.parts:
        tables["tensors"] = pd.DataFrame(
            [(name, x.verdict, x.certain, x.cause or "", x.max_abs) for name, x in parts.items()],
            columns=["name", "verdict", "certain", "cause", "max_abs"],
        )
    return document | {
        "source": str(provenance.source) if provenance else "your own data",
        "device": provenance.device_name if provenance else None,
        "environment": {"ulpscope": __version__},
        "notes": list(judged.notes),
        "tables": {name: table.to_dict("records") for name, table in tables.items()},
    }
