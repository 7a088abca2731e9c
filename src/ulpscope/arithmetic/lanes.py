"""How a block of GPU threads adds up a row, and finds its mean and variance.

Terms are dealt out to lanes in turn. Each lane adds its own in order, and then the lanes are
joined by halves: of four lanes, (0+2)+(1+3). A warp is 32 threads. Rows lie along the last axis.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ulpscope.arithmetic.formats import Floats
from ulpscope.arithmetic.special_unit import fma

WARP = 32
# Three arrays along a first axis: the count, the mean, and the sum of squared deviations from it.
Moments = Floats


def dealt(rows: Floats, lanes: int, run: int = 1) -> list[Floats]:
    """For each turn, the next term of every lane that has one. A lane takes `run` at a time."""
    starts = range(0, rows.shape[-1], lanes * run)
    return [rows[..., at + i : at + lanes * run : run] for at in starts for i in range(run)]


def add_to_lanes(totals: Floats, rows: Floats, run: int = 1) -> Floats:
    for terms in dealt(rows, totals.shape[-1], run):
        totals[..., : terms.shape[-1]] += terms
    return totals


def lane_totals(rows: Floats, lanes: int) -> Floats:
    return add_to_lanes(np.zeros((*rows.shape[:-1], lanes), np.float32), rows)


def in_order(values: Floats) -> Floats:
    return lane_totals(values, 1)[..., 0]


def by_halves(values: Floats, join: Callable[[Any, Any], Floats] = np.add) -> Floats:
    """The number of lanes must be a power of two."""
    while (half := values.shape[-1] // 2) > 0:
        values = join(values[..., :half], values[..., half:])
    return values[..., 0]


def by_warps(values: Floats, join: Callable[[Any, Any], Floats] = np.add) -> Floats:
    """By halves within each warp, and then across the warps."""
    return by_halves(by_halves(values.reshape(*values.shape[:-1], -1, WARP), join), join)


def sum_of_squares(rows: Floats, lanes: int, run: int) -> Floats:
    totals = np.zeros((*rows.shape[:-1], lanes), np.float32)
    for terms in dealt(rows, lanes, run):
        active = totals[..., : terms.shape[-1]]
        active[...] = fma(terms, terms, active)
    return by_warps(totals)


def mean_and_variance(rows: Floats, lanes: int, run: int = 1) -> tuple[Floats, Floats]:
    """By Welford's update. The kernel that reads runs of four multiplies by 1/n for speed."""
    moments = np.zeros((3, *rows.shape[:-1], lanes), np.float32)
    for turn, terms in enumerate(dealt(rows, lanes, run), start=1):
        count, mean, squares = moments[..., : terms.shape[-1]]
        count[...], gap = turn, terms - mean
        mean[...] = fma(gap, 1 / np.float32(turn), mean) if run > 1 else mean + gap / turn
        squares[...] = fma(gap, terms - mean, squares)
    count, mean, squares = by_warps(moments, _join_by_weights if run > 1 else _join_by_step)
    return mean, squares / count


def _join_by_weights(a: Moments, b: Moments) -> Moments:
    count, gap = a[0] + b[0], a[1] - b[1]
    share = 1 / np.maximum(count, 1)
    mean = fma(b[1], b[0] * share, a[0] * share * a[1])
    return np.stack([count, mean, fma(a[0] * share, gap * gap * b[0], a[2] + b[2])])


def _join_by_step(a: Moments, b: Moments) -> Moments:
    count, gap = a[0] + b[0], b[1] - a[1]
    share = b[0] / count
    joined = [count, fma(gap, share, a[1]), fma(gap * gap * a[0], share, a[2] + b[2])]
    return np.where(b[0] == 0, a, np.stack(joined))
