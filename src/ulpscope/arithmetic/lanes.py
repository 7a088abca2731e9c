"""How a block of GPU threads adds up a row, and finds its mean and variance.

Terms are dealt out to lanes in turn. Each lane adds its own in order, and then the lanes are
joined by halves: of four lanes, (0+2)+(1+3). A warp is 32 threads. Rows lie along the last axis.
"""

import math
from typing import Any

import numpy as np

from ulpscope.arithmetic import jit
from ulpscope.arithmetic.array_operations import fma
from ulpscope.arithmetic.formats import Floats
from ulpscope.arithmetic.jit import compiled

WARP = 32


def dealt(rows: Floats, lanes: int, run: int = 1) -> list[Floats]:
    """For each turn, the next term of every lane that has one. A lane takes `run` at a time."""
    starts = range(0, rows.shape[-1], lanes * run)
    return [rows[..., at + i : at + lanes * run : run] for at in starts for i in range(run)]


def add_to_lanes(totals: Floats, rows: Floats, run: int = 1, *, of_squares: bool = False) -> Floats:
    """`totals` must be contiguous."""
    count = math.prod(rows.shape[:-1])
    flat = np.ascontiguousarray(rows).reshape(count, rows.shape[-1])
    _add_to_lanes(totals.reshape(count, -1), flat, run, of_squares)
    return totals


@compiled
def _add_to_lanes(totals: Floats, rows: Floats, run: int, of_squares: bool) -> None:
    for row in range(len(rows)):
        for start in range(0, rows.shape[1], totals.shape[1] * run):
            for step in range(run):
                terms = rows[row, start + step : start + totals.shape[1] * run : run]
                for lane in range(len(terms)):
                    factor = terms[lane] if of_squares else np.float32(1)
                    totals[row, lane] = jit.fma(terms[lane], factor, totals[row, lane])


def lane_totals(rows: Floats, lanes: int, *, of_squares: bool = False) -> Floats:
    totals = np.zeros((*rows.shape[:-1], lanes), np.float32)
    return add_to_lanes(totals, rows, of_squares=of_squares)


def in_order(values: Floats) -> Floats:
    return lane_totals(values, 1)[..., 0]


def by_halves(values: Floats) -> Floats:
    """The number of lanes must be a power of two."""
    while (half := values.shape[-1] // 2) > 0:
        values = values[..., :half] + values[..., half:]
    return values[..., 0]


def by_warps(values: Floats) -> Floats:
    """By halves within each warp, and then across the warps."""
    return by_halves(by_halves(values.reshape(*values.shape[:-1], -1, WARP)))


def product_totals(rows: Floats, factors: Any, lanes: int, run: int) -> Floats:
    """Each lane's sum of terms times their factors, by fused multiply-adds."""
    totals = np.zeros((*rows.shape[:-1], lanes), np.float32)
    sides = (dealt(x, lanes, run) for x in np.broadcast_arrays(rows, np.float32(factors)))
    for terms, their in zip(*sides, strict=True):
        active = totals[..., : terms.shape[-1]]
        active[...] = fma(terms, their, active)
    return totals


def mean_and_variance(rows: Floats, lanes: int, run: int = 1) -> tuple[Floats, Floats]:
    """By Welford's update. The kernel that reads runs of four multiplies by 1/n for speed."""
    flat = np.ascontiguousarray(rows).reshape(-1, rows.shape[-1])
    mean, variance = _welford(flat, lanes, run).reshape(2, *rows.shape[:-1])
    return mean, variance


@compiled
def _welford(rows: Floats, lanes: int, run: int) -> Floats:
    results, one = np.empty((2, len(rows)), np.float32), np.float32(1)
    # For each lane: its count, its mean, and its sum of squared gaps from that mean.
    moments = np.empty((3, lanes), np.float32)
    counts, means, squares = moments[0], moments[1], moments[2]
    for row in range(len(rows)):
        moments[:] = 0
        for start in range(0, rows.shape[1], lanes * run):
            for step in range(run):
                terms = rows[row, start + step : start + lanes * run : run]
                for i in range(len(terms)):
                    count, gap = counts[i] + one, terms[i] - means[i]
                    mean = (
                        jit.fma(gap, one / count, means[i]) if run > 1 else means[i] + gap / count
                    )
                    counts[i], means[i] = count, mean
                    squares[i] = jit.fma(gap, terms[i] - mean, squares[i])
        for stride, size in ((1, WARP), (WARP, lanes // WARP)):  # as in `by_warps`
            for first in range(0, lanes, stride * size):
                _join_by_halves(moments, first, stride, size, run > 1)
        results[0, row], results[1, row] = means[0], squares[0] / counts[0]
    return results


@compiled
def _join_by_halves(moments: Floats, first: int, stride: int, size: int, by_weights: bool) -> None:
    while size > 1:
        size //= 2
        for a in range(first, first + size * stride, stride):
            b = a + size * stride
            own, other = moments[0, a], moments[0, b]
            count, gap = own + other, moments[1, b] - moments[1, a]
            squares = moments[2, a] + moments[2, b]
            if by_weights and count > 0:
                share = np.float32(1) / count
                moments[1, a] = jit.fma(moments[1, b], other * share, own * share * moments[1, a])
                moments[2, a] = jit.fma(own * share, gap * gap * other, squares)
            elif other > 0:
                moments[1, a] = jit.fma(gap, other / count, moments[1, a])
                moments[2, a] = jit.fma(gap * gap * own, other / count, squares)
            moments[0, a] = count
