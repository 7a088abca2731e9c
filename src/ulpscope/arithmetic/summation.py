"""Ways to add many numbers. Each is given twice: as a tree to draw, and as fast array code.

The array code adds along the first axis, in the array's own precision.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ulpscope.arithmetic.trees import Tree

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
    return sum_pairwise(
        np.stack([sum_in_sequence(values[s]) for s in lane_indices(len(values), lanes)])
    )


def sum_in_slices(values: Numbers, slices: int) -> Numbers:
    """Split-K: runs of equal length are summed apart, and their totals are added in order."""
    totals = [sum_in_sequence(values[run]) for run in slice_indices(len(values), slices)]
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


def compensated_totals(values: Numbers) -> tuple[Numbers, Numbers]:
    totals, excesses = zip(*compensated_steps(values), strict=True)
    return np.array(totals), np.array(excesses)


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


def totals_by_order(values: Numbers, lanes: int, slices: int) -> dict[str, Numbers]:
    return dict(each_total(values, lanes, slices))


def error_of_sum(total: float, terms: Sequence[float]) -> float:
    """`total` less the exact sum of finite `terms`, rounded only at the end."""
    return -math.fsum([-total, *terms]) + 0.0


def sequence_tree(terms: int) -> Tree:
    return slices_tree(terms, 1)


def pairwise_tree(terms: int) -> Tree:
    return lanes_tree(terms, terms)


def lanes_tree(terms: int, lanes: int) -> Tree:
    additions: list[tuple[int, ...]] = []
    level = [_chain(range(terms)[lane], terms, additions) for lane in lane_indices(terms, lanes)]
    while len(level) > 1:
        level = [_chain(level[at : at + 2], terms, additions) for at in range(0, len(level), 2)]
    return Tree(terms, tuple(additions))


def slices_tree(terms: int, slices: int) -> Tree:
    additions: list[tuple[int, ...]] = []
    totals = [_chain(range(terms)[run], terms, additions) for run in slice_indices(terms, slices)]
    _chain(totals, terms, additions)
    return Tree(terms, tuple(additions))


def lane_indices(terms: int, lanes: int) -> list[slice]:
    return [slice(lane, None, lanes) for lane in range(min(lanes, terms))]


def slice_indices(terms: int, slices: int) -> list[slice]:
    length = math.ceil(terms / slices)
    return [slice(start, start + length) for start in range(0, terms, length)]


def _chain(parts: Sequence[int], terms: int, additions: list[tuple[int, ...]]) -> int:
    """Append the additions that total `parts` in order, and return the total's number."""
    total = parts[0]
    for part in parts[1:]:
        additions.append((total, part))
        total = terms + len(additions) - 1
    return total
