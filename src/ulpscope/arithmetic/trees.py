"""The order of a sum, as a tree, and how to reveal one from the outside.

`reveal` follows Xie et al., "Revealing Floating-Point Accumulation Orders in Software/Hardware
Implementations" (FPRev).
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from ulpscope.arithmetic.formats import Floats
from ulpscope.errors import InputError

T = TypeVar("T")

# Sums each row of a matrix. It is the code whose order is to be revealed.
RowSums = Callable[[Floats], Floats]

# A subtree is known by its size and by one of the terms in it.
_Subtree = tuple[int, int]

# So large that adding any count of ones changes nothing, and exact in TF32 and BF16 too.
_HUGE = 2.0**100


@dataclass(frozen=True)
class Tree:
    """Terms are numbered from 0, and additions carry on from `terms`.

    Each addition lists what it adds, all of it numbered earlier. The last one is the result.
    An addition of more than two things rounds only once, as a tensor-core step does.
    """

    terms: int
    additions: tuple[tuple[int, ...], ...]

    def evaluate(self, leaves: Iterable[T], add: Callable[[list[T]], T]) -> list[T]:
        """The value of every term and addition, by number."""
        values = list(leaves)
        for children in self.additions:
            values.append(add([values[child] for child in children]))
        return values

    @property
    def depth(self) -> int:
        """The most additions that any one term goes through."""
        return self.evaluate([0] * self.terms, lambda depths: 1 + max(depths))[-1]

    @property
    def widest(self) -> int:
        """The most things that one addition takes."""
        return max(map(len, self.additions), default=1)

    def encode(self) -> str:
        """Postfix text, as in "0 1 + 2 3 +3". Trees that add alike have the same text."""

        def join(parts: list[tuple[int, str]]) -> tuple[int, str]:
            operator = "+" if len(parts) == 2 else f"+{len(parts)}"
            return min(parts)[0], " ".join([*(text for _, text in sorted(parts)), operator])

        return self.evaluate(((term, str(term)) for term in range(self.terms)), join)[-1][1]


def decode(text: str, terms: int) -> Tree:
    """The tree of `terms` terms that `Tree.encode` wrote."""
    damaged = InputError(f"the recording's summation tree for {terms} terms is damaged")
    unused = {str(term) for term in range(terms)}
    widths = {"+": 2} | {f"+{width}": width for width in range(3, terms + 1)}
    stack: list[int] = []
    additions: list[tuple[int, ...]] = []
    for word in text.split():
        if word in unused:
            unused.remove(word)
            stack.append(int(word))
        elif word in widths and widths[word] <= len(stack):
            additions.append(tuple(stack[-widths[word] :]))
            stack[-widths[word] :] = [terms + len(additions) - 1]
        else:
            raise damaged
    if unused or len(stack) != 1:
        raise damaged
    return Tree(terms, tuple(additions))


def reveal(row_sums: RowSums, terms: int) -> Tree | None:
    """The tree by which `row_sums` adds `terms` numbers, or None if no fixed tree fits.

    In a row of ones with a huge +M at i and −M at j, ones are lost until the two cancel. So
    the count that is missing from the sum is the size of the least subtree that holds both.
    """
    children: dict[_Subtree, list[_Subtree]] = defaultdict(list)
    above_root = (terms + 1, 0)
    # Each group of terms is one or more whole children of its parent.
    pending = [(list(range(terms)), above_root)]
    while pending:
        groups, pending = pending, []
        # The middle term splits a chain in half, whichever way the chain runs.
        pivots = [group.pop(len(group) // 2) for group, _ in groups]
        pairs = [(p, term) for p, (group, _) in zip(pivots, groups, strict=True) for term in group]
        meeting_size = dict(zip(pairs, _lost_counts(row_sums, terms, pairs), strict=True))
        for pivot, (group, parent) in zip(pivots, groups, strict=True):
            by_size: dict[float, list[int]] = defaultdict(list)
            for term in group:
                by_size[meeting_size[pivot, term]].append(term)
            if siblings := by_size.pop(parent[0], None):
                pending.append((siblings, parent))
            subtree = (1, pivot)
            for size in sorted(by_size):
                if size != subtree[0] + len(by_size[size]):
                    return None
                larger = (int(size), pivot)
                children[larger].append(subtree)
                pending.append((by_size[size], larger))
                subtree = larger
            children[parent].append(subtree)
    if len(children.pop(above_root)) != 1:
        return None
    numbers = {(1, term): term for term in range(terms)}
    numbers |= {subtree: number for number, subtree in enumerate(sorted(children), terms)}
    additions = (tuple(numbers[child] for child in children[each]) for each in sorted(children))
    return decode(Tree(terms, tuple(additions)).encode(), terms)


def _lost_counts(row_sums: RowSums, terms: int, pairs: Sequence[tuple[int, int]]) -> list[float]:
    if not pairs:
        return []
    rows = np.ones((len(pairs), terms), np.float32)
    np.put_along_axis(rows, np.array(pairs), np.array([_HUGE, -_HUGE], np.float32), axis=1)
    return [terms - float(total) for total in row_sums(rows)]
