"""`multinomial`, which a GPU makes out of other draws."""

import math
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ulpscope.arithmetic import philox
from ulpscope.arithmetic.lanes import WARP, by_warps
from ulpscope.ops.draws import take_words
from ulpscope.ops.tensors import shared_dtype
from ulpscope.torch_internals import unseen_by_modes
from ulpscope.traces.capture import note_guess
from ulpscope.traces.gpu_generator import gpu_generator

_BLOCK = 128  # threads, of which each row has a whole number of blocks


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
    """Each draw picks the option at which the running total of the shares first reaches it."""
    with unseen_by_modes():
        rows = weights.detach().reshape(-1, weights.shape[-1])
        threads = math.ceil(count / _BLOCK) * _BLOCK
        words = take_words(1, len(rows) * threads).reshape(len(rows), threads, -1)
        draws = torch.from_numpy(philox.uniform(words[:, :count, 0])).contiguous()
        shares = rows / _row_sums(rows)
        reached = torch.searchsorted(_running_totals(shares), draws.to(rows.dtype))
        # Rounding can lead past the end, or to an option with no share. The GPU then steps back.
        last_with_a_share = (torch.arange(rows.shape[1]) * (shares > 0)).cummax(1).values
        picked = last_with_a_share.gather(1, reached.clamp(max=rows.shape[1] - 1))
        is_sure = _holds_in_any_order(picked, rows, draws)
    if not (is_sure and gpu_generator().is_known):
        note_guess("multinomial")
    return picked


def _holds_in_any_order(picked: Tensor, rows: Tensor, draws: Tensor) -> bool:
    """Few calls have tested the order below, and a single row takes another, so none is trusted.

    Each option adds one rounding to the sum and one to the totals, of half a step at most.
    """
    doubt = rows.shape[1] * torch.finfo(rows.dtype).eps
    totals = rows.double().cumsum(1)
    totals = (totals / totals[:, -1:]).contiguous()
    ends = (torch.searchsorted(totals, draws.double() + shift) for shift in (-doubt, doubt))
    return all(torch.equal(picked, end) for end in ends)


def _in_groups(rows: Tensor, size: int) -> Tensor:
    return functional.pad(rows, (0, -rows.shape[1] % size)).reshape(len(rows), -1, size)


def _row_sums(rows: Tensor) -> Tensor:
    """Threads take the values in turn. Each warp adds its own by halves, and then the warps do."""
    warps = min(WARP, 1 << ((rows.shape[1] - 1) // WARP).bit_length())
    of_threads: Any = reduce(torch.add, _in_groups(rows, warps * WARP).unbind(1))
    return torch.as_tensor(by_warps(of_threads))[:, None]


def _running_totals(rows: Tensor) -> Tensor:
    """Sklansky's scan of one stretch after another, as in PyTorch 2.13's `ScanUtils.cuh`."""
    height, width = ((size - 1).bit_length() for size in rows.shape)
    levels = 1 + min(max(4, (9 + width - height) // 2), 9)
    stretches, carried = [], rows.new_zeros(len(rows))
    for values in _in_groups(rows, 2**levels).unbind(1):
        totals = values.clone(memory_format=torch.contiguous_format)
        totals[:, 0] += carried
        for level in range(levels):
            earlier, later = totals.view(len(rows), -1, 2, 2**level).unbind(2)
            later += earlier[..., -1:]
        stretches.append(totals)
        carried = totals[:, -1]
    return torch.cat(stretches, 1)[:, : rows.shape[1]].contiguous()


ROUTES = {torch.ops.aten.multinomial.default: _multinomial}
