"""Patterns in the gaps, which name a cause. Each is one function, and the first that fits wins."""

import math
from collections.abc import Callable

from ulpscope.analysis.allowance import rounding_gap
from ulpscope.analysis.gaps import Gaps
from ulpscope.analysis.limits import FEW, STEP
from ulpscope.analysis.patterns import formats, rearranged, trends
from ulpscope.analysis.patterns.pattern import Cause, Pattern
from ulpscope.analysis.relative import LocalSizes

__all__ = ["Cause", "Pattern", "in_integers", "in_large_gap", "in_small_gap", "in_small_values"]

_REARRANGED: tuple[Callable[[Gaps], Pattern | None], ...] = (
    rearranged.transposed,
    rearranged.shifted,
    rearranged.flipped_signs,
)
_IN_FLOATS: tuple[Callable[[LocalSizes], Pattern | None], ...] = (
    formats.downcast,
    trends.dropout,
    formats.root_of_cancellation,
    trends.constant,
    trends.zeroed,
    lambda sizes: in_small_gap(sizes, math.inf),
    trends.uncorrelated,
)


def _in_other_places(gaps: Gaps) -> Pattern | None:
    return next(filter(None, (find(gaps) for find in (*_REARRANGED, rearranged.permuted))), None)


def in_large_gap(sizes: LocalSizes) -> Pattern | None:
    """For a gap that is more than rounding is known to leave."""
    in_floats = filter(None, (find(sizes) for find in _IN_FLOATS))
    return _in_other_places(sizes.gaps) or next(in_floats, None)


def in_small_values(sizes: LocalSizes) -> Pattern | None:
    """What rounding leaves of larger terms is noise. Values that follow each other are not that."""
    if sizes.gaps.differing < FEW:
        return None
    return _in_other_places(sizes.gaps) or trends.line(sizes)


def in_small_gap(sizes: LocalSizes, most_left: float) -> Pattern | None:
    """A line counts if it leaves no more than `most_left`. A curve beats all but an exact line."""
    exact = trends.line(sizes, min(most_left, rounding_gap(STEP["fp32"])))
    return exact or trends.another_formula(sizes) or trends.line(sizes, most_left)


def in_integers(gaps: Gaps) -> Pattern | None:
    if gaps.gap.size < FEW:
        return None
    return next(filter(None, (find(gaps) for find in (*_REARRANGED, trends.added_integer))), None)
