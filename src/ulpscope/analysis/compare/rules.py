"""The rules behind a verdict. docs/diagnose.md gives them in words.

Rounding has three marks: it is small, it is spread over all the elements, and it does not follow
the values. Each limit follows from a number format. Near a limit, the answer is "can't tell".
"""

from dataclasses import dataclass, replace

import numpy as np

from ulpscope.analysis.compare import magnified, trends
from ulpscope.analysis.compare.gaps import FEW, Gaps, ratio
from ulpscope.analysis.compare.integers import judge_integers
from ulpscope.analysis.compare.judgement import Doubt, Judgement, Pattern
from ulpscope.analysis.compare.limits import LIMITS, Limits, limits_for
from ulpscope.analysis.compare.rearrangements import permutation, rearrangement
from ulpscope.analysis.compare.yardsticks import Yardsticks, flipped_digits
from ulpscope.analysis.measures import FP32_LIMIT, pieces
from ulpscope.analysis.sides import Doubles
from ulpscope.analysis.verdicts import Precision, Verdict

# An outlier's relative gap is this many typical ones, and its gap is this many median gaps.
_OUTLIER_FACTOR = 16
_OUTLIER_MEDIANS = 48
# Logits reach about 100, so they can be this much larger than their spread, which softmax hides.
_HIDDEN_OFFSET = 16
# Float32 rounding leaves remainders of up to this many steps of 1 from terms of everyday size.
_NEAR_ZERO_STEPS = 1024


@np.errstate(over="ignore", invalid="ignore", divide="ignore")
def judge(gaps: Gaps, precision: Precision | None = None, scale: float | None = None) -> Judgement:
    if len(gaps.clashes) or not gaps.finite.any():
        return Judgement("non-finite", "non-finite", pattern=magnified.overflow(gaps))
    if not gaps.differing and gaps.print_error is None:
        return Judgement("identical", "equal")
    if all(side.is_whole for side in gaps.sides):
        return judge_integers(gaps, precision)
    sticks = Yardsticks(gaps, scale or 0.0)
    judgement = Judgement("identical", "equal")
    if gaps.differing:
        judgement = _Floats(gaps, sticks, precision, limits_for(gaps, precision)).judge()
    if _are_digits_too_coarse(sticks, judgement):
        return replace(judgement, doubt="printing")
    if precision != "fp64" and magnified.may_be_long_sums(sticks, judgement):
        return replace(judgement, doubt="long-sums")
    return judgement


def _are_digits_too_coarse(sticks: Yardsticks, judgement: Judgement) -> bool:
    """Whether the verdict rests on how few, or how many, last digits happened to flip."""
    gaps = sticks.gaps
    if gaps.print_error is None or judgement.rule in ("outliers", "pattern"):
        return False
    sample = gaps.informative
    flips = int(flipped_digits(sample).sum())
    if judgement.verdict not in ("identical", "fp32-rounding"):
        return not sample.gap.any() and flips < FEW
    # Were the gap beyond float32 rounding, it would show in this many of the printed values.
    shown = ratio(2 * FP32_LIMIT * sticks.variation(sample), sample.print_error)
    expected = float(np.minimum(shown, 1).sum())
    return expected < min(2 * flips + 4, 0.99 * len(sample))


@dataclass(frozen=True)
class _Floats:
    """The rules for two sides of finite floats that differ."""

    gaps: Gaps
    sticks: Yardsticks
    precision: Precision | None
    limits: Limits

    def judge(self) -> Judgement:
        found = self._by_size()
        is_suspect = found.verdict == "not-rounding" or not found.certain
        if is_suspect and (moved := rearrangement(self.gaps) or permutation(self.gaps)):
            return self._with(found, moved)
        if followed := self._by_trend(found):
            return followed
        if found.verdict == "not-rounding" or found.doubt:
            return self._unless_magnified(found)
        return found

    def _with(self, found: Judgement, pattern: Pattern, doubt: Doubt | None = None) -> Judgement:
        return replace(found, verdict="not-rounding", rule="pattern", pattern=pattern, doubt=doubt)

    def _by_size(self) -> Judgement:
        sticks, limits = self.sticks, self.limits
        typical = sticks.typical()
        found = Judgement(
            self._kind_of_rounding(typical),
            "size",
            to_size=sticks.typical(of_size=True),
            to_variation=typical,
        )
        computed = sticks.typical(beyond_storage=True) if sticks.is_narrow else typical
        if len(self.gaps.informative) < FEW:
            return self._by_each_value(found, computed)
        if not computed <= limits.line:
            doubt: Doubt | None = "borderline" if computed <= limits.bug else None
            found = replace(found, verdict="not-rounding", rule="large", doubt=doubt)
        elif self._is_borderline(computed):
            found = replace(found, doubt="borderline")
        if found.verdict == "not-rounding" and found.certain:
            return found
        if self._is_swamped(computed):
            # TF32's error follows the offset, so up to its own limit it can do this too.
            doubt = None if computed > limits.usual else "borderline"
            return replace(found, verdict="not-rounding", rule="swamped", doubt=doubt)
        found = self._by_outliers(found, computed)
        if found.verdict == "reduced-precision" and found.certain and self._spares_a_row():
            return replace(found, doubt="uneven")
        return self._as_float64(found)

    def _spares_a_row(self) -> bool:
        """Whether a whole row agrees as in float32, though the rest needs reduced precision."""
        if self.precision or self.sticks.is_narrow or self.gaps.print_error is not None:
            return False
        sample = self.gaps.unsaturated
        _, rows = np.unique(sample.index // self.gaps.width, return_inverse=True)
        is_far = sample.gap > LIMITS["fp32"].usual * np.abs(sample.common)
        return bool(((np.bincount(rows) >= FEW) & (np.bincount(rows, is_far) == 0)).any())

    def _kind_of_rounding(self, typical: float) -> Verdict:
        gaps = self.gaps
        if self.sticks.is_narrow:
            # Two float16 results can agree in most places, and be a whole step apart in the rest.
            worst = gaps.gap.argmax()
            printed = 0.0 if gaps.print_error is None else gaps.print_error[worst]
            typical = max(
                typical, (gaps.gap[worst] - printed) / max(abs(gaps.a[worst]), abs(gaps.b[worst]))
            )
        return "reduced-precision" if typical > FP32_LIMIT else "fp32-rounding"

    def _is_borderline(self, computed: float) -> bool:
        # With no precision given, a gap that is high for float32 and low for TF32 fits neither.
        fp32 = LIMITS["fp32"]
        is_between = fp32.usual < computed <= fp32.bug and not self.sticks.is_narrow
        return computed > self.limits.usual or (is_between and self.precision is None)

    def _as_float64(self, found: Judgement) -> Judgement:
        are_doubles = all(storage.bits == 53 for storage in self.gaps.storage)
        largest = self.gaps.largest_excess / (self.gaps.peak + self.sticks.terms)
        fits = max(found.to_variation, largest / _OUTLIER_FACTOR) <= LIMITS["fp64"].line
        if found.verdict == "fp32-rounding" and are_doubles and fits and self.gaps.largest_excess:
            sentence = "The gap is float64 rounding, far below anything that float32 would leave."
            return replace(found, pattern=Pattern("float64-rounding", sentence))
        return found

    def _by_each_value(self, found: Judgement, to_largest: float) -> Judgement:
        """A handful of values may share their terms or not. Only what both readings say is sure."""
        sample, limits = self.gaps.informative, self.limits
        gap = self.sticks.beyond_storage(sample)
        to_own = float(ratio(gap, 2 * np.abs(sample.common) + self.sticks.terms).max())
        if to_own <= min(limits.usual, LIMITS["fp32"].usual):
            return self._as_float64(found)
        is_remainder = to_largest <= LIMITS["fp32"].usual and to_own > LIMITS["bf16"].bug
        if is_remainder or to_own <= limits.line:
            is_known = self.sticks.is_narrow or self.precision in ("tf32", "fp16", "bf16")
            doubt: Doubt | None = None if is_known and to_own <= limits.usual else "few"
            verdict = found.verdict if is_remainder else self._kind_of_rounding(to_own)
            return replace(found, verdict=verdict, doubt=doubt)
        # One float32 value may be a sum of millions of terms, with an error as large as TF32's.
        is_sure = to_largest > max(limits.bug, LIMITS["tf32"].usual)
        # If most values are off, little shows that the computation can be accurate at all.
        are_most_equal = 2 * self.gaps.differing < self.gaps.gap.size
        is_sure &= bool(self.precision or self.sticks.scale or are_most_equal)
        doubt = None if is_sure else "few"
        return replace(found, verdict="not-rounding", rule="large", doubt=doubt, to_size=to_own)

    def _is_swamped(self, computed: float) -> bool:
        """Whether noise drowns the variation, and only an offset makes the gap look small."""
        sample = self.gaps.informative
        if computed <= FP32_LIMIT or self.sticks.is_narrow or self.precision or self.sticks.scale:
            return False
        noise = np.median(np.abs(sample.signed - np.median(sample.signed)))
        if not min(noise, np.median(sample.gap)) > self.sticks.spread / 16 > 0:
            return False
        # A side with far fewer distinct values than the other was stored coarsely at some point.
        fewer, more = sorted(len(np.unique(side)) for side in (sample.a, sample.b))
        return 2 * fewer > more

    def _by_outliers(self, found: Judgement, computed: float) -> Judgement:
        """Sets each gap against its own row and column, so that large values excuse no others."""
        gaps, limits = self.gaps, self.limits
        least = _OUTLIER_MEDIANS * float(np.median(gaps.informative.gap))
        least = max(least, limits.element * self.sticks.spread / 64)
        bound = max(_OUTLIER_FACTOR * found.to_variation, limits.element)
        # Half-precision results that mostly agree to the last bit were computed far more closely
        # than the format's limit. Then an element that is several steps off is in doubt.
        usual = max(_OUTLIER_FACTOR * found.to_variation, limits.usual)
        stand_out, furthest = np.zeros(gaps.gap.size, bool), 0.0
        for piece in pieces(gaps.gap.size):
            printed = 0.0 if gaps.print_error is None else 4 * gaps.print_error[piece]
            suspects = piece.start + np.flatnonzero(gaps.excess(piece) > least + printed)
            if len(suspects):
                part = gaps.at(suspects)
                relative = ratio(self.sticks.beyond_storage(part), self.sticks.local(part))
                stand_out[suspects] = relative > bound
                furthest = np.maximum(furthest, relative.max())
        if not stand_out.any():
            is_uneven = self.sticks.is_narrow and furthest > usual
            return replace(found, doubt=found.doubt or "stray") if is_uneven else found
        is_sure = furthest > max(4 * bound, 4 * limits.usual, limits.bug / 2)
        return replace(
            found,
            verdict="not-rounding",
            rule="outliers",
            doubt=None if is_sure else "uneven",
            outliers=np.flatnonzero(stand_out),
        )

    def _by_trend(self, found: Judgement) -> Judgement | None:
        gaps, least = self.gaps, min(self.limits.line, FP32_LIMIT)
        if found.verdict == "not-rounding" and (pattern := trends.dropout(gaps)):
            return self._with(found, pattern)
        is_overall = found.to_variation > least / 4 and found.rule != "outliers"
        if is_overall and (line := trends.line(self.sticks, found.to_size)):
            # A norm whose weights or statistics were rounded scales each row or column a little.
            may_be_rounded = not line.is_overall and not line.is_clean
            may_be_rounded |= self.precision in ("tf32", "fp16", "bf16") or self.sticks.is_narrow
            is_small = found.to_size <= self.limits.step
            if found.verdict == "not-rounding" and found.certain:
                return self._with(found, line.pattern)
            if found.to_variation <= least or (may_be_rounded and is_small):
                return self._with(found, line.pattern, "borderline")
            return self._with(found, line.pattern)
        if pattern := trends.curve(gaps, least):
            return self._with(found, pattern)
        return None

    def _unless_magnified(self, found: Judgement) -> Judgement:
        gaps, is_large = self.gaps, found.rule == "large"
        if found.outliers is not None and found.to_variation <= FP32_LIMIT:
            outliers = found.outliers
            if pattern := magnified.root_of_cancellation(self.sticks, outliers):
                doubt: Doubt | None = "magnified"
                doubt = None if magnified.is_on_the_diagonal(gaps, outliers) else doubt
                return replace(found, verdict="fp32-rounding", pattern=pattern, doubt=doubt)
        if (logs := magnified.log_probabilities(gaps)) and (
            softened := self._of_logits(found, logs)
        ):
            return softened
        if is_large and (pattern := magnified.stalled_total(gaps)):
            return replace(found, pattern=pattern, doubt="magnified")
        if (
            is_large
            and found.to_size > LIMITS["bf16"].usual
            and (remainder := self._as_remainders(found))
        ):
            return remainder
        return replace(found, pattern=trends.unrelated(gaps)) if is_large else found

    def _as_remainders(self, found: Judgement) -> Judgement | None:
        """Where terms cancel, the gap is as large as the result, and only their size can decide."""
        if self.sticks.scale:
            return None
        unsure, is_tiny = replace(found, doubt="near-zero"), self._is_near_zero()
        if pattern := magnified.fused_residue(self.gaps):
            return replace(unsure, verdict="fp32-rounding", pattern=pattern)
        signs = magnified.remainders(self.gaps)
        if (signs and is_tiny) or (sum(signs) == 2 and found.to_size > 1 / 8):
            verdict: Verdict = "reduced-precision" if self.sticks.is_narrow else "fp32-rounding"
            return replace(unsure, verdict=verdict, pattern=magnified.CANCELLATION)
        return unsure if signs or is_tiny else None

    def _is_near_zero(self) -> bool:
        step = min(max(storage.step for storage in self.gaps.storage), LIMITS["fp32"].step)
        sample = self.gaps.informative
        return bool(
            np.median(np.maximum(np.abs(sample.a), np.abs(sample.b))) < _NEAR_ZERO_STEPS * step
        )

    def _of_logits(self, found: Judgement, logs: tuple[Doubles, Doubles]) -> Judgement | None:
        if rounded := magnified.rounded_logits(logs):
            pattern, steps = rounded
            if self.precision in ("fp32", "fp64") and found.verdict == "not-rounding":
                return replace(found, pattern=pattern) if steps <= FEW else None
            if steps <= FEW:
                doubt: Doubt | None = None if steps <= 1.25 else "magnified"
                return replace(found, verdict="reduced-precision", pattern=pattern, doubt=doubt)
        limit = min(_HIDDEN_OFFSET * self.limits.line, 1 / 4)
        if found.rule == "large" and found.to_variation <= limit and not self.sticks.scale:
            return replace(found, doubt="magnified", pattern=magnified.UNSEEN_LOGITS)
        return None
