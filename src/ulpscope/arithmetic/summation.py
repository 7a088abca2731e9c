"""Ways to add many numbers. Each adds along the first axis, in the array's own precision."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.floating[Any]]


def sum_in_sequence(values: Numbers) -> Numbers:
    """One running total, first term to last."""
    return np.asarray(np.add.accumulate(values)[-1])


def sum_pairwise(values: Numbers) -> Numbers:
    """Neighbours in pairs, then those sums in pairs. An odd one out waits for the next round."""
    while len(values) > 1:
        paired = len(values) // 2 * 2
        values = np.concatenate([values[0:paired:2] + values[1:paired:2], values[paired:]])
    return np.asarray(values[0])


def sum_in_lanes(values: Numbers, lanes: int) -> Numbers:
    """Term i goes to running total i mod `lanes`. The totals are joined pairwise."""
    totals = [sum_in_sequence(values[lane::lanes]) for lane in range(min(lanes, len(values)))]
    return sum_pairwise(np.stack(totals))


def sum_in_slices(values: Numbers, slices: int) -> Numbers:
    """Split-K: runs of equal length are summed apart, and their totals are added in order."""
    length = math.ceil(len(values) / slices)
    totals = [sum_in_sequence(values[at : at + length]) for at in range(0, len(values), length)]
    return sum_in_sequence(np.stack(totals))


def compensated_steps(values: Numbers) -> Iterator[tuple[Numbers, Numbers]]:
    """Kahan's running total after each term, and the excess that it takes off the next term."""
    total, excess = values[0], np.zeros_like(values[0])
    yield total, excess
    for value in values[1:]:
        corrected, before = value - excess, total
        total = before + corrected
        excess = (total - before) - corrected
        yield total, excess


def sum_compensated(values: Numbers) -> Numbers:
    for total, _ in compensated_steps(values):
        last = total
    return np.asarray(last)


def each_total(values: Numbers, lanes: int, slices: int) -> Iterator[tuple[str, Numbers]]:
    yield "sequence", sum_in_sequence(values)
    yield "pairwise", sum_pairwise(values)
    yield "lanes", sum_in_lanes(values, lanes)
    yield "slices", sum_in_slices(values, slices)
    yield "compensated", sum_compensated(values)


def error_of_sum(total: float, terms: Sequence[float]) -> float:
    """`total` less the exact sum of finite `terms`, rounded only at the end."""
    return -math.fsum([-total, *terms]) + 0.0
