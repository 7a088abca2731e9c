"""One number for how far apart two tensors are, as rounding sees it.

A result's error follows the terms that were summed to make it, and not the result, which may be
near zero by chance. Outputs don't show those terms, but the values in an element's row and column
hint at them. So each gap is set against that *local size*.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ulpscope.analysis import limits
from ulpscope.analysis.gaps import Gaps, Indices, Sample, ratio, root_mean_square
from ulpscope.analysis.limits import FEW
from ulpscope.analysis.measures import pieces
from ulpscope.analysis.sides import Doubles

_LINES_AT_ONCE = 4096


@dataclass(frozen=True)
class Relative:
    """Statistics of the elements' gaps, each over its own yardstick."""

    overall: float = 0.0  # the root mean square
    typical: float = 0.0  # an upper quantile
    worst: float = 0.0
    worst_at: int = 0  # a flat index

    @property
    def evenly(self) -> float:
        """The overall gap, unless the worst element is further out than chance would put it."""
        return max(self.overall, self.worst / limits.WORST_OVER_OVERALL)

    @property
    def gap(self) -> float:
        """As `evenly`, but an element that is far from all the others counts in full."""
        return max(self.evenly, self.worst - limits.OUTLIER * min(self.typical, self.worst, 1.0))


def relative(
    gaps: Gaps, yardstick: Callable[[Sample], NDArray[Any]], most: float = math.inf
) -> Relative:
    """No element counts for more than `most`."""

    def of(part: Sample) -> Doubles:
        return np.minimum(ratio(gaps.unexplained(part), yardstick(part)), most)

    worst, worst_at, length = 0.0, 0, 0.0
    for piece in pieces(gaps.gap.size):
        if len(index := piece.start + np.flatnonzero(gaps.gap[piece])):
            found = of(gaps.at(index))
            length = math.hypot(length, root_mean_square(found) * math.sqrt(len(found)))
            if found.max() > worst:
                worst, worst_at = float(found.max()), int(index[found.argmax()])
    sample = gaps.informative
    count = max(gaps.gap.size * len(sample) / len(gaps.sample), gaps.differing)
    typical = float(np.quantile(of(sample), limits.UPPER_QUANTILE, method="lower"))
    return Relative(length / math.sqrt(count), typical, worst, worst_at)


class LocalSizes:
    """`scale` is the size of the terms that were summed, or 0 if that is not known."""

    def __init__(self, gaps: Gaps, scale: float = 0.0) -> None:
        self.gaps, self.scale = gaps, scale
        self._height = gaps.gap.size // gaps.width

    def __call__(self, part: Sample) -> Doubles:
        """How far each value is from its row's middle, and how far its neighbours are."""
        rows, columns = np.divmod(part.index, self.gaps.width)
        level = np.fmax(self._row_levels[rows], self._column_levels[columns])
        level[~(level > 0)] = self.spread
        own = np.abs(self._deviation(part)) + limits.OFFSET_WEIGHT * np.abs(part.common)
        return np.asarray(own + level + limits.TOTAL_OVER_TERM * self.scale)

    @cached_property
    def spread(self) -> float:
        """How much the values vary within a row. Of a few values, how large they are."""
        sample = self.gaps.informative
        if len(sample) < FEW:
            return float(np.abs(self.gaps.sample.common).max())
        varying = float(np.quantile(np.abs(self._deviation(sample)), limits.UPPER_QUANTILE))
        return varying or float(np.abs(sample.common).max())

    @cached_property
    def middle(self) -> float:
        """The median magnitude."""
        return float(np.median(np.abs(self.gaps.informative.common)))

    @property
    def without_offset(self) -> float:
        """By how much the gap grows if a later layer, such as a norm, takes the offset away."""
        return 1 + limits.OFFSET_WEIGHT * self.middle / self.spread if self.spread else 1.0

    def _deviation(self, part: Sample) -> Doubles:
        # Rows that are too short to have a middle are a table's, whose columns are unlike.
        width = self.gaps.width
        return (
            part.common - self._centres[part.index // width if width >= FEW else part.index % width]
        )

    @cached_property
    def _centres(self) -> Doubles:
        lines = self._rows() if self.gaps.width >= FEW else self._columns()
        found = np.concatenate([self._quantiles(x, self.gaps.at(x).common, 1 / 2) for x in lines])
        sample = self.gaps.informative
        return np.where(np.isnan(found), np.median(sample.common) * (len(sample) >= FEW), found)

    @cached_property
    def _row_levels(self) -> Doubles:
        is_short = self.gaps.width < FEW
        return np.broadcast_to(np.nan, self._height) if is_short else self._levels(self._rows())

    @cached_property
    def _column_levels(self) -> Doubles:
        is_short = self._height < FEW
        return (
            np.broadcast_to(np.nan, self.gaps.width) if is_short else self._levels(self._columns())
        )

    def _levels(self, lines: Iterator[Indices]) -> Doubles:
        return np.concatenate(
            [
                self._quantiles(x, np.abs(self._deviation(self.gaps.at(x))), limits.UPPER_QUANTILE)
                for x in lines
            ]
        )

    def _rows(self) -> Iterator[Indices]:
        width = self.gaps.width
        return _lines(range(0, self.gaps.gap.size, width), _thinned(width))

    def _columns(self) -> Iterator[Indices]:
        width = self.gaps.width
        return _lines(range(width), _thinned(self._height) * width)

    def _quantiles(self, lines: Indices, values: Doubles, share: float) -> Doubles:
        """Of each line's values that are not inert. A line with too few gets NaN."""
        is_inert = self.gaps.is_inert(lines)
        counts = lines.shape[1] - np.count_nonzero(is_inert, axis=1)
        ordered = np.sort(np.where(is_inert, np.inf, values), axis=1)
        found = ordered[np.arange(len(lines)), (share * np.maximum(counts - 1, 0)).astype(np.intp)]
        return np.where(counts >= FEW, found, np.nan)


def _lines(starts: range, offsets: Indices) -> Iterator[Indices]:
    """The flat indices of each row or column, a few thousand lines at a time."""
    for first in range(0, len(starts), _LINES_AT_ONCE):
        some = starts[first : first + _LINES_AT_ONCE]
        yield np.arange(some.start, some.stop, some.step)[:, None] + offsets


def _thinned(length: int) -> Indices:
    return np.arange(0, length, max(1, length // limits.NEIGHBOURS))


def count_beyond(gaps: Gaps, yardstick: LocalSizes, limit: float) -> int:
    """How many elements have a relative gap over `limit`."""
    parts = (gaps.at(x.start + np.flatnonzero(gaps.gap[x])) for x in pieces(gaps.gap.size))
    return sum(int((gaps.unexplained(part) > limit * yardstick(part)).sum()) for part in parts)
