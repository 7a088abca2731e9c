"""Elementwise functions that give an element the same bits wherever it lies.

A CPU computes most elements with vector instructions, and those left over at the end of a
thread's share with scalar code. For SiLU, GELU and others the two round differently. A GPU runs
the same code for every element.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_VECTOR = 128  # a multiple of what any CPU's loop takes in one turn
_PIECE = 16384  # PyTorch shares no more elements than this between threads


def in_whole_vectors(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Call an elementwise function so that no element is left over for scalar code."""
    tensors = {place: each for place, each in enumerate(args) if isinstance(each, Tensor)}
    # A tensor without axes stands for a number, and takes the dtype of those that have some.
    spread = {place: each for place, each in tensors.items() if each.ndim} or tensors
    if not spread or not all(each.is_cpu and each.numel() for each in tensors.values()):
        return function(*args, **kwargs)
    operands = torch.broadcast_tensors(*spread.values())  # type: ignore[no-untyped-call]
    first = operands[0]
    pieces = []
    for parts in zip(*(torch.split(_padded(each), _PIECE) for each in operands), strict=True):
        given = dict(zip(spread, parts, strict=True))
        pieces.append(function(*(given.get(at, each) for at, each in enumerate(args)), **kwargs))
    joined = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
    # PyTorch keeps the input's memory layout, and a later `view` may count on that.
    output = torch.empty_like(first, dtype=joined.dtype)
    return output.copy_(joined[: first.numel()].view(first.shape))


def _padded(values: Tensor) -> Tensor:
    flat = values.reshape(-1)
    return torch.cat([flat, flat.new_ones(-len(flat) % _VECTOR)])
