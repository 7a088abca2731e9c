"""Patterns in the gaps, which name a cause. Each is one function, and the first that fits wins."""

from collections.abc import Callable

from ulpscope.analysis.gaps import Gaps
from ulpscope.analysis.patterns import formats, rearranged, trends
from ulpscope.analysis.patterns.pattern import Cause, Pattern
from ulpscope.analysis.relative import LocalSizes

__all__ = ["Cause", "Pattern", "in_integers", "in_large_gap", "in_small_gap"]

_REARRANGED: tuple[Callable[[Gaps], Pattern | None], ...] = (
    rearranged.transposed,
    rearranged.shifted,
    rearranged.flipped_signs,
)
_IN_FLOATS: tuple[Callable[[LocalSizes], Pattern | None], ...] = (
    trends.dropout,
    formats.fused_multiply_add,
    formats.root_of_cancellation,
    trends.constant,
    trends.zeroed,
    formats.cancellation,
    trends.another_formula,
    trends.line,
    trends.uncorrelated,
)


def in_large_gap(sizes: LocalSizes) -> Pattern | None:
    """For a gap that is more than rounding is known to leave."""
    moved = (find(sizes.gaps) for find in (*_REARRANGED, rearranged.permuted))
    return next(filter(None, moved), None) or next(
        filter(None, (f(sizes) for f in _IN_FLOATS)), None
    )


def in_small_gap(sizes: LocalSizes, finest: float) -> Pattern | None:
    """For a gap that a coarse format could leave. A line counts if it leaves under `finest`."""
    return trends.another_formula(sizes) or trends.line(sizes, finest)


def in_integers(gaps: Gaps) -> Pattern | None:
    return next(filter(None, (find(gaps) for find in (*_REARRANGED, trends.added_integer))), None)
