"""From a few disturbed results to a floor for each element."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ulpscope.analysis.allowance import precision_of, rounding_gap
from ulpscope.analysis.by_floor import Floor
from ulpscope.analysis.gaps import root_mean_square
from ulpscope.analysis.limits import (
    FLOOR_NEIGHBOURS,
    FLOORS,
    JUMP_SHARE,
    MASK,
    MOST_BORROWED,
    MOST_SEPARATE,
    SAMPLE_SIZE,
    STEP,
)
from ulpscope.analysis.past import Past
from ulpscope.analysis.sides import Doubles, Mask, Side, stored_step


class Deviations:
    """Sums up how far the runs are from the function's own result. It keeps none of the runs."""

    def __init__(self, own: Side) -> None:
        self.own, self._runs = own, 0
        self._squares = np.zeros(own.values.shape)
        self._unit = 1.0
        if own.values.dtype == np.float64:  # whose squares could overflow
            self._unit = float(np.abs(own.values[np.isfinite(own.values)]).max(initial=0)) or 1.0

    @np.errstate(all="ignore")
    def add(self, other: Side | None) -> None:
        """None stands for a run that did not give this tensor."""
        self._runs += 1
        own = self.own.values
        if other is None or other.values.shape != own.shape:
            self._squares[...] = np.inf
        elif self.own.is_whole:
            self._squares += other.values != own
        else:
            gap = np.asarray(np.subtract(other.values, own, dtype=np.float64) / self._unit)
            gap[np.isnan(gap)] = np.inf
            gap[(other.values == own) | (np.isnan(other.values) & np.isnan(own))] = 0
            self._squares += np.square(gap, out=gap)

    @np.errstate(all="ignore")
    def floor(self, past: Past) -> Floor:
        past |= Past(precision=precision_of(getattr(torch, self.own.dtype, torch.float64)))
        squares = np.atleast_1d(self._squares) / self._runs
        moved = squares > 0
        if self.own.is_whole:  # the floor is 1 at a tie, and 0 elsewhere
            values, relative = moved.astype(np.float64), 0.0
            untestable_at = np.asarray(_by_row(moved).all(1))
        else:
            values, relative, untestable_at = self._of_floats(squares, moved, past)
        return Floor(
            values.reshape(-1),
            own=self.own,
            past=past,
            has_moved=bool(moved.any()),
            relative=relative,
            untestable_at=untestable_at,
        )

    def _of_floats(self, squares: Doubles, moved: Mask, past: Past) -> tuple[Doubles, float, Mask]:
        sizes = np.abs(np.atleast_1d(self.own.values), dtype=np.float64) / self._unit
        sizes[~np.isfinite(sizes)] = 0
        step, least = stored_step(self.own)
        # Values that only look like half precision get none of its room.
        step = min(step, max(STEP[past.precision], STEP["fp32"]))
        is_run = self.own.form == "list"  # of steps, such as a training run's losses
        is_wild = np.isinf(squares)  # rounding alone can make these NaN or infinite
        squares[is_wild] = 0

        # A few runs may agree by chance, so an element gets at least its neighbours' moves.
        pooled, is_mask = _pooled(squares), np.atleast_1d(self.own.values) <= MASK
        if is_mask.any():  # it moves by far more than the values around it, and must lend them none
            pooled = np.where(is_mask, pooled, _pooled(np.where(is_mask, 0, squares)))
        floor = np.sqrt(np.maximum(squares, pooled))
        if (found := floor[(floor > 0) & ~is_mask]).size:
            # An element that never moved, such as a ReLU's zero, may be just about to.
            floor[floor == 0] = np.median(found[:: len(found) // SAMPLE_SIZE | 1])
        else:
            # Nothing was measured, so the dtype's usual rounding has to do.
            usual_size = np.where(is_mask, sizes, root_mean_square(sizes[~is_mask]))
            np.copyto(floor, rounding_gap(step) / FLOORS * usual_size, where=floor == 0)
        may_jump = (sizes == 0) & ~moved
        if past.has_jumps and floor.ndim > 1 and not is_run:
            may_jump[...] = True
        np.maximum(
            floor, JUMP_SHARE * floor.max(initial=0, where=~is_mask), out=floor, where=may_jump
        )
        # Storing a value rounds it by up to half a step.
        np.maximum(floor, step / 2 * sizes + least / self._unit, out=floor)
        if is_run:  # two runs that have parted do not meet again
            floor = np.maximum.accumulate(floor)

        # A value that never moved, such as a mask, says nothing of the size.
        counted = (sizes > 0) & (moved | ~moved.any())
        relative = root_mean_square(floor[counted]) / (root_mean_square(sizes[counted]) or 1)
        # Where rounding can reach the size of the values, any other such values would do as well.
        row_floors, row_sizes = (_row_sizes(np.where(counted, x, 0)) for x in (floor, sizes))
        untestable_at = (FLOORS * row_floors > row_sizes) | _by_row(is_wild).all(1)
        if counted.any() and (is_run or floor.size <= MOST_SEPARATE):
            # A few values may be unlike, as a loss and an accuracy are. So a small one gets no more
            # than a few times its own move, or the move that is usual for a value of its size.
            own = np.sqrt(squares)
            share = np.quantile(own[counted] / sizes[counted], 1 / 2, method="lower")
            usual = max(share, step if moved.any() else rounding_gap(step) / FLOORS) * sizes
            most = MOST_BORROWED * np.maximum(own, usual) + least / self._unit
            np.minimum(floor, most, out=floor, where=(sizes > 0) & ~may_jump)
        floor[untestable_at] = np.maximum(floor[untestable_at].T, row_sizes[untestable_at]).T
        floor[is_wild] = np.inf
        return floor * self._unit, relative, untestable_at


def _by_row(values: NDArray[Any]) -> NDArray[Any]:
    """One row for each index of the first dimension."""
    return values.reshape(len(values), -1)


def _row_sizes(values: Doubles) -> Doubles:
    """Root mean squares. A single value may be near zero by chance, so its neighbours count too."""
    squares = np.square(values)
    return np.asarray(np.sqrt(_pooled(squares) if values.ndim == 1 else _by_row(squares).mean(1)))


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
