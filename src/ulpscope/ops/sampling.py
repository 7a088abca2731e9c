"""`multinomial`, as in PyTorch's `MultinomialKernel.cu`, `ScanUtils.cuh` and `SortUtils.cuh`."""

import math
from functools import reduce
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ulpscope.arithmetic import philox
from ulpscope.arithmetic.lanes import WARP, by_warps
from ulpscope.ops.draws import Card, as_draw, drawn_like, exponential, take_words
from ulpscope.ops.tensors import shared_dtype
from ulpscope.traces.calls import Match

_MULTINOMIAL = torch.ops.aten.multinomial.default
_BLOCK = 128  # threads in a block; each row gets a whole number of blocks
_ROWS_AT_ONCE = 65_535
_RUN_BYTES = 60  # how much of a single row each thread takes
_SHORT_SORT = 32  # values; a longer sort keeps equal ones in their order


def _read(
    weights: Tensor, count: int, replacement: bool = False, generator: Any = None
) -> Match | None:
    if generator or not shared_dtype(weights) or not (weights.ndim and weights.numel()):
        return None
    options, uses_totals = weights.shape[-1], replacement and count > 1

    def draw(card: Card) -> Tensor:
        # PyTorch checks the arguments.
        shape = _MULTINOMIAL(weights, count, replacement, generator=torch.Generator()).shape
        if uses_totals:
            return _by_running_totals(weights.reshape(-1, options), count).reshape(shape)
        # Each option waits for a random time, shorter if it weighs more, and the quickest win.
        speeds = weights / drawn_like(weights, exponential(card, weights))
        return _quickest(speeds.reshape(-1, options), count).reshape(shape)

    # If a single row needs several blocks, the order of adding depends on which is ready first.
    # Deterministic mode has another scan for a single row.
    is_proved = not (uses_totals and weights.numel() == options) or (
        weights.nbytes <= _BLOCK * _RUN_BYTES and not torch.are_deterministic_algorithms_enabled()
    )
    is_proved &= not weights.signbit().any()  # a GPU may rank −0 below +0
    return as_draw(_MULTINOMIAL, (weights,), draw, is_proved)


def _quickest(speeds: Tensor, count: int) -> Tensor:
    """What `topk` picks on a GPU. In half precision many speeds are equal, so ties matter."""
    best, picked = (each[:, :count] for each in speeds.sort(descending=True, stable=True))
    if count > _SHORT_SORT:
        return picked.contiguous()
    # The kernel gathers the winners from left to right, except that those tied for last go last.
    gathered = (picked + speeds.shape[1] * (best == best[:, -1:])).argsort()
    return picked.gather(1, gathered.gather(1, _bitonic_order(best.gather(1, gathered))))


def _bitonic_order(values: Tensor) -> Tensor:
    """Batcher's network, from the largest down. It does not keep equal values in order."""
    padded = functional.pad(values, (0, _SHORT_SORT - values.shape[1]), value=-math.inf)
    order, threads = torch.arange(_SHORT_SORT).repeat(len(values), 1), torch.arange(WARP // 2)
    for level in range(_SHORT_SORT.bit_length() - 1):
        is_rising = threads & 2**level != 0
        for distance in (2**each for each in range(level, -1, -1)):
            places = 2 * threads - threads % distance
            left, right = order[:, places], order[:, places + distance]
            swaps = (padded.gather(1, left) > padded.gather(1, right)) == is_rising
            order[:, places] = right.where(swaps, left)
            order[:, places + distance] = left.where(swaps, right)
    return order[:, : values.shape[1]]


def _by_running_totals(rows: Tensor, count: int) -> Tensor:
    """Each draw picks the option at which the running total of the shares first reaches it."""
    threads, at_once = math.ceil(count / _BLOCK) * _BLOCK, min(len(rows), _ROWS_AT_ONCE)
    words = take_words(math.ceil(len(rows) / at_once), at_once * threads)[..., 0]
    used = words.reshape(-1, threads)[: len(rows), :count]
    draws = torch.from_numpy(philox.uniform(used)).contiguous()
    shares = rows / _row_sums(rows)
    totals = (_totals_of_one_row if len(rows) == 1 else _totals_of_rows)(shares)
    reached = torch.searchsorted(totals[:, : rows.shape[1]].contiguous(), draws.to(rows.dtype))
    # Rounding can lead past the end, or to an option with no share. The GPU then steps back.
    last_with_a_share = (torch.arange(rows.shape[1]) * (shares > 0)).cummax(1).values
    return last_with_a_share.gather(1, reached.clamp(max=rows.shape[1] - 1))


def _in_groups(rows: Tensor, size: int) -> Tensor:
    return functional.pad(rows, (0, -rows.shape[1] % size)).reshape(len(rows), -1, size)


def _row_sums(rows: Tensor) -> Tensor:
    """Threads take the values in turn. Each warp adds its own by halves, and then the warps do."""
    warps = min(WARP, 1 << ((rows.shape[1] - 1) // WARP).bit_length())
    of_threads: Any = reduce(torch.add, _in_groups(rows, warps * WARP).unbind(1))
    return torch.as_tensor(by_warps(of_threads))[:, None]


def _totals_of_rows(rows: Tensor) -> Tensor:
    """Sklansky's scan of one stretch after another. Wider and fewer rows have longer stretches."""
    height, width = ((size - 1).bit_length() for size in rows.shape)
    # PyTorch works this out in unsigned integers, so very many short rows get the longest too.
    levels = 1 + min(max(4, (9 + width - height) % 2**32 // 2), 9)
    levels = min(levels, width)  # one stretch then holds the whole row
    stretches, carried = [], rows.new_zeros(len(rows))
    for values in _in_groups(rows, 2**levels).unbind(1):
        totals = values.clone(memory_format=torch.contiguous_format)
        totals[:, 0] += carried
        for level in range(levels):
            earlier, later = totals.view(len(rows), -1, 2, 2**level).unbind(2)
            later += earlier[..., -1:]
        stretches.append(totals)
        carried = totals[:, -1]
    return torch.cat(stretches, 1)


def _totals_of_one_row(row: Tensor) -> Tensor:
    """The CUB library's scan. Each thread adds its run to the total of all the threads before."""
    length = _RUN_BYTES // row.itemsize
    runs = _in_groups(row, WARP * length).view(-1, WARP, length).unbind(2)
    in_warp = reduce(torch.add, runs)
    for level in range(WARP.bit_length() - 1):
        in_warp = in_warp + functional.pad(in_warp, (2**level, -(2**level)))
    earlier_warps = torch.stack([*accumulate(in_warp[:-1, -1:], initial=row.new_zeros(1))])
    _, *totals = accumulate(runs, initial=earlier_warps + functional.pad(in_warp, (1, -1)))
    return torch.stack(totals, 2).view(1, -1)


READERS = {_MULTINOMIAL: _read}
