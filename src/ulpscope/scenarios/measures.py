"""Error statistics. Every side of a comparison is scored against float64, not against the CPU."""

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike

from ulpscope.arithmetic.formats import Doubles
from ulpscope.scenarios.base import Result

Values = torch.Tensor | ArrayLike

BINS_PER_DECADE = 4
# In relative L2 error, float32 sums stay well below this, and TF32's input rounding well above.
REDUCED_PRECISION_ERROR = 2e-5


@dataclass(frozen=True)
class Gap:
    """How far values are from a reference. The sizes cover the pairs where both are finite."""

    max_abs: float
    mean_abs: float
    sum_abs: float
    rel_l2: float  # the norm of the differences over the norm of the reference
    largest: float  # the reference's largest magnitude
    differing: int
    non_finite: int
    total: int

    @property
    def max_scaled(self) -> float:
        """The worst gap as a share of the largest output."""
        return ratio(self.max_abs, self.largest)


def ratio(top: float, bottom: float) -> float:
    """`top / bottom` for sizes, where nothing out of nothing is 0."""
    if bottom == 0:
        return math.inf if top else 0.0
    return top / bottom


def metric(result: Result, name: str) -> float:
    """One of a result's metrics as a number. None becomes NaN, which fails every comparison."""
    value = result.metrics[name]
    return math.nan if value is None else value


def doubles(values: Values) -> Doubles:
    """A flat float64 copy or view."""
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu().double().numpy()
    return np.asarray(values, np.float64).ravel()


def in_float64(function: Callable[..., Any], *inputs: torch.Tensor) -> Any:
    """The reference answer: the same code on the CPU, with its inputs widened."""
    with torch.no_grad():
        return function(*(tensor.double() for tensor in inputs))


def measure_gap(values: Values, reference: Values) -> Gap:
    found, wanted = doubles(values), doubles(reference)
    total = found.size
    differing = int(np.count_nonzero(found != wanted))
    finite = np.isfinite(found) & np.isfinite(wanted)
    if not finite.all():
        differing -= int(np.count_nonzero(np.isnan(found) & np.isnan(wanted)))
        found, wanted = found[finite], wanted[finite]
    gaps = np.abs(found - wanted)
    return Gap(
        max_abs=float(gaps.max(initial=0)),
        mean_abs=ratio(float(gaps.sum()), gaps.size),
        sum_abs=float(gaps.sum()),
        rel_l2=math.sqrt(ratio(float(np.square(gaps).sum()), float(np.square(wanted).sum()))),
        largest=float(np.abs(wanted).max(initial=0)),
        differing=differing,
        non_finite=total - gaps.size,
        total=total,
    )


def gap_row(gap: Gap, **labels: object) -> dict[str, object]:
    """One row of a table: `labels`, then the gap's fields."""
    return {**labels, **asdict(gap)}


def log_histogram(sizes: Mapping[str, Values]) -> pd.DataFrame:
    """Each series' magnitudes in bins a quarter of a decade wide.

    The columns are series, kind, low, high, count and share. A log axis has no place for zeros
    or non-finite values, so they get rows of their own: `kind` is "bin", "zero" or "non-finite".
    """
    rows: list[tuple[str, str, float, float, int, float]] = []
    for series, values in sizes.items():
        magnitudes = np.abs(doubles(values))
        finite = magnitudes[np.isfinite(magnitudes)]
        positive = finite[finite > 0]
        found = [
            ("zero", 0.0, 0.0, finite.size - positive.size),
            ("non-finite", math.nan, math.nan, magnitudes.size - finite.size),
        ]
        if positive.size:
            bins = np.floor(np.log10(positive) * BINS_PER_DECADE).astype(np.int64)
            first = int(bins.min())
            found += [
                ("bin", _edge(index), _edge(index + 1), int(count))
                for index, count in enumerate(np.bincount(bins - first), first)
            ]
        rows += [(series, *row, ratio(row[-1], magnitudes.size)) for row in found]
    return pd.DataFrame(rows, columns=["series", "kind", "low", "high", "count", "share"])


def error_histogram(outputs: Mapping[str, Values], exact: Values) -> pd.DataFrame:
    """`log_histogram` of each output's absolute error."""
    reference = doubles(exact)
    with np.errstate(invalid="ignore"):
        return log_histogram({name: doubles(each) - reference for name, each in outputs.items()})


def _edge(index: int) -> float:
    return float(10.0 ** (index / BINS_PER_DECADE))
