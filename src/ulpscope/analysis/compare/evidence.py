"""What the gaps look like: their spread, their place and their direction."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ulpscope.analysis.compare.gaps import FEW, Gaps
from ulpscope.analysis.measures import pieces

_MAP_CELLS = (24, 48)


@dataclass(frozen=True)
class Element:
    index: tuple[int, ...]
    a: float
    b: float


@dataclass(frozen=True)
class Flips:
    """Rows, along the last dimension, whose largest element is not the same one on both sides."""

    count: int
    rows: int
    widest_margin: float  # by how much a winner led the other side's winner, at most


def worst_elements(gaps: Gaps, count: int = 5) -> tuple[Element, ...]:
    """Those that are not finite on one side, or else those with the largest gaps."""
    chosen = gaps.clashes[:count]
    if not len(chosen):
        for piece in pieces(gaps.gap.size):
            bound = gaps.gap[chosen[-1]] if len(chosen) == count else 0.0
            near = np.append(chosen, piece.start + np.flatnonzero(gaps.gap[piece] > bound))
            chosen = near[np.argsort(-gaps.gap[near], kind="stable")[:count]]
    first, second = (side.values for side in gaps.sides)
    positions = (gaps.position(int(index)) for index in chosen)
    return tuple(Element(at, _number(first[at]), _number(second[at])) for at in positions)


def gap_map(gaps: Gaps) -> pd.DataFrame:
    """The largest gap in each block of the tensor, with all dimensions but the last as rows."""
    grid = gaps.gap.reshape(-1, gaps.width)
    rows, columns = (
        np.append(np.arange(0, length, math.ceil(length / most)), length)
        for length, most in zip(grid.shape, _MAP_CELLS, strict=True)
    )
    blocks = np.maximum.reduceat(np.maximum.reduceat(grid, columns[:-1], 1), rows[:-1], 0)
    for piece in pieces(len(gaps.clashes)):
        y, x = np.divmod(gaps.clashes[piece], gaps.width)
        blocks[y // rows[1], x // columns[1]] = np.inf
    row, column = np.indices(blocks.shape).reshape(2, -1)
    return pd.DataFrame(
        {
            "row": rows[row],
            "row_end": rows[row + 1],
            "column": columns[column],
            "column_end": columns[column + 1],
            "gap": blocks.reshape(-1),
        }
    )


def region_of(marked: NDArray[np.intp], shape: tuple[int, ...]) -> str | None:
    """Where the flat indices `marked` all lie, if that is a small part of the tensor."""
    size, count = math.prod(shape), len(marked)
    if 1 < count <= size / 2 and marked[-1] - marked[0] == count - 1:
        if marked[-1] == size - 1:
            return f"in the last {count:,} elements"
        return f"in a run of {count:,} neighbouring elements"
    if count < 2 or not shape:
        return None
    marked = marked[:: max(1, count // 2**18) | 1]
    positions = np.unravel_index(marked, shape)

    def beyond_chance(share: float) -> bool:
        return share <= 0.8 and share ** (len(marked) - 1) < 1e-4

    places = []
    for axis, (length, at) in enumerate(zip(shape, positions, strict=True)):
        used = np.unique(at)
        span = int(used[-1] - used[0]) + 1
        if span <= length / 2 and beyond_chance(span / length):
            indices = f"index {used[0]}" if span == 1 else f"indices {used[0]} to {used[-1]}"
            places.append(f"{indices} of dimension {axis}")
        elif len(used) <= min(5, length / 4, len(marked) / 4):
            places.append(f"indices {', '.join(map(str, used))} of dimension {axis}")
    if len(shape) >= 2 and not places:
        (height, width), (y, x) = shape[-2:], positions[-2:]
        depth = int(np.minimum.reduce([y, x, height - 1 - y, width - 1 - x]).max()) + 1
        inside = max(height - 2 * depth, 0) * max(width - 2 * depth, 0)
        if beyond_chance(1 - inside / (height * width)):
            return f"on the border of the last two dimensions, {depth} deep"
    return "at " + " and ".join(places) if places else None


def lean_of(gaps: Gaps) -> tuple[float, str] | None:
    """The share of gaps that point the same way, and that way, if it is far beyond chance."""
    informative = gaps.informative
    signs = np.sign(informative.a - informative.b)
    ways = {
        ("higher", "lower"): signs,
        ("further from zero", "nearer zero"): signs * np.sign(informative.common),
    }
    leans = []
    for words, votes in ways.items():
        count, balance = np.count_nonzero(votes), float(votes.sum())
        if count >= FEW and abs(balance) > max(count / 2, 3.5 * math.sqrt(count)):
            leans.append(((1 + abs(balance) / count) / 2, words[balance < 0]))
    return max(leans, default=None)


def argmax_flips(gaps: Gaps) -> Flips | None:
    first, second = gaps.sides
    if not gaps.shape or gaps.shape[-1] < 2 or first.is_complex or len(gaps.clashes):
        return None
    a, b = (side.values.reshape(-1, gaps.shape[-1]) for side in (first, second))
    top_a, top_b = a.argmax(axis=1), b.argmax(axis=1)
    rows = np.flatnonzero(top_a != top_b)
    top_a, top_b = top_a[rows], top_b[rows]
    margins = [
        side[rows, own].astype(np.float64) - side[rows, other]
        for side, own, other in ((a, top_a, top_b), (b, top_b, top_a))
    ]
    return Flips(len(rows), len(a), float(np.max([each.max(initial=0.0) for each in margins])))


def _number(value: np.generic) -> float:
    return float(value) if isinstance(value, np.floating) else int(value.item())
