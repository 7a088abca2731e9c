"""Verdicts and errors for lists of tensors, such as a layer's outputs."""

import torch
from torch import Tensor

from ulpscope.analysis.compare.gaps import Gaps
from ulpscope.analysis.compare.rules import judge
from ulpscope.analysis.compare.sides import as_side
from ulpscope.analysis.measures import relative_l2
from ulpscope.analysis.verdicts import Verdict, severity
from ulpscope.traces.values import Tensors, alike


def verdict_of(first: Tensors, second: Tensors) -> Verdict:
    """The gravest verdict among corresponding tensors."""
    if not alike(first, second):
        return "not-rounding"
    verdicts: list[Verdict] = ["identical"]
    for a, b in zip(first, second, strict=True):
        if a.numel() and not _equal(a, b):
            verdicts.append(judge(Gaps(as_side(a, "a tensor"), as_side(b, "a tensor"))).verdict)
    return max(verdicts, key=severity)


def error_of(values: Tensors, truth: Tensors) -> float:
    """The largest relative L2 error among corresponding tensors."""
    if not alike(values, truth):
        return float("inf")
    errors = [0.0]
    for pair in zip(values, truth, strict=True):
        if not _equal(*pair):
            errors.append(relative_l2(*(as_side(each, "a tensor").values for each in pair)))
    return max(errors)


def _equal(a: Tensor, b: Tensor) -> bool:
    return a.layout == b.layout == torch.strided and not a.is_quantized and torch.equal(a, b)
