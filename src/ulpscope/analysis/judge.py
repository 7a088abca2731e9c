"""The one function that judges two tensors: is this gap larger than rounding may leave here?

A gap within a known allowance is surely rounding. A gap beyond it is surely a fault only if the
allowance was measured, or if the gap has a pattern that rounding can't make. Outputs alone can't
tell a bug from amplified rounding, nor a small bug from TF32, so all else is left in doubt.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ulpscope.analysis import doubts, limits, patterns
from ulpscope.analysis.allowance import Allowance, is_reduced
from ulpscope.analysis.by_floor import Floor, floats_by_floor, integers_by_floor
from ulpscope.analysis.case import Case
from ulpscope.analysis.gaps import Gaps
from ulpscope.analysis.judgement import Judgement
from ulpscope.analysis.limits import STEP
from ulpscope.analysis.patterns import Pattern, formats, trends
from ulpscope.analysis.relative import LocalSizes, Relative, count_beyond, relative
from ulpscope.analysis.verdicts import Verdict, beyond_fp32

_UNRELATED = Relative(1.0, 1.0, 1.0)


@np.errstate(over="ignore", invalid="ignore", divide="ignore")
def judge(gaps: Gaps, allowance: Allowance, floor: Floor | None = None) -> Judgement:
    if floor:  # it is infinite where rounding alone can give NaN or infinity
        gaps.clashes = gaps.clashes[np.isfinite(floor.values[gaps.clashes])]
    if len(gaps.clashes) or not gaps.finite.any():
        return Judgement("non-finite", None, formats.overflow(gaps), np.inf, sizes=_UNRELATED)
    if not gaps.differing and gaps.print_error is None:
        return Judgement("identical", floor.blind_spot if floor else None)
    if gaps.is_whole:
        found = integers_by_floor(gaps, allowance, floor) if floor else _integers(gaps, allowance)
        return replace(found, gap=1.0, sizes=_UNRELATED)
    case = Case(gaps.computed_in(allowance.precision), allowance)
    if floor:
        return floats_by_floor(
            case.rounding(formats.float64_rounding(case.gaps, case.gap)), case.local, floor
        )
    return next(filter(None, (rule(case) for rule in _RULES)), None) or _within_allowance(case)


def _integers(gaps: Gaps, allowance: Allowance) -> Judgement:
    """Integers are never rounded, but rounding can tip the argmax or the sort that chose them."""
    size, (first, second) = gaps.gap.size, gaps.sides
    if pattern := patterns.in_integers(gaps):
        return Judgement("not-rounding", None, pattern)
    if allowance.difference == "values":
        return Judgement("not-rounding")
    if np.array_equal(np.sort(first.values, axis=None), np.sort(second.values, axis=None)):
        sentence = "The same integers come in another order, as sorting equal values may give."
        return Judgement("fp32-rounding", doubts.INTEGERS, Pattern("tied-indices", sentence))
    # A generated text goes its own way after one flipped token, so a shared start counts too.
    shares_a_start = not gaps.gap.reshape(-1, gaps.width)[:, 0].any()
    if gaps.differing > limits.TIED_SHARE * size and not shares_a_start:
        return Judgement("not-rounding", doubts.MANY_INTEGERS)
    is_coarse = is_reduced(allowance.precision or "bf16")
    verdict: Verdict = "reduced-precision" if is_coarse else "fp32-rounding"
    tie = Pattern("near-tie", f"{gaps.differing:,} of {size:,} integers differ.")
    return Judgement(verdict, doubts.INTEGERS, tie)


def _no_digit_left(case: Case) -> Judgement | None:
    """The gap that reached this inner tensor can explain any other, so it shows no new fault."""
    allowance = case.allowance
    if allowance.inherited < 1 or not allowance.input_size or allowance.difference == "values":
        return None
    return replace(case.rounding(), allowed=max(case.allowed, case.gap))


def _zero_but_for_rounding(case: Case) -> Judgement | None:
    """Both sides are no larger than the rounding error of the values that they were made from."""
    allowance = case.allowance
    reach = min(limits.BORDER * case.allowed, limits.LARGEST_REMAINDER) * allowance.input_size
    if allowance.difference == "values" or not reach or case.gaps.size > reach:
        return None
    # A gradient may be a whole row times one rounding error, as a softmax's is. That is a pattern.
    is_checked = case.gap > case.allowed and not allowance.is_gradient
    if is_checked and patterns.in_small_values(case.local):
        return None
    zero = Pattern("cancellation", "Both sides are zero but for rounding.", "rounding")
    return case.rounding(zero if case.gap > case.allowed else None)


def _hidden_by_scale(case: Case) -> Judgement | None:
    """Large terms excuse noise in every element. They do not excuse misplaced or scaled values."""
    if not case.allowance.scale or case.gap > case.allowed or case.gaps.differing < limits.FEW:
        return None
    local = LocalSizes(case.gaps)
    unscaled = relative(case.gaps, local, limits.LARGEST_GAP)
    if unscaled.worst < limits.UNRELATED_GAP:
        return None
    if pattern := patterns.in_small_values(local):
        return case.fault(pattern)
    is_uneven = unscaled.typical <= case.allowed_in_float32
    return case.rounding(doubt=doubts.UNEVEN) if is_uneven else None


def _within_stored_rounding(case: Case) -> Judgement | None:
    """Work in the format that the tensors are stored in leaves such a gap."""
    if case.gap > case.allowed_as_stored:
        return None
    if beyond_fp32(case.kind_of_rounding) and (pattern := trends.constant(case.local)):
        return case.rounding(pattern, doubts.CONSTANT)
    return case.rounding(formats.float64_rounding(case.gaps, case.gap), case.blind_spot())


def _tipped_over_a_threshold(case: Case) -> Judgement | None:
    """A gap that reaches a ReLU or a maximum tips a few elements, which then jump."""
    tipping, gaps = case.allowance.tipping, case.gaps
    if (
        not tipping
        or case.allowance.difference == "values"
        or gaps.gap.size <= limits.FEWEST_TO_TIP
    ):
        return None
    far_off = count_beyond(gaps, case.local, limits.WORST_OVER_OVERALL * case.allowed)
    are_few = 0 < far_off <= limits.TIPPED_BY_CHANCE + tipping.share * gaps.gap.size
    are_the_rest_fine = case.sizes.typical <= case.allowed
    # Once a later layer has spread them, the tipped elements leave the root of their share.
    is_spread = (
        tipping.may_be_spread
        and case.allowed < case.gap
        and case.sizes.overall <= limits.BORDER * math.sqrt(tipping.share)
    )
    if not (is_spread or (are_few and are_the_rest_fine)):
        return None
    if not case.allowance.is_gradient:  # a few wrong activations may as well be a bug at an edge
        return replace(case.fault(patterns.in_large_gap(case.local)), doubt=doubts.TIPPED)
    sentence = "Rounding tipped a few elements over a threshold."
    return case.rounding(Pattern("near-tie", sentence, "rounding"))


def _rounded_logits(case: Case) -> Judgement | None:
    """A softmax hides the size of its logits, and with it the size of their rounding errors."""
    is_near = case.allowed < case.gap and case.sizes.evenly <= limits.HIDDEN_OFFSET * case.allowed
    if not is_near or case.allowance.difference:
        return None
    pattern = formats.rounded_logits(case.gaps)
    if not pattern or patterns.in_large_gap(case.local):
        return None
    return case.rounding(pattern, doubts.LOGITS)


def _deep_network(case: Case) -> Judgement | None:
    """Noise with no pattern and no outlier may be the rounding of many layers, added up.

    The overall gap decides, since a feature map's channels differ in size, and so in their errors.
    """
    precision, sizes = case.allowance.precision, case.sizes
    if case.allowance.layers or not precision or not case.allowed < case.gap <= sizes.evenly:
        return None
    reach = limits.DEEP_NETWORK if is_reduced(precision) else limits.MIDDLE_OF_BORDER
    if sizes.overall > reach * case.allowed or patterns.in_large_gap(case.local):
        return None
    return case.rounding(doubt=doubts.BORDERLINE)


def _far_past_allowance(case: Case) -> Judgement | None:
    """Where weights or draws are known to differ, any gap past the allowance is far enough."""
    difference = case.allowance.difference
    if case.gap <= case.allowed * (1 if difference == "values" else limits.BORDER):
        return None
    pattern = patterns.in_large_gap(case.local)
    looks_harmless = pattern and pattern.points_to == "rounding"
    if difference:
        return replace(case.fault(None if looks_harmless else pattern), doubt=None)
    if looks_harmless:
        verdict: Verdict = "reduced-precision" if case.is_stored_narrow else "fp32-rounding"
        return replace(case.rounding(pattern, doubts.CANCELLED), verdict=verdict)
    fault = case.fault(pattern)
    return replace(fault, doubt=doubts.NEAR_ZERO) if fault.doubt and case.may_be_zero else fault


def _trend(case: Case) -> Judgement | None:
    """The gap is a line or a curve in the values, which rounding seldom is."""
    # A GPU uses TF32 unasked, and a whole row can share its error, which then looks like a line.
    is_usual = case.gap <= case.allowance.gap_for(STEP[case.allowance.precision or "tf32"])
    pattern = patterns.in_small_gap(case.local, case.allowed_as_stored if is_usual else math.inf)
    if not pattern:
        return None
    if case.allowance.precision and case.gap <= case.allowed:
        return case.rounding(pattern, doubts.ROUNDED_CONSTANT)
    return case.fault(pattern)


def _just_past_allowance(case: Case) -> Judgement | None:
    if case.gap <= case.allowed:
        return None
    if case.allowance.difference:
        return case.fault(None)
    found = case.rounding(trends.constant(case.local), doubts.BORDERLINE)
    is_nearer_a_fault = case.gap > limits.MIDDLE_OF_BORDER * case.allowed
    return replace(found, verdict="not-rounding") if is_nearer_a_fault else found


def _within_allowance(case: Case) -> Judgement:
    """Only work in a coarser format than the stored one leaves such a gap."""
    pattern = trends.constant(case.local)
    if not case.allowance.precision:
        if case.is_typical_fine:
            return case.rounding(pattern, case.blind_spot() or doubts.FLOAT64_STORED)
        return case.rounding(pattern, doubts.PRECISION)
    if case.is_typical_fine and case.gap > limits.BORDER * case.allowed_in_float32:
        return case.rounding(pattern, doubts.UNEVEN)
    return case.rounding(pattern, doubts.CONSTANT if pattern else case.blind_spot())


# For floats with no measured floor. The first rule that applies gives the judgement.
_RULES: tuple[Callable[[Case], Judgement | None], ...] = (
    _no_digit_left,
    _zero_but_for_rounding,
    _hidden_by_scale,
    _within_stored_rounding,
    _tipped_over_a_threshold,
    _rounded_logits,
    _deep_network,
    _far_past_allowance,
    _trend,
    _just_past_allowance,
)
