"""The rules behind a verdict. docs/diagnose.md gives them in words.

Each limit follows from a number format. Rounding has three marks: it is small, it is spread over
all the elements, and it does not follow the values.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from ulpscope.analysis.compare.gaps import FEW, Gaps, Sample, magnitude_of, ratio, variation_of
from ulpscope.analysis.compare.sides import Doubles
from ulpscope.analysis.measures import FP32_LIMIT
from ulpscope.analysis.verdicts import Verdict

Rule = Literal["equal", "non-finite", "whole", "large", "outliers", "trend", "size"]

# Two steps of BF16, the coarsest format in common use, in the typical element.
ROUNDING_LIMIT = 2.0**-6
# An outlier is an element whose gap, divided by the largest value, is this many typical gaps.
OUTLIER_FACTOR = 16
# Its gap is also this many median gaps. Rounding nears that on the steep part of a sigmoid.
OUTLIER_MEDIANS = 48
# One TF32 input that falls on the other side of a tie moves a few outputs by about this much.
OUTLIER_FLOOR = 2.0**-14
# A trend must account for all but this part of the typical gap.
TREND_REMAINDER = 1 / 8
# Tensor cores cut toward zero, so long sums do shrink a little: by less than half a TF32 step.
TRUNCATION_LIMIT = 2.0**-11


@dataclass(frozen=True)
class Trend:
    """One side is the other, scaled and shifted: as a whole, or for each index along `axis`."""

    axis: int | None
    remainder: float  # the part of the typical gap that is left


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    rule: Rule  # the one that decided
    to_size: float = 0.0  # the typical gap against the size of the values
    to_variation: float = 0.0  # and against how much they vary
    outliers: NDArray[np.intp] | None = None  # flat indices
    trend: Trend | None = None


@np.errstate(over="ignore", invalid="ignore")
def judge(gaps: Gaps) -> Judgement:
    if len(gaps.clashes) or not gaps.finite.any():
        return Judgement("non-finite", "non-finite")
    if not gaps.differing:
        return Judgement("identical", "equal")
    to_size = _typical_gap(gaps, magnitude_of)
    to_variation = _typical_gap(gaps, variation_of)
    if all(side.is_whole for side in gaps.sides):
        return Judgement("not-rounding", "whole", to_size, to_variation)

    step = max(storage.step for storage in gaps.storage)
    if not to_size <= max(ROUNDING_LIMIT, step):
        return Judgement("not-rounding", "large", to_size, to_variation)
    outliers = _outliers(gaps, max(OUTLIER_FACTOR * to_size, OUTLIER_FLOOR, 4 * step))
    if len(outliers):
        return Judgement("not-rounding", "outliers", to_size, to_variation, outliers=outliers)
    if to_variation > FP32_LIMIT and (trend := _trend(gaps, to_size)):
        return Judgement("not-rounding", "trend", to_size, to_variation, trend=trend)
    if to_variation > FP32_LIMIT or _differs_by_narrow_steps(gaps):
        return Judgement("reduced-precision", "size", to_size, to_variation)
    return Judgement("fp32-rounding", "size", to_size, to_variation)


def _typical_gap(gaps: Gaps, yardstick: Callable[[Doubles], Doubles]) -> float:
    """The median relative gap: of the sample, or of its unsaturated part if that is more."""
    informative = gaps.informative
    if len(informative) < FEW:
        return float(ratio(informative.gap, 2 * gaps.peak).max())
    unsaturated = gaps.unsaturated
    if len(unsaturated) >= FEW:
        return max(_median_gap(informative, yardstick), _median_gap(unsaturated, yardstick))
    largest = ratio(unsaturated.gap, 2 * gaps.peak).max(initial=0.0)
    return max(_median_gap(informative, yardstick), float(largest))


def _median_gap(sample: Sample, yardstick: Callable[[Doubles], Doubles]) -> float:
    scale = yardstick(sample.common)
    median = float(np.median(ratio(sample.gap, scale)))
    if not sample.print_error.any():
        return median
    # Gaps below the last printed digit still show, in how often they flip it.
    printed = np.abs(sample.a - sample.b)
    flipped = printed > 0.99 * sample.print_error
    if np.count_nonzero(flipped) < 3:
        return median
    hidden = np.where(flipped, np.minimum(printed, sample.print_error), 0.0)
    return max(median, min(float(ratio(hidden, scale + sample.print_error).mean()), ROUNDING_LIMIT))


def _outliers(gaps: Gaps, limit: float) -> NDArray[np.intp]:
    """Elements whose gap would be too large even for the largest value."""
    median = float(np.median(gaps.unsaturated.gap)) if len(gaps.unsaturated) >= FEW else 0.0
    allowed = max(limit * gaps.peak, OUTLIER_MEDIANS * median)
    return np.flatnonzero(
        gaps.excess > allowed + (0.0 if gaps.print_error is None else 4 * gaps.print_error)
    )


def _differs_by_narrow_steps(gaps: Gaps) -> bool:
    """Two float16 results can agree in most places, and be a whole step apart in the rest."""
    if not any(storage.is_narrow for storage in gaps.storage):
        return False
    worst = gaps.gap.argmax()
    unexplained = gaps.gap[worst] - (0.0 if gaps.print_error is None else gaps.print_error[worst])
    return bool(unexplained > FP32_LIMIT * max(abs(gaps.a[worst]), abs(gaps.b[worst])))


def _trend(gaps: Gaps, to_size: float) -> Trend | None:
    informative = gaps.informative
    sample = informative[
        ~(informative.saturated(informative.a) | informative.saturated(informative.b))
    ]
    if len(sample) < FEW:
        sample = informative
    if len(sample) < FEW or not gaps.peak:
        return None
    values = (sample.a / gaps.peak + sample.b / gaps.peak) / 2
    signed = (sample.a - sample.b) / gaps.peak
    scale = variation_of(values)
    before = float(np.median(ratio(np.abs(signed), scale)))
    positions = np.unravel_index(sample.index, gaps.shape)
    groupings = [(None, np.zeros(len(sample), np.intp)), *enumerate(positions)]
    for axis, groups in groupings:
        counts = np.bincount(groups)
        if np.median(counts[groups]) < FEW:
            continue
        centred, left = (x - (np.bincount(groups, x) / counts)[groups] for x in (values, signed))
        # A line fits anything if a group's values barely vary, or if one of them dominates.
        if np.median(np.abs(centred)) <= np.median(np.abs(values - np.median(values))) / 4:
            continue
        slopes = ratio(np.bincount(groups, centred * left), np.bincount(groups, centred**2))
        after = float(np.median(ratio(np.abs(left - slopes[groups] * centred), scale)))
        clean = after <= FP32_LIMIT / 4 or to_size > TRUNCATION_LIMIT
        if clean and after < TREND_REMAINDER * before and _varied(values, groups):
            return Trend(axis, after / before)
    return None


def _varied(values: Doubles, groups: NDArray[np.intp]) -> bool:
    """Whether the groups hold enough distinct values to test a line. Repeats share their error."""
    return len(np.unique(values + 1j * groups)) >= FEW / 2 * len(np.unique(groups))
