"""Token ids, indices and other integers."""

import numpy as np

from ulpscope.analysis.compare.gaps import FEW, Gaps
from ulpscope.analysis.compare.judgement import Judgement, Pattern
from ulpscope.analysis.compare.rearrangements import rearrangement
from ulpscope.analysis.verdicts import Precision, Verdict


def judge_integers(gaps: Gaps, precision: Precision | None) -> Judgement:
    """Integers are never rounded, but rounding can tip the argmax or sort that chose them."""
    first, second = gaps.sides
    size, shifts = gaps.gap.size, np.subtract(gaps.a, gaps.b, dtype=np.float64)
    if size >= FEW and (pattern := rearrangement(gaps)):
        return Judgement("not-rounding", "pattern", pattern=pattern)
    if size >= FEW and shifts[0] and not np.ptp(shifts) and np.ptp(gaps.a):
        pattern = Pattern("offset", f"B is A plus {-shifts[0]:.0f} in every element.")
        return Judgement("not-rounding", "pattern", pattern=pattern)
    del shifts  # the sorts below need the memory
    rounding: Verdict = "fp32-rounding" if precision in ("fp32", "fp64") else "reduced-precision"
    if np.array_equal(np.sort(first.values, axis=None), np.sort(second.values, axis=None)):
        sentence = "The same indices come in another order, as sorting equal values may give."
        return Judgement("fp32-rounding", "whole", "integers", Pattern("tied-indices", sentence))
    # A generated text goes its own way after one flipped token, so a shared start counts too.
    shares_a_start = not gaps.gap.reshape(-1, gaps.width)[:, 0].any()
    if 2 * gaps.differing <= max(size, 2) or shares_a_start:
        sentence = (
            f"{gaps.differing:,} of {size:,} integers differ. Rounding can tip an argmax, a sort "
            "or a threshold at a near tie, and so can a bug."
        )
        return Judgement(rounding, "whole", "integers", Pattern("near-tie", sentence))
    return Judgement("not-rounding", "whole", "integers")
