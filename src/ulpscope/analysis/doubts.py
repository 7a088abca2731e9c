"""The judge's doubts: for each, the other reading and the one step that settles it."""

from ulpscope.analysis.verdicts import Doubt

_MEASURE = "To settle it, measure the function's rounding with ulpscope.noise."
_SAY_PRECISION = "To settle it, give precision: what the two sides computed in."
_COMPARE_FLOATS = "To settle it, compare the floats that these came from, such as the logits."

AMPLIFIED = Doubt(
    "Rounding can do this too, if the function amplifies it, as where large terms cancel.", _MEASURE
)
CANCELLED = Doubt("A bug could hide in a gap of this size.", _MEASURE)
PRECISION = Doubt(
    "TF32 or half precision leaves a gap of this size, and so does a small bug.",
    _SAY_PRECISION,
    is_likelier=False,
)
FLOAT64_STORED = Doubt("If both sides worked in float64 throughout, it is a bug.", _SAY_PRECISION)
BORDERLINE = Doubt(
    "A deep network or a delicate computation can leave that, and so can a small bug.",
    _MEASURE,
    is_likelier=False,
)
UNEVEN = Doubt(
    "Most elements agree far better than the worst, which a bug in a few of them would explain "
    "too.",
    _MEASURE,
    is_likelier=False,
)
ROUNDED_CONSTANT = Doubt(
    "The gap is small enough for rounding, as of a constant, but a small bug looks like this too.",
    "To settle it, run both sides in float32 with TF32 off.",
    is_likelier=False,
)
CONSTANT = Doubt(
    "The gap is small enough for rounding, but that side may never have changed at all: in half "
    "precision, small updates to a weight are lost.",
    "To settle it, keep that value in float32.",
    is_likelier=False,
)
LOGITS = Doubt("So can a bug.", "To settle it, compare the logits.", is_likelier=False)
NEAR_ZERO = Doubt(
    "Both sides are tiny, so they may be zero but for rounding.",
    "To settle it, give scale: the size of the numbers that were summed.",
    is_likelier=False,
)
WIDENED = Doubt(
    "If neither side was meant to use half precision, a stray cast is at fault.", _SAY_PRECISION
)
TIPPED = Doubt(
    "Rounding can do that too, by tipping a few elements over a threshold.",
    "To settle it, run both sides in float64.",
    is_likelier=False,
)
SMALL_VALUES = Doubt(
    "But some small values are too far off, unless they are what is left of larger ones.",
    "To settle it, compare those by themselves, or give scale: "
    "the size of the numbers that were summed.",
    is_likelier=False,
)
PRINTING = Doubt(
    "The printed digits could hide a larger gap.",
    "To settle it, save the tensors with torch.save.",
    is_likelier=False,
)
INTEGERS = Doubt(
    "Rounding can tip an argmax, a sort or a threshold at a near tie, and so can a bug.",
    _COMPARE_FLOATS,
    is_likelier=False,
)
MANY_INTEGERS = Doubt(
    "Rounding can also change a count, or all that follows one tipped tie.", _COMPARE_FLOATS
)
NEAR_THE_FLOOR = Doubt(
    "A device's kernels may round a little more than the measured runs did.",
    "To settle it, run both sides in float64: rounding then all but vanishes, and a bug stays.",
    is_likelier=False,
)
OTHER_FORMULA = Doubt(
    "But that element is near zero, where another formula's rounding can leave such a gap.",
    NEAR_THE_FLOOR.step,
    is_likelier=False,
)
NOTHING_TO_TEST = Doubt(
    "Rounding alone can move the whole result, so a bug would look the same.",
    "To settle it, compare an earlier value, or run both sides in float64.",
)
