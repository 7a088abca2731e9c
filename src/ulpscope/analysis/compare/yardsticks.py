"""What to set each gap against: the size of the numbers that rounding worked on.

A result's error follows the terms that were summed to make it. Outputs don't show those terms, but
the element's neighbours hint at them: those in its row and in its column.
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ulpscope.analysis.compare.gaps import FEW, Gaps, Sample, common_part, ratio
from ulpscope.analysis.sides import Doubles

# A common offset is rounded too, but it does not amplify error as the terms of a sum do.
_OFFSET_WEIGHT = 1 / 8
# The running totals of a sum grow past its terms.
_SCALE_WEIGHT = 4
# High enough to look past an activation's small values, and low enough to miss outlier channels.
_LEVEL_QUANTILE = 7 / 8
_NEIGHBOURS = 64  # of a row or a column, at most twice this many are read


class Yardsticks:
    """`scale` is the size of the terms that were summed, or 0 if that is not known."""

    def __init__(self, gaps: Gaps, scale: float = 0.0) -> None:
        self.gaps = gaps
        self.scale = scale
        self.terms = _SCALE_WEIGHT * scale
        self._height = gaps.gap.size // gaps.width

    def magnitude(self, sample: Sample) -> Doubles:
        """Each magnitude plus the typical one: a sum near zero keeps the error of its terms."""
        return _plus_median(sample.common) + self.terms

    def variation(self, sample: Sample) -> Doubles:
        """Like `magnitude`, but an offset that a row shares counts for little."""
        offsets = _OFFSET_WEIGHT * _plus_median(sample.common) / 2
        return _plus_median(self.deviation(sample)) + offsets + self.terms

    def local(self, sample: Sample) -> Doubles:
        """Like `variation`, but from each element's own row and column, whichever varies more."""
        rows, columns = np.divmod(sample.index, self.gaps.width)
        level = np.fmax(self._row_levels[rows], self._column_levels[columns])
        level[np.isnan(level)] = self.spread
        own = np.abs(self.deviation(sample)) + _OFFSET_WEIGHT * np.abs(sample.common)
        return np.asarray(own + level + self.terms)

    def deviation(self, sample: Sample) -> Doubles:
        """Each value, less the middle value of its row."""
        return sample.common - self._centres(sample.index)

    @cached_property
    def spread(self) -> float:
        """How much the values vary within a row. For normal values, their standard deviation."""
        return float(np.quantile(np.abs(self.deviation(self.gaps.informative)), 2 / 3))

    def typical(self, *, of_size: bool = False, beyond_storage: bool = False) -> float:
        """The median relative gap: of the sample, or of its unsaturated part if that is more."""
        gaps, medians = self.gaps, []
        for sample in (gaps.informative, gaps.unsaturated):
            gap = self.beyond_storage(sample) if beyond_storage else sample.gap
            if len(sample) >= FEW:
                size = self.magnitude(sample) if of_size else self.variation(sample)
                medians.append(float(np.median(ratio(gap, size))))
                if not (beyond_storage and self.is_narrow):
                    medians.append(_below_the_digits(sample, size))
            else:
                medians.append(float(ratio(gap, 2 * gaps.peak + self.terms).max(initial=0.0)))
        return max(medians)

    @property
    def is_narrow(self) -> bool:
        return any(storage.is_narrow for storage in self.gaps.storage)

    def beyond_storage(self, sample: Sample) -> Doubles:
        """The gaps, less what rounding each side to its own half-precision dtype can explain."""
        gap = sample.gap
        for storage, values in zip(self.gaps.storage, (sample.a, sample.b), strict=True):
            if storage.is_narrow:
                gap = np.maximum(gap - storage.rounding_of(values), 0.0)
        return gap

    def _centres(self, index: NDArray[np.intp]) -> Doubles:
        # Rows that are too short to have a middle are a table's, whose columns are unlike.
        if self.gaps.width >= FEW:
            centres = self._row_centres[index // self.gaps.width]
        else:
            centres = self._column_centres[index % self.gaps.width]
        return np.where(np.isnan(centres), self._centre, centres)

    @cached_property
    def _centre(self) -> float:
        return float(np.median(self.gaps.informative.common))

    @cached_property
    def _row_centres(self) -> Doubles:
        return np.concatenate([_quantiles(self._values(each), 1 / 2) for each in self._rows()])

    @cached_property
    def _column_centres(self) -> Doubles:
        return np.concatenate([_quantiles(self._values(each), 1 / 2) for each in self._columns()])

    @cached_property
    def _row_levels(self) -> Doubles:
        if self.gaps.width < FEW:
            return np.broadcast_to(np.nan, self._height)
        return np.concatenate([self._levels(each) for each in self._rows()])

    @cached_property
    def _column_levels(self) -> Doubles:
        if self._height < FEW:
            return np.broadcast_to(np.nan, self.gaps.width)
        return np.concatenate([self._levels(each) for each in self._columns()])

    def _rows(self) -> Iterator[NDArray[np.intp]]:
        width = self.gaps.width
        return _lines(np.arange(self._height) * width, _thinned(width))

    def _columns(self) -> Iterator[NDArray[np.intp]]:
        width = self.gaps.width
        return _lines(np.arange(width), _thinned(self._height) * width)

    def _levels(self, lines: NDArray[np.intp]) -> Doubles:
        return _quantiles(np.abs(self._values(lines) - self._centres(lines)), _LEVEL_QUANTILE)

    def _values(self, index: NDArray[np.intp]) -> Doubles:
        gaps = self.gaps
        return np.where(gaps.is_inert(index), np.nan, common_part(*gaps.pair(index)))


def _lines(starts: NDArray[np.intp], offsets: NDArray[np.intp]) -> Iterator[NDArray[np.intp]]:
    """The flat indices of each row or column, a few thousand lines at a time."""
    for first in range(0, len(starts), 4096):
        yield starts[first : first + 4096, None] + offsets


def _thinned(length: int) -> NDArray[np.intp]:
    return np.arange(0, length, max(1, length // _NEIGHBOURS))


def _quantiles(lines: Doubles, share: float) -> Doubles:
    """Of each line's numbers, skipping NaN. A line with too few gets NaN."""
    counts = np.count_nonzero(~np.isnan(lines), axis=1)
    lines.sort(axis=1)
    found = lines[np.arange(len(lines)), (share * np.maximum(counts - 1, 0)).astype(np.intp)]
    return np.where(counts >= FEW, found, np.nan)


def _plus_median(values: Doubles) -> Doubles:
    magnitudes = np.abs(values)
    return magnitudes + float(np.median(magnitudes))


def flipped_digits(sample: Sample) -> NDArray[np.bool_]:
    """Which printed values differ by a step of their last digit, or more."""
    return (sample.print_error > 0) & (np.abs(sample.signed) > 0.99 * sample.print_error)


def _below_the_digits(sample: Sample, size: Doubles) -> float:
    """Gaps below the last printed digit still show, in how often they flip it."""
    flipped = flipped_digits(sample)
    if np.count_nonzero(flipped) < 3:
        return 0.0
    hidden = np.where(flipped, np.minimum(np.abs(sample.signed), sample.print_error), 0.0)
    return min(float(ratio(hidden, size + sample.print_error).mean()), 2.0**-7)
