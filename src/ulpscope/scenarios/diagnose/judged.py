"""A verdict with the binned tables that its charts need. It keeps none of the tensors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ulpscope.analysis.compare import Comparison
from ulpscope.analysis.compare.procedure import compare_with_gaps
from ulpscope.analysis.gaps import Gaps
from ulpscope.analysis.measures import BINS_PER_DECADE, pieces
from ulpscope.analysis.verdicts import Precision
from ulpscope.lab import Provenance
from ulpscope.lab.exports import Document

_MAP_CELLS = (24, 48)


@dataclass(frozen=True)
class Judged:
    """All but the comparison describe its worst tensor."""

    comparison: Comparison
    shape: tuple[int, ...]
    differing: int
    total: int
    histogram: pd.DataFrame
    gap_map: pd.DataFrame


def judge_sides(
    results: Sequence[object], precision: Precision | None = None, scale: float | None = None
) -> Judged:
    """`results` is A and B, as `compare` takes them, and may end with a reference."""
    comparison, gaps = compare_with_gaps(*results, precision=precision, scale=scale)
    rows = [(low, low * 10 ** (1 / BINS_PER_DECADE), n) for low, n in comparison.gap_sizes if n]
    histogram = pd.DataFrame(rows, columns=["low", "high", "count"])
    if gaps is None:
        return Judged(comparison, (), 0, 0, histogram, pd.DataFrame())
    differing = gaps.differing + len(gaps.clashes)
    return Judged(comparison, gaps.shape, differing, gaps.gap.size, histogram, _gap_map(gaps))


def _gap_map(gaps: Gaps) -> pd.DataFrame:
    """The largest gap in each block of the tensor, with all dimensions but the last as rows."""
    grid = gaps.gap.reshape(-1, gaps.width)
    rows, columns = (
        np.append(np.arange(0, length, math.ceil(length / most)), length)
        for length, most in zip(grid.shape, _MAP_CELLS, strict=True)
    )
    blocks = np.maximum.reduceat(np.maximum.reduceat(grid, columns[:-1], 1), rows[:-1], 0)
    for piece in pieces(len(gaps.clashes)):
        y, x = np.divmod(gaps.clashes[piece], gaps.width)
        blocks[y // rows[1], x // columns[1]] = np.inf
    row, column = np.indices(blocks.shape).reshape(2, -1)
    return pd.DataFrame(
        {
            "row": rows[row],
            "row_end": rows[row + 1],
            "column": columns[column],
            "column_end": columns[column + 1],
            "gap": blocks.reshape(-1),
        }
    )


def as_document(judged: Judged, provenance: Provenance | None) -> Document:
    """What `ulpscope compare --json` prints, with the source and the charts' tables."""
    tables = {"gaps": judged.histogram, "map": judged.gap_map}
    if parts := judged.comparison.parts:
        tables["tensors"] = pd.DataFrame(
            [(name, x.verdict, x.certain, x.cause or "", x.max_abs) for name, x in parts.items()],
            columns=["name", "verdict", "certain", "cause", "max_abs"],
        )
    return judged.comparison.to_dict() | {
        "source": str(provenance.source) if provenance else "your own data",
        "device": provenance.device_name if provenance else None,
        "tables": {name: table.to_dict("records") for name, table in tables.items()},
    }
