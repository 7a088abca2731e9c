"""Large gaps that bear the marks of a number format: its range, or its grid."""

import numpy as np

from ulpscope.analysis import limits
from ulpscope.analysis.allowance import rounding_gap
from ulpscope.analysis.gaps import Gaps, ratio, root_mean_square
from ulpscope.analysis.limits import REMAINDER, STEP, WORST_OVER_OVERALL
from ulpscope.analysis.patterns.pattern import Pattern
from ulpscope.analysis.relative import LocalSizes
from ulpscope.analysis.sides import Doubles
from ulpscope.arithmetic.formats import FP16
from ulpscope.text import number

_HALVES = {"bfloat16": "BF16", "float16": "FP16"}


def overflow(gaps: Gaps) -> Pattern | None:
    """One side is not finite where the other is too large for the format."""
    a, b = (side.values.flat[gaps.clashes] for side in gaps.sides)
    for name, values, other in (("A", a, b), ("B", b, a)):
        is_met = np.isfinite(other) & (np.isnan(values) | ((values > 0) == (other > 0)))
        met = other[is_met]
        largest = max(float(met.max(initial=0)), -float(met.min(initial=0)))
        if largest > limits.OVERFLOW_SHARE * FP16.largest:
            limit = "float16 ends at 65,504" if largest < 1e30 else "float32 ends at 3.4e38"
            sentence = f"{name} probably overflowed: values reach {number(largest)}, and {limit}."
            return Pattern("overflow", sentence)
    return None


def float64_rounding(gaps: Gaps, gap: float) -> Pattern | None:
    are_doubles = all(side.dtype in ("float64", "complex128") for side in gaps.sides)
    if are_doubles and 0 < gap <= limits.BORDER * rounding_gap(STEP["fp64"]):
        sentence = "The gap is float64 rounding, far below anything that float32 would leave."
        return Pattern("float64-rounding", sentence)
    return None


def downcast(sizes: LocalSizes) -> Pattern | None:
    """One side has only the bits of a half-precision format, and is as far off as that leaves."""
    gaps, sample = sizes.gaps, sizes.gaps.informative
    if len(gaps.widened) != 1:
        return None
    ((name, storage),) = gaps.widened.items()
    gap = root_mean_square(ratio(np.abs(sample.signed), sizes(sample) + np.abs(sample.common)))
    if gap > rounding_gap(storage.step):
        return None
    sentence = (
        f"{name} went through {_HALVES[storage.name]}: its values have only that format's bits."
    )
    return Pattern("downcast", sentence, "bug")


def root_of_cancellation(sizes: LocalSizes) -> Pattern | None:
    """A square root turns a remainder of 1e-6 into 1e-3. The squares show the gap as it was."""
    gaps = sizes.gaps
    if min(gaps.a.min(), gaps.b.min()) < 0 or not sizes.middle:
        return None
    worst = gaps.at(np.array([gaps.gap.argmax()]))
    sample = gaps.sample
    a, b = sample.a / sizes.middle, sample.b / sizes.middle
    is_near_zero = max(worst.a[0], worst.b[0]) < REMAINDER * sizes.middle
    allowed = WORST_OVER_OVERALL * rounding_gap(STEP["fp32"]) * (1 + a * b)
    if not (is_near_zero and (np.abs(a * a - b * b) <= allowed).all()):
        return None
    return Pattern(
        "root-of-cancellation",
        "Only values near zero stand out, and their squares agree. A square root magnifies what "
        "cancellation leaves, as on the diagonal of torch.cdist.",
        "rounding",
    )


def rounded_logits(gaps: Gaps) -> Pattern | None:
    """Each row is probabilities or their logarithms. The caller checks the size of the gap."""
    height = gaps.gap.size // gaps.width
    rows = slice(0, height, max(1, height // limits.ROWS_READ))
    sides = [side.values.reshape(height, -1)[rows] for side in gaps.sides]

    def sums_to_one(x: Doubles) -> bool:
        return x.min() >= 0 and np.allclose(x.sum(-1, np.float64), 1, atol=limits.CONSTANT_WITHIN)

    if gaps.width < 2 or not all(sums_to_one(x if x.max() > 0 else np.exp(x)) for x in sides):
        return None
    return Pattern(
        "rounded-logits",
        "These come from a softmax, which hides how large the logits were. Rounding large logits "
        "can leave this gap.",
        "rounding",
    )
