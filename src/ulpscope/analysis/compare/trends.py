"""Gaps that follow the values. Rounding is noise, so it does not."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ulpscope.analysis.compare.gaps import FEW, Gaps, Sample, ratio
from ulpscope.analysis.compare.judgement import Cause, Pattern
from ulpscope.analysis.compare.yardsticks import Yardsticks
from ulpscope.analysis.measures import FP32_LIMIT
from ulpscope.analysis.sides import Doubles
from ulpscope.text import number

# A trend must account for all but this part of the typical gap.
_REMAINDER = 1 / 8
# Tensor cores cut toward zero, so long sums do shrink a little: by less than half a TF32 step.
_TRUNCATION_LIMIT = 2.0**-11
_CURVE_POINTS = 512


@dataclass(frozen=True)
class Line:
    """One side is the other, scaled or shifted: as a whole, or for each index of a dimension."""

    pattern: Pattern
    is_overall: bool
    is_clean: bool  # undoing it leaves float32 rounding at most


def line(sticks: Yardsticks, to_size: float) -> Line | None:
    gaps = sticks.gaps
    informative = gaps.informative
    sample = informative[
        ~(informative.saturated(informative.a) | informative.saturated(informative.b))
    ]
    if len(sample) < FEW:
        sample = informative
    unit = max(np.abs(sample.a).max(), np.abs(sample.b).max())
    if len(sample) < FEW or not sample.common.any():
        return None
    values, signed = (sample.a / unit + sample.b / unit) / 2, sample.signed / unit
    size = sticks.variation(sample) / unit

    def typical(gap: Doubles) -> float:
        return float(np.median(ratio(np.abs(gap), size)))

    before = typical(signed)
    positions = np.unravel_index(sample.index, gaps.shape)
    for axis, groups in [(None, np.zeros(len(sample), np.intp)), *enumerate(positions)]:
        counts = np.bincount(groups)
        if np.median(counts[groups]) < FEW:
            continue
        centred, left = (x - (np.bincount(groups, x) / counts)[groups] for x in (values, signed))
        # A line fits anything if a group's values barely vary, or if one of them dominates.
        if np.median(np.abs(centred)) <= np.median(np.abs(values - np.median(values))) / 4:
            continue
        slopes = ratio(np.bincount(groups, centred * left), np.bincount(groups, centred**2))
        after = typical(left - slopes[groups] * centred)
        is_clean = after <= FP32_LIMIT / 4
        fits = after < _REMAINDER * before and (is_clean or to_size > _TRUNCATION_LIMIT)
        if fits and _are_varied(sample, groups):
            cause: Cause = "offset" if typical(left) <= 2 * after else "scale"
            rest = "" if is_clean else " That explains most of the gap."
            pattern = Pattern(cause, _line_in_words(sample, cause, axis) + rest)
            return Line(pattern, axis is None, is_clean)
    return None


def _are_varied(sample: Sample, groups: NDArray[np.intp]) -> bool:
    """Whether the groups hold enough distinct values to test a line. Repeats share their error."""
    least = FEW / 2 * len(np.unique(groups))
    return all(len(np.unique(side + 1j * groups)) >= least for side in (sample.a, sample.b))


def _line_in_words(sample: Sample, cause: Cause, axis: int | None) -> str:
    if axis is not None:
        how = "shifted" if cause == "offset" else "scaled"
        return f"One side is the other, {how} for each index of dimension {axis}."
    if cause == "offset":
        return f"B is A plus about {number(-float(np.median(sample.signed)), 3)}."
    unit = np.abs(sample.a).max()
    factor, offset = np.polyfit(sample.a / unit, sample.b / unit, 1)
    is_shifted = abs(offset) * unit > _REMAINDER * np.median(np.abs(sample.signed))
    plus = f", plus {number(offset * unit, 3)}" if is_shifted else ""
    return f"B is A times about {factor:.6g}{plus}."


def curve(gaps: Gaps, least: float) -> Pattern | None:
    """Whether the gaps of over `least` times their value lie on a smooth curve that is no line."""
    sample = gaps.informative
    sample = sample[sample.gap > least * np.abs(sample.common)]
    if len(sample) < max(8 * FEW, len(gaps.informative) / 32):
        return None
    # Where a side was rounded, a whole stretch of the other side's values meets one number.
    first_a, first_b = (np.unique(side, return_index=True)[1] for side in (sample.a, sample.b))
    sample = sample[first_b[np.isin(first_b, first_a)]]
    sample = sample[:: max(1, len(sample) // _CURVE_POINTS)]
    if len(sample) < 8 * FEW:
        return None
    unit = np.abs(sample.b).max()
    values, signed = sample.b / unit, sample.signed / unit
    if not np.isfinite(signed).all() or np.abs(signed).max() > 2.0**200:
        return None
    steps_a, steps_b = (np.median(np.abs(np.diff(side))) for side in (sample.a, sample.b))
    if not steps_a / 4 < steps_b < 4 * steps_a:
        return None
    centred = values - values.mean()
    unexplained = signed - signed.mean() - centred * (centred @ signed) / (centred @ centred)
    jumps = np.median(np.abs(np.diff(signed)))
    if jumps < _REMAINDER * min(np.median(np.abs(signed)), np.median(np.abs(unexplained))):
        return Pattern(
            "another-formula",
            "The gap is a smooth function of the value, as between two formulas such as the exact "
            "GELU and its tanh approximation.",
        )
    return None


def dropout(gaps: Gaps) -> Pattern | None:
    """Zeros on one side only, among values that are otherwise the other side's times a constant."""
    a, b = gaps.sample.a, gaps.sample.b
    kept = (a != 0) & (b != 0)
    if min(np.count_nonzero(kept), np.count_nonzero((a == 0) != (b == 0))) < FEW:
        return None
    factors = b[kept] / a[kept]
    factor = float(np.median(factors))
    lost_a, lost_b = (np.mean(x[y != 0] == 0) for x, y in ((a, b), (b, a)))
    # Dropout scales what it keeps by 1 / (1 - p), to keep the mean.
    expected = (1 - lost_a) / (1 - lost_b)
    is_constant = np.median(np.abs(factors - factor)) < abs(factor) / 64
    is_balanced = factor > 0 and abs(np.log(factor / expected)) < max(lost_a, lost_b) / 2
    if is_constant and is_balanced:
        sentence = "Values are zeroed on one side and the rest are scaled to match, as by dropout."
        return Pattern("dropout", sentence)
    return None


def unrelated(gaps: Gaps) -> Pattern | None:
    sample = gaps.informative
    unit = max(np.abs(sample.a).max(), np.abs(sample.b).max())
    a, b = sample.a / unit, sample.b / unit
    if len(sample) < 4 * FEW or not a.std() / 2 < b.std() < 2 * a.std():
        return None
    chance = 4 / np.sqrt(len(sample))
    if abs(np.corrcoef(a, b)[0, 1]) < chance and abs(a.mean() - b.mean()) < 2 * chance * a.std():
        return Pattern(
            "unrelated-draws",
            "The sides have a like spread but no correlation, as two random draws do. One seed "
            "gives different numbers on the CPU and on a GPU.",
        )
    return None
