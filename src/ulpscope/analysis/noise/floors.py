"""From a few disturbed results to a floor for each element."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ulpscope.analysis.allowance import rounding_gap
from ulpscope.analysis.gaps import root_mean_square
from ulpscope.analysis.limits import FLOOR_NEIGHBOURS, FLOORS, SAMPLE_SIZE
from ulpscope.analysis.sides import Doubles, Side, stored_step


@dataclass(frozen=True)
class Floor:
    values: NDArray[Any]  # for integers: 1 at a tie, and 0 elsewhere
    has_moved: bool
    relative: float  # over the size of the result
    # For each index of the first dimension: whether rounding alone can move all that is there.
    is_untestable: NDArray[np.bool_]

    @property
    def testable_steps(self) -> int:
        """How many indices come before a last stretch in which nothing can be tested."""
        return int(np.flatnonzero(~self.is_untestable).max(initial=-1)) + 1


class Deviations:
    """Sums up how far the runs are from one result. It keeps none of them."""

    def __init__(self, plain: Side) -> None:
        self._plain, self._runs = plain, 0
        finite = np.abs(plain.values[np.isfinite(plain.values)], dtype=np.float64)
        self._unit = float(finite.max(initial=0)) if plain.values.itemsize == 8 else 1.0
        self._unit = self._unit or 1.0  # it keeps the squares of float64 values in range
        self._squares = np.zeros(plain.values.shape)

    @np.errstate(all="ignore")
    def add(self, other: Side | None) -> None:
        """None stands for a run that gave no tensor of this shape."""
        self._runs += 1
        plain = self._plain.values
        if other is None or other.values.shape != plain.shape:
            self._squares[...] = np.inf
        elif self._plain.is_whole:
            self._squares += other.values != plain
        else:
            gap = np.asarray(np.subtract(other.values, plain, dtype=np.float64) / self._unit)
            gap[np.isnan(gap)] = np.inf
            gap[(other.values == plain) | (np.isnan(other.values) & np.isnan(plain))] = 0
            self._squares += np.square(gap, out=gap)

    @np.errstate(all="ignore")
    def floor(self, has_jumps: bool = False) -> Floor:
        shape, has_moved = self._squares.shape, bool(self._squares.any())
        squares = np.atleast_1d(self._squares) / self._runs
        if self._plain.is_whole:
            ties = (squares > 0).astype(np.float32)
            return Floor(ties.reshape(shape), has_moved, 0.0, _by_step(1 - ties) == 0)
        sizes = np.abs(np.atleast_1d(self._plain.values), dtype=np.float64) / self._unit
        sizes[~np.isfinite(sizes)] = 0
        is_wild = np.isinf(squares)
        squares[is_wild] = 0
        floor = np.sqrt(np.maximum(squares, _pooled(squares)))
        del squares
        step, least = stored_step(self._plain)
        if has_moved and floor.any():
            # An element that never moved, such as a ReLU's zero, may be just about to.
            moved = floor[floor > 0]
            floor[floor == 0] = np.median(moved[:: len(moved) // SAMPLE_SIZE | 1])
        else:
            floor[...] = rounding_gap(step) / FLOORS * root_mean_square(sizes)
        # A jump is too rare for a few runs to show every place that it can reach. So where one may
        # come, an element is allowed a share of the largest move in the whole tensor.
        is_matrix = floor.ndim > 1 and self._plain.form != "list"
        may_jump = (has_jumps and is_matrix) or (sizes == 0) & (np.atleast_1d(self._squares) == 0)
        np.maximum(floor, floor.max() / FLOORS, out=floor, where=may_jump)
        np.maximum(floor, step / 2 * sizes + least / self._unit, out=floor)
        if self._plain.form == "list":  # the steps of a run, whose doubt never shrinks
            floor = np.maximum.accumulate(floor)
        # A mask, or another value that is exact and huge, says nothing of the result's size.
        sizes[(np.atleast_1d(self._squares) == 0) & has_moved] = 0
        relative = root_mean_square(floor[sizes > 0]) / (root_mean_square(sizes[sizes > 0]) or 1)
        by_step = [_by_step(np.where(sizes > 0, x, 0)) for x in (floor, sizes)]
        if floor.ndim == 1:  # one value may be near zero by chance
            by_step = [np.sqrt(_pooled(np.square(x))) for x in by_step]
        is_untestable = (FLOORS * by_step[0] > by_step[1]) | is_wild.reshape(len(floor), -1).all(1)
        floor[is_untestable] = np.maximum(floor[is_untestable].T, by_step[1][is_untestable]).T
        floor[is_wild] = np.inf
        return Floor((floor * self._unit).reshape(shape), has_moved, relative, is_untestable)


def _by_step(values: NDArray[Any]) -> Doubles:
    return np.asarray(np.sqrt(np.square(values.reshape(len(values), -1)).mean(1)))


def _pooled(squares: Doubles) -> Doubles:
    """Each value's mean with its neighbours, along the dimension where that is least.

    Taking the least keeps one noisy channel, or the later steps of a run, from widening the rest.
    """
    least = np.full_like(squares, np.inf)
    for axis, length in enumerate(squares.shape):
        if length == max(squares.shape) or length > FLOOR_NEIGHBOURS:
            lines = np.moveaxis(squares, axis, -1)
            total, count = lines.copy(order="K"), np.ones(length)
            for shift in range(1, FLOOR_NEIGHBOURS + 1):
                total[..., shift:] += lines[..., :-shift]
                total[..., :-shift] += lines[..., shift:]
                count[shift:] += 1
                count[:-shift] += 1
            total /= count
            np.minimum(least, np.moveaxis(total, -1, axis), out=least)
    return least
