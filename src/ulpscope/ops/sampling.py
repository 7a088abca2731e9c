"""`multinomial`, which a GPU makes out of other draws."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ulpscope.arithmetic import philox
from ulpscope.ops.draws import take_words
from ulpscope.ops.tensors import shared_dtype
from ulpscope.torch_internals import unseen_by_modes
from ulpscope.traces.capture import note_guess
from ulpscope.traces.gpu_generator import gpu_generator

_BLOCK = 128  # threads, of which each row has a whole number of blocks
_TOTALS_STEPS = 8  # that a running total may be off by, when it is added up as a tree


def _multinomial(
    weights: Tensor, count: int, replacement: bool = False, generator: Any = None
) -> Tensor:
    with unseen_by_modes():  # PyTorch checks the arguments
        is_emulated = not generator and shared_dtype(weights)
        own = torch.Generator() if is_emulated else generator
        on_cpu = torch.multinomial(weights, count, replacement, generator=own)
    if not is_emulated:
        note_guess("multinomial")
        gpu_generator().is_known &= bool(generator)
        return on_cpu
    if replacement and count > 1:
        return _by_running_totals(weights, count).view(on_cpu.shape)
    # Each option waits for a random time that is shorter if it weighs more, and the quickest win.
    speeds = weights / torch.empty_like(weights).exponential_()
    return speeds.argmax(-1, keepdim=True) if count == 1 else speeds.topk(count).indices


def _by_running_totals(weights: Tensor, count: int) -> Tensor:
    """The order in which a GPU adds these totals is not known. It matters only next to one."""
    shares = (weights.float() / weights.float().sum(-1, keepdim=True)).view(-1, weights.shape[-1])
    threads = math.ceil(count / _BLOCK) * _BLOCK
    words = take_words(1, len(shares) * threads).reshape(len(shares), threads, -1)
    draws = torch.from_numpy(philox.uniform(words[:, :count, 0]).astype(np.float64))
    doubt = _TOTALS_STEPS * torch.finfo(weights.dtype).eps
    with unseen_by_modes():
        totals = shares.double().cumsum(-1)
        totals = totals / totals[:, -1:]
        least, picked, most = (
            torch.searchsorted(totals, draws * x) for x in (1 - doubt, 1, 1 + doubt)
        )
        is_sure = torch.equal(least, most)
    if not (is_sure and gpu_generator().is_known):
        note_guess("multinomial")
    return picked


ROUTES = {torch.ops.aten.multinomial.default: _multinomial}
