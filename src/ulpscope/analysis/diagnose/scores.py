"""Verdicts and errors for lists of tensors, such as a layer's outputs."""

import math
from collections.abc import Iterable, Iterator
from itertools import chain, starmap
from typing import NamedTuple

import torch
from torch import Tensor

from ulpscope.analysis.compare.gaps import Gaps
from ulpscope.analysis.compare.rules import judge
from ulpscope.analysis.diff.gaps import without_masks
from ulpscope.analysis.measures import relative_l2
from ulpscope.analysis.runs.sampling import plain
from ulpscope.analysis.sides import as_side
from ulpscope.analysis.verdicts import Verdict, severity
from ulpscope.traces.values import Tensors, alike

_PART, _BLOCK = 2**18, 2**21  # elements


class Score(NamedTuple):
    verdict: Verdict = "identical"
    certain: bool = True
    cause: str | None = None


def score(first: Tensors, second: Tensors, *, against_float64: bool = False) -> Score:
    """The gravest among corresponding tensors."""
    if not alike(first, second):
        return Score("not-rounding")
    scores = [Score()]
    for a, b in chain.from_iterable(starmap(_in_blocks, _unequal(first, second))):
        if against_float64 and not (is_known := b.isfinite() | ~a.isfinite()).all():
            b = b.where(is_known, a.to(b.dtype))  # a NaN in our own reference is not the model's
        found = judge(Gaps(as_side(a, "a tensor"), as_side(b, "a tensor")))
        scores.append(Score(found.verdict, found.certain, found.cause))
    return max(scores, key=lambda each: (severity(each.verdict), each.certain))


def _in_blocks(a: Tensor, b: Tensor) -> Iterable[tuple[Tensor, Tensor]]:
    """Whole rows at a time. Judging takes many times a tensor's own memory."""
    if a.numel() <= _BLOCK or a.ndim < 2:
        return [(a, b)]
    a, b = a.flatten(0, -2), b.flatten(0, -2)
    count = min(-(-a.numel() // _BLOCK), len(a))
    return zip(a.tensor_split(count), b.tensor_split(count), strict=True)


def verdict_of(first: Tensors, second: Tensors) -> Verdict:
    return score(first, second).verdict


def error_of(values: Tensors, truth: Tensors) -> float:
    """The largest relative L2 error among corresponding tensors."""
    if not alike(values, truth):
        return float("inf")
    return max((_relative_l2(a, b) for a, b in _unequal(values, truth)), default=0.0)


def _relative_l2(values: Tensor, truth: Tensor) -> float:
    """In parts where that is safe, since float64 copies of a model's logits are large."""
    gap = size = 0.0
    for part, true in zip(*(torch.split(x.view(-1), _PART) for x in (values, truth)), strict=True):
        true = true.double()
        gap, size = math.hypot(gap, (part.double() - true).norm()), math.hypot(size, true.norm())
    is_usual = 1e-100 < gap < math.inf and 1e-100 < size < math.inf
    return gap / size if is_usual else relative_l2(values, truth)


def is_broken(values: Tensors, error: float) -> bool:
    """Whether they hold NaN or infinity. Minus infinity is a mask, if float64 has it too."""
    floats = [x.double() if x.element_size() == 1 else x for x in map(plain, values)]
    unusual = [x for x in floats if x.is_floating_point() and not x.sum().isfinite()]
    return any(
        (x.isnan() | x.isposinf()).any() or (error == float("inf") and x.isinf().any())
        for x in unusual
    )


def _unequal(first: Tensors, second: Tensors) -> Iterator[tuple[Tensor, Tensor]]:
    for a, b in zip(map(plain, first), map(plain, second), strict=True):
        if a.shape == b.shape and not torch.equal(a, b):
            yield without_masks(a, b)
