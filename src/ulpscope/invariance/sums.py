"""Sums that neither a batch nor padding can reorder, and the operations that are built on them.

Terms are joined by halves: of eight, ((0+4)+(2+6)) + ((1+5)+(3+7)). Which terms meet depends only
on how far apart they are. So zeros before or after them, which is what masked padding becomes,
change no bit. Each step is an elementwise addition, which every device rounds alike.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ulpscope.invariance.pointwise import in_whole_vectors

Axes = Sequence[int] | None

# How many products are held at once: what fits a CPU's cache, or keeps a GPU busy.
_CPU_PRODUCTS = 2**19
_GPU_PRODUCTS = 2**26


def widened(values: Tensor) -> Tensor:
    """Half precision is added up in float32, as PyTorch's own kernels do."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def by_halves(terms: Tensor, axis: int) -> Tensor:
    """The sum along an axis, which is kept with length 1. It overwrites `terms`."""
    count = terms.shape[axis]
    while count > 1:
        half = 1 << (count - 1).bit_length() - 1  # the largest power of two below the count
        terms.narrow(axis, 0, count - half).add_(terms.narrow(axis, half, count - half))
        count = half
    return terms.narrow(axis, 0, 1) + 0.0  # a padded zero would turn -0 into +0, so always do


def total(
    input: Tensor, dim: Axes = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    input = input.to(dtype or input.dtype)
    return _finished(_sum(input, dim), input, dim, keepdim)


def mean(
    input: Tensor, dim: Axes = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    input = input.to(dtype or input.dtype)
    return _finished(_sum(input, dim) / _count(input, dim), input, dim, keepdim)


def variance_and_mean(
    input: Tensor, dim: Axes = None, *, correction: float | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    count = _count(input, dim)
    centre = _sum(input, dim) / count
    gaps = widened(input) - centre
    freedom = max(0, count - (1 if correction is None else correction))
    variance = _sum(gaps * gaps, dim) / freedom
    return _finished(variance, input, dim, keepdim), _finished(centre, input, dim, keepdim)


def variance(
    input: Tensor, dim: Axes = None, *, correction: float | None = None, keepdim: bool = False
) -> Tensor:
    return variance_and_mean(input, dim, correction=correction, keepdim=keepdim)[0]


def deviation(
    input: Tensor, dim: Axes = None, *, correction: float | None = None, keepdim: bool = False
) -> Tensor:
    squared = variance(widened(input), dim, correction=correction, keepdim=keepdim)
    return in_whole_vectors(torch.sqrt, squared).to(input.dtype)


def vector_norm(
    input: Tensor,
    ord: float = 2,
    dim: Axes = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor | None:
    if ord not in (1, 2):
        return None
    input = input.to(dtype or input.dtype)
    sizes = widened(input).abs()
    norm = in_whole_vectors(torch.sqrt, _sum(sizes * sizes, dim)) if ord == 2 else _sum(sizes, dim)
    return _finished(norm, input, dim, keepdim)


def softmax(input: Tensor, dim: int, half_to_float: bool = False) -> Tensor:
    powers = in_whole_vectors(torch.exp, _below_peak(input, dim))
    shares = powers / _sum(powers, [dim])
    return shares.to(shares.dtype if half_to_float else input.dtype).contiguous()


def safe_softmax(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """Attention's softmax, in which a row that is masked throughout gives zeros."""
    input = input.to(dtype or input.dtype)
    return softmax(input, dim).masked_fill_(input.amax(dim, keepdim=True) == -math.inf, 0)


def log_softmax(input: Tensor, dim: int, half_to_float: bool = False) -> Tensor:
    shifted = _below_peak(input, dim)
    powers = in_whole_vectors(torch.exp, shifted)
    logs = shifted - in_whole_vectors(torch.log, _sum(powers, [dim]))
    return logs.to(logs.dtype if half_to_float else input.dtype).contiguous()


def log_sum_exp(input: Tensor, dim: Sequence[int], keepdim: bool = False) -> Tensor:
    peak = widened(input).amax(list(dim), keepdim=True).nan_to_num(math.nan, 0, 0)
    powers = in_whole_vectors(torch.exp, widened(input) - peak)
    return _finished(in_whole_vectors(torch.log, _sum(powers, dim)) + peak, input, dim, keepdim)


def batched_product(left: Tensor, right: Tensor) -> Tensor:
    """`bmm`, in float32 or wider. In attention, padding changes the length of these sums."""
    (count, rows, depth), columns = left.shape, right.shape[2]
    room = _CPU_PRODUCTS if left.is_cpu else _GPU_PRODUCTS
    rows_at_once = max(1, room // (depth * columns))
    matrices_at_once = max(1, rows_at_once // rows)
    # With the summed axis first, each step adds one stretch of memory to another.
    lefts = widened(left).permute(2, 0, 1).contiguous()[..., None]
    rights = widened(right).permute(1, 0, 2).contiguous()[:, :, None]
    output = lefts.new_empty(count, rows, columns)
    for first in range(0, count, matrices_at_once):
        matrices = slice(first, first + matrices_at_once)
        for top in range(0, rows, rows_at_once):
            band = slice(top, top + rows_at_once)
            products = lefts[:, matrices, band] * rights[:, matrices]
            output[matrices, band] = by_halves(products, 0)[0]
    return output


def _below_peak(input: Tensor, axis: int) -> Tensor:
    return widened(input) - input.amax(axis, keepdim=True)


def _axes(input: Tensor, dim: Axes) -> list[int]:
    every = range(input.ndim)
    return sorted(every[axis] for axis in dim) if dim and input.ndim else list(every)


def _count(input: Tensor, dim: Axes) -> int:
    return math.prod(input.shape[axis] for axis in _axes(input, dim))


def _sum(input: Tensor, dim: Axes) -> Tensor:
    terms = input.to(torch.promote_types(input.dtype, torch.float32), copy=True)
    for axis in _axes(input, dim):  # one by one, since any of them may be the padded one
        terms = by_halves(terms, axis)
    return terms


def _finished(sums: Tensor, input: Tensor, dim: Axes, keepdim: bool) -> Tensor:
    return (sums if keepdim else sums.squeeze(_axes(input, dim))).to(input.dtype).contiguous()
