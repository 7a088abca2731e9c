"""The judge's rules for a tensor whose noise floor was measured.

A gap within the floor is rounding. A gap beyond it is surely a fault only if the floor covers all
that the other side may have done: the same work, in the same formats, with sums in parts.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ulpscope.analysis import doubts, limits, patterns
from ulpscope.analysis.allowance import Allowance, is_reduced, rounding_gap
from ulpscope.analysis.gaps import Gaps
from ulpscope.analysis.judgement import Judgement
from ulpscope.analysis.limits import FLOORS, LONGEST_RUN, STEP, TF32_FLOORS
from ulpscope.analysis.past import Past
from ulpscope.analysis.patterns import Pattern
from ulpscope.analysis.relative import LocalSizes, Relative, relative
from ulpscope.analysis.sides import Mask, Side
from ulpscope.analysis.verdicts import Doubt
from ulpscope.text import listed

TURN_TF32_OFF = "To settle it, run the other side with TF32 off."
_IN_FLOAT64 = "To settle it, run both sides in float64."
_TF32_FLAGS = {
    "conv": "torch.backends.cudnn.allow_tf32",
    "rnn": "torch.backends.cudnn.allow_tf32",
    "matmul": "torch.backends.cuda.matmul.allow_tf32",
}
_LEFT_BY_DRAWS = (None, "dropout", "zeroed", "uncorrelated", "permuted")
_DRAWS = Pattern(
    "random-numbers",
    "The result is made from random numbers, and another run or another device draws others.",
)


@dataclass(frozen=True)
class Floor:
    """One tensor's noise floor."""

    values: NDArray[Any]  # for each element, flattened: how far rounding was measured to move it
    own: Side  # the function's own result
    past: Past
    has_moved: bool
    relative: float  # the floor over the size of the result
    # For each index of the first dimension: whether rounding alone can move all that is there.
    untestable_at: Mask
    truth: Side | None = None  # its result in float64, if the floor may be too low
    are_flags_known: bool = True  # whether the other side surely ran under the same flags

    @property
    def shaped(self) -> NDArray[Any]:
        return self.values.reshape(self.own.values.shape)

    @property
    def testable_steps(self) -> int:
        """The first dimension's length, less any stretch at its end that can't be tested."""
        return int(np.flatnonzero(~self.untestable_at).max(initial=-1)) + 1

    @property
    def blind_spot(self) -> Doubt | None:
        """The doubt that goes with any gap within this floor."""
        return None if self.testable_steps else doubts.NOTHING_TO_TEST


def floats_by_floor(found: Judgement, local: LocalSizes, floor: Floor) -> Judgement:
    """`found` is the judgement that holds if the gap is rounding. The first rule that fits wins."""
    gaps, floors = local.gaps, _in_floors(local.gaps, floor)
    found, excess = replace(found, floors=floors, doubt=floor.blind_spot), floors.evenly / FLOORS
    if excess <= 1:
        return found
    own_error, other_error = _errors(gaps, floor)
    if other_error <= FLOORS:  # it agrees with float64, so the gap is the function's own error
        return found
    pattern = patterns.in_large_gap(local)
    looks_harmless = bool(pattern and pattern.points_to == "rounding")
    pattern = None if looks_harmless else pattern
    fault = replace(found, verdict="not-rounding", doubt=None, pattern=pattern)
    if floor.past.has_draws and found.gap > limits.FAR_GAP and fault.cause in _LEFT_BY_DRAWS:
        return replace(fault, pattern=_DRAWS)
    if pattern and (pattern.points_to == "proof" or pattern.cause == "downcast"):
        return fault
    if own_error > FLOORS and other_error <= limits.AS_EXACT * own_error:
        reading = "The function's own result is about as far from float64 as the other one."
        return replace(found, doubt=Doubt(reading, _IN_FLOAT64))
    if excess <= limits.BORDER:
        verdict = "not-rounding" if excess > limits.MIDDLE_OF_BORDER else found.verdict
        return replace(fault, verdict=verdict, doubt=doubts.NEAR_THE_FLOOR)
    if doubt := _zero_throughout(gaps, floor):
        return replace(fault, pattern=None, doubt=doubt)
    doubt = _unseen(floor) or _long_sum(fault, floor) or _tf32(fault, gaps, floor)
    return replace(fault, doubt=doubt or _too_small(fault, gaps, floor, looks_harmless))


def integers_by_floor(gaps: Gaps, allowance: Allowance, floor: Floor) -> Judgement:
    """An integer may change only where disturbed rounding changed it."""
    if gaps.gap[floor.values == 0].any():
        pattern = patterns.in_integers(gaps)
        if not pattern and floor.past.has_draws:
            pattern = _DRAWS
        return Judgement("not-rounding", None if pattern else _unseen(floor), pattern)
    sentence = f"{gaps.differing:,} of {gaps.gap.size:,} integers differ. Each is at a tie."
    is_coarse = is_reduced(allowance.precision or "bf16")
    tie = Pattern("near-tie", sentence)
    return Judgement("reduced-precision" if is_coarse else "fp32-rounding", floor.blind_spot, tie)


def _in_floors(gaps: Gaps, floor: Floor) -> Relative:
    return relative(gaps, lambda part: floor.values[part.index])


def _errors(gaps: Gaps, floor: Floor) -> tuple[float, float]:
    """How many floors from float64 the function's own result is, and the other side."""
    own, truth = floor.own, floor.truth
    # The floor covers the own error of all the work that it saw. So if it saw all, and float64 is
    # far off, that is another function: one whose epsilon or casts follow the dtype.
    if not truth or not floor.past.unseen:
        return 0.0, np.inf

    def error(side: Side) -> float:
        apart = Gaps(side, truth).computed_in(floor.past.precision)
        if len(apart.clashes) or not apart.finite.any():
            return np.inf
        return _in_floors(apart, floor).evenly

    others = (x for x in gaps.sides if not np.array_equal(x.values, own.values, equal_nan=True))
    own_error = error(own)
    # If float64 gives a NaN or an infinity where the function does not, it shows nothing.
    return (own_error, max(map(error, others))) if own_error < np.inf else (0.0, np.inf)


def _unseen(floor: Floor) -> Doubt | None:
    if not floor.past.unseen:
        return None
    return Doubt(f"The floor leaves out {listed(sorted(floor.past.unseen))}.", _IN_FLOAT64)


def _zero_throughout(gaps: Gaps, floor: Floor) -> Doubt | None:
    """Disturbances are shares of each value, so they leave a zero where it is."""
    if floor.has_moved or not floor.past.roundings or floor.own.values.any():
        return None
    return Doubt(
        "The result is exactly zero, but a kernel that works otherwise, as by an FFT, leaves an "
        "error that follows the size of its inputs.",
        _IN_FLOAT64,
        is_likelier=bool(gaps.gap.max() > limits.NEAR_ZERO),
    )


def _long_sum(fault: Judgement, floor: Floor) -> Doubt | None:
    """If the terms are added one by one, each addition can lose half a step of the total."""
    terms = floor.past.longest_sum
    step = min(STEP[floor.past.precision], STEP["fp32"])
    if terms <= LONGEST_RUN or fault.gap > terms * step / 2:
        return None
    return Doubt(
        f"A less exact order of adding can leave that, since one sum has {terms:,} terms.",
        _IN_FLOAT64,
        is_likelier=False,
    )


def _too_small(fault: Judgement, gaps: Gaps, floor: Floor, looks_harmless: bool) -> Doubt | None:
    """A few runs of one formula show neither another formula's rounding, nor every rare jump."""
    assert fault.floors
    is_near_zero = abs(gaps.a[fault.floors.worst_at]) < limits.SMALL_ELEMENT * gaps.size
    if looks_harmless or (is_near_zero and fault.gap <= limits.BORDER * fault.allowed):
        return doubts.OTHER_FORMULA
    return doubts.TIPPED if floor.past.has_jumps and fault.gap <= limits.JUMP_GAP else None


def _tf32(fault: Judgement, gaps: Gaps, floor: Floor) -> Doubt | None:
    """The size of TF32's gap can be foretold only in a forward pass, where nothing jumps."""
    past, floors, (least, most) = floor.past, fault.floors, TF32_FLOORS
    may_have_used_it = past.products and past.precision == "fp32" and not floor.are_flags_known
    if not may_have_used_it or past.has_backward_pass:
        return None
    if not floors or floors.typical < least or floors.evenly > most:
        return None
    amplification = max(past.growth.gap / rounding_gap(STEP["fp32"]), 1)
    if fault.sizes.typical > amplification * rounding_gap(STEP["tf32"]):
        return None
    if gaps.widened or (fault.pattern and fault.pattern.points_to == "bug"):
        return None
    flags = " or ".join(sorted({_TF32_FLAGS[product] for product in past.products}))
    reading = f"That is the size of TF32's rounding, which {flags} allows, and of a small bug."
    return Doubt(reading, TURN_TF32_OFF, is_likelier=False)
