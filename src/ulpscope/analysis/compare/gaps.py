"""The gaps between two sides, and the elements that are worth judging.

Everything here is symmetric in the two sides. The statistics are medians, so that a few wild
elements cannot bend the yardstick that is meant to expose them.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ulpscope.analysis.measures import pieces
from ulpscope.analysis.sides import Doubles, Mask, Side, Storage, storage_of

SAMPLE_SIZE = 2**16
FEW = 8  # fewer elements than this have no median worth the name
# A value that both sides share in this many places is a mask, a ReLU's zero or a clamp.
_PLATEAU_SHARE = 1 / 50
# This near either end of the range, a sigmoid or a softmax has flattened the error away.
_EDGE_SHARE = 1 / 64


def common_part(a: Doubles, b: Doubles) -> Doubles:
    """Of each pair, the value nearer zero, or zero if the signs differ. So both reach it."""
    return np.asarray(np.clip(0.0, np.minimum(a, b), np.maximum(a, b)))


def apart(a: NDArray[Any], b: NDArray[Any]) -> Doubles:
    """`abs(a - b)` in float64, without a wide copy of either."""
    gap: Doubles = np.subtract(a, b, dtype=np.float64)
    return np.abs(gap, out=gap)


def _flat_floats(values: NDArray[Any]) -> NDArray[Any]:
    dtype = np.float32 if np.can_cast(values.dtype, np.float32) else np.float64
    return np.asarray(values, dtype).reshape(-1)


def ratio(top: NDArray[Any], bottom: NDArray[Any] | float) -> Doubles:
    """`top / bottom`, where 0 / 0 is 0."""
    with np.errstate(divide="ignore", over="ignore"):
        return np.asarray(np.divide(top, bottom, out=np.zeros_like(top), where=top != 0))


@dataclass(frozen=True)
class Sample:
    """The elements that the statistics come from."""

    index: NDArray[np.intp]
    a: Doubles
    b: Doubles
    gap: Doubles  # what printing and underflow cannot account for
    print_error: Doubles

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, keep: Mask | NDArray[np.intp] | slice) -> "Sample":
        return Sample(
            self.index[keep], self.a[keep], self.b[keep], self.gap[keep], self.print_error[keep]
        )

    @cached_property
    def common(self) -> Doubles:
        return common_part(self.a, self.b)

    @cached_property
    def signed(self) -> Doubles:
        return self.a - self.b

    def saturated(self, values: Doubles) -> Mask:
        """Which of `values` lie at either end of the range."""
        low, high = self.common.min(), self.common.max()
        margin = high * _EDGE_SHARE - low * _EDGE_SHARE
        return np.asarray((np.abs(values - low) <= margin) | (np.abs(values - high) <= margin))


class Gaps:
    """Two sides of one shape, flattened. Places where either is not finite count as zeros.

    To save memory, `a` and `b` stay in float32 if that holds them. Calculate with `pair` or `at`.
    """

    def __init__(self, first: Side, second: Side) -> None:
        self.sides = (first, second)
        self.shape = first.values.shape
        self.width = self.shape[-1] if self.shape else 1  # a row runs along the last dimension
        a, b = (_flat_floats(side.values) for side in self.sides)
        self.finite: Mask = np.isfinite(a) & np.isfinite(b)
        # Flat indices where only one side is finite, or NaN meets infinity, or +inf meets -inf.
        self.clashes = np.empty(0, np.intp)
        if not self.finite.all():
            self.clashes = np.flatnonzero(~self.finite & (a != b) & ~(np.isnan(a) & np.isnan(b)))
            a, b = np.where(self.finite, a, 0.0), np.where(self.finite, b, 0.0)
        self.a, self.b = a, b
        self.gap = apart(a, b)
        if first.is_whole and second.is_whole:
            # float64 cannot tell neighbouring integers apart beyond 2^53.
            np.maximum(self.gap, (first.values != second.values).reshape(-1), out=self.gap)
        self.differing = int(np.count_nonzero(self.gap))
        print_errors = [
            side.print_error.reshape(-1) for side in self.sides if side.print_error is not None
        ]
        self.print_error: Doubles | None = np.sum(print_errors, axis=0) if print_errors else None

    @cached_property
    def _drawn(self) -> NDArray[np.intp]:
        count = self.gap.size
        if count <= SAMPLE_SIZE:
            return np.flatnonzero(self.finite)
        drawn = np.random.default_rng(0).integers(count, size=SAMPLE_SIZE)
        drawn = np.union1d(drawn, [self.gap.argmax()])
        return np.asarray(drawn[self.finite[drawn]])

    @cached_property
    def storage(self) -> tuple[Storage, ...]:
        first, second = self.sides
        a, b = self.pair(self._drawn)
        return storage_of(first.dtype, a, b), storage_of(second.dtype, b, a)

    def pair(self, index: NDArray[np.intp] | slice) -> tuple[Doubles, Doubles]:
        return np.asarray(self.a[index], np.float64), np.asarray(self.b[index], np.float64)

    def excess(self, index: NDArray[np.intp] | slice) -> Doubles:
        """The part of each gap that printing, or storing a subnormal number, cannot account for."""
        excess = self.gap[index] - max(storage.least for storage in self.storage)
        if self.print_error is not None:
            excess -= self.print_error[index] * (1 + 1e-6)  # decimal steps are not exact in binary
        return np.maximum(excess, 0.0, out=excess)

    @cached_property
    def largest_excess(self) -> float:
        return max(float(self.excess(piece).max()) for piece in pieces(self.gap.size))

    def at(self, index: NDArray[np.intp]) -> Sample:
        print_error = np.zeros(len(index)) if self.print_error is None else self.print_error[index]
        return Sample(index, *self.pair(index), self.excess(index), print_error)

    @cached_property
    def sample(self) -> Sample:
        """A fixed sample of the finite elements."""
        return self.at(self._drawn)

    @cached_property
    def _plateaus(self) -> Doubles:
        shared = self.sample.a[self.sample.signed == 0]
        values, counts = np.unique(shared, return_counts=True)
        return values[counts >= max(3, _PLATEAU_SHARE * len(self.sample))]

    def is_inert(self, index: NDArray[np.intp]) -> Mask:
        """Which elements say nothing about rounding: masks, a ReLU's zeros and step counts."""
        values = self.a[index]
        is_count = values == np.rint(values)
        # Large floats are all whole, as are many half-precision ones. Then that marks no count.
        if any(storage.is_narrow for storage in self.storage) or self._is_mostly_whole:
            is_count[:] = False
        return np.asarray((self.gap[index] == 0) & (is_count | np.isin(values, self._plateaus)))

    @cached_property
    def _is_mostly_whole(self) -> bool:
        differing = np.stack([self.sample.a, self.sample.b])[:, self.sample.signed != 0]
        return bool(2 * np.count_nonzero(differing == np.rint(differing)) > differing.size)

    @cached_property
    def informative(self) -> Sample:
        """The sample, less its inert elements."""
        keep = ~self.is_inert(self.sample.index)
        return self.sample[keep] if self.sample.common[keep].any() else self.sample

    @cached_property
    def unsaturated(self) -> Sample:
        """The informative elements that an activation has not flattened on both sides."""
        informative = self.informative
        return informative[
            ~(informative.saturated(informative.a) & informative.saturated(informative.b))
        ]

    @cached_property
    def peak(self) -> float:
        """The largest magnitude that both sides reach, masks apart."""
        worst = np.array([self.gap.argmax()])
        reached = np.append(self.informative.common, common_part(*self.pair(worst)))
        return float(np.abs(reached).max())

    def position(self, flat_index: int) -> tuple[int, ...]:
        return tuple(int(each) for each in np.unravel_index(flat_index, self.shape))
