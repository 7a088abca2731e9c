"""Sums, means, lengths and average pooling."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ulpscope.arithmetic.formats import Floats
from ulpscope.arithmetic.reduction import Axis, row_sums, sharing_of
from ulpscope.ops import reduce
from ulpscope.ops.rule import by_rule, filled, rounded
from ulpscope.ops.tensors import DTYPE_NAMES, is_channels_last, shared_dtype, to_array
from ulpscope.traces.calls import Match, Outputs

aten = torch.ops.aten
_IN_ORDER = "each window added in order"


def _read_reduction(
    name: str, input: Tensor, axes: list[int] | None = None, keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> Match | None:  # fmt: skip
    if name == "sum" and (short := reduce.read_short_sum(input, axes, keepdim, dtype)):
        return short
    rank, result_dtype, is_length = input.ndim, dtype or input.dtype, name == "vector_norm"
    if not shared_dtype(input) or result_dtype not in DTYPE_NAMES:
        return None
    chosen = {axis % rank for axis in axes or range(rank) if -rank <= axis < rank}
    if len(chosen) != len(axes or range(rank)):
        return None
    if result_dtype not in (input.dtype, torch.float32):
        input = input.to(result_dtype)
    sizes, strides, offset = input.shape, input.stride(), int(input.storage_offset())
    # Each list starts with the axis that the kernel walks fastest.
    summed = sorted((axis for axis in chosen if sizes[axis] > 1), key=strides.__getitem__)
    kept = [axis for axis in reversed(range(rank)) if axis not in chosen and sizes[axis] > 1]
    summed_axes, kept_axes = ([Axis(sizes[i], strides[i]) for i in each] for each in (summed, kept))
    sharing = sharing_of(summed_axes or [Axis(1, 1)], kept_axes, offset, input.itemsize)
    order = [*(axis for axis in range(rank) if sizes[axis] == 1), *kept[::-1], *summed[::-1]]
    shape = [
        1 if i in chosen else size for i, size in enumerate(sizes) if keepdim or i not in chosen
    ]

    def emulated() -> Tensor:
        rows = to_array(input).transpose(order).reshape(math.prod(shape), -1)
        if sharing.vector and any(
            each % sharing.vector for each in (offset, *(a.stride for a in kept_axes))
        ):
            starts = np.array([offset])
            for size, stride in reversed(kept_axes):
                starts = np.add.outer(starts, np.arange(size) * stride).ravel()
            totals = np.empty(len(rows), np.float32)
            for unaligned in np.unique(starts % sharing.vector):
                alike = starts % sharing.vector == unaligned
                totals[alike] = row_sums(rows[alike], sharing, unaligned, of_squares=is_length)
        else:
            totals = row_sums(rows, sharing, of_squares=is_length)
        totals = np.sqrt(totals) if is_length else totals
        if name == "mean":
            totals = totals * (np.float32(len(rows)) / np.float32(rows.size))
        return filled(input.new_empty(shape, dtype=result_dtype), totals)

    def run(operands: Any) -> Outputs:
        (x,) = operands  # in float64, it must stay so
        return (getattr(x, name)(axes, keepdim, dtype=None if x.itemsize == 8 else dtype),)

    # PyTorch cuts an input of 2 GB into parts, and orders overlapping axes by other means.
    span = sum(size * stride for size, stride in (*summed_axes, *kept_axes)) * input.itemsize
    distinct = {axis.stride for axis in summed_axes} - {0}
    is_proved = span < 2**31 and (len(summed) < 2 or len(distinct) == len(summed))
    return by_rule(
        name, str(sharing), (input,), emulated, is_proved=is_proved, run=run if dtype else None
    )


def _read_length(
    input: Tensor, order: float = 2, axes: list[int] | None = None, keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> Match | None:  # fmt: skip
    if order != 2 or dtype or input.dtype != torch.float32:
        return None
    return _read_reduction("vector_norm", input, axes, keepdim)


def steps_into(windows: Any, size: int) -> list[Any]:
    """For each step into the windows, the index that each has reached, or `size` if it has none.

    `windows` holds their starts and their ends along one axis.
    """
    starts, ends = windows
    places = (starts + step for step in range(np.max(ends - starts)))
    return [np.where((at >= 0) & (at < np.minimum(ends, size)), at, size) for at in places]


def _window_sums(x: Floats, rows: Any, columns: Any) -> Floats:
    height, width = x.shape[-2:]
    x = np.pad(x, [*[(0, 0)] * (x.ndim - 2), (0, 1), (0, 1)])  # a step outside adds these zeros
    totals = np.zeros((*x.shape[:-2], len(rows[0]), len(columns[0])), np.float32)
    for down in steps_into(rows, height):
        lines = x.take(down, -2)
        for across in steps_into(columns, width):
            totals += lines.take(across, -1)
    return totals


def _pooling(
    operation: Any, input: Tensor, options: Any, average: Callable[[Tensor], Floats]
) -> Match | None:
    def emulated() -> Tensor:
        output = operation(input, *options)  # for its shape and layout, and PyTorch's own checks
        return filled(output, average(output))

    if not shared_dtype(input):
        return None
    name = operation.overloadpacket.__name__.lstrip("_")
    return by_rule(name, _IN_ORDER, (input,), emulated)


def pooling_windows(input: Tensor, output: Tensor, options: Any) -> tuple[Any, Any, Floats]:
    """The starts and ends of `avg_pool2d`'s windows down and across, and each one's divisor."""
    defaults: Any = [], [0], False, True, None
    kernel, stride, padding, _, counts_padding, divisor = options + defaults[len(options) - 1 :]
    windows, lengths = [], []
    for axis in (-2, -1):
        size, step, pad = ((2 * [*each])[axis] for each in (kernel, stride or kernel, padding))
        starts = np.arange(output.shape[axis]) * step - pad
        ends = np.minimum(starts + size, input.shape[axis] + pad)
        inside = np.minimum(ends, input.shape[axis]) - np.maximum(starts, 0)
        windows.append((starts, ends))
        lengths.append(ends - starts if counts_padding else inside)
    return windows[0], windows[1], np.asarray(divisor or np.outer(*lengths), np.float32)


def _read_average_pool(input: Tensor, *options: Any) -> Match | None:
    def average(output: Tensor) -> Floats:
        rows, columns, counts = pooling_windows(input, output, options)
        return _window_sums(to_array(input), rows, columns) / counts

    return _pooling(aten.avg_pool2d.default, input, options, average)


def _read_adaptive_pool(input: Tensor, size: list[int]) -> Match | None:
    def average(output: Tensor) -> Floats:
        windows = []
        for axis in (-2, -1):
            edges = np.arange(size[axis] + 1) * input.shape[axis]
            windows.append((edges[:-1] // size[axis], -(-edges[1:] // size[axis])))
        heights, widths = ((ends - starts).astype(np.float32) for starts, ends in windows)
        totals = _window_sums(to_array(input), windows[0], windows[1])
        if input.ndim == 4 and is_channels_last(
            input
        ):  # this kernel holds 1/n in the tensor's dtype
            return totals * rounded(1 / np.outer(heights, widths), input.dtype)
        return np.asarray(totals / heights[:, None] / widths)

    if not all(size):
        return None
    return _pooling(aten._adaptive_avg_pool2d.default, input, (size,), average)


READERS = {
    aten.sum.default: partial(_read_reduction, "sum"),
    aten.sum.dim_IntList: partial(_read_reduction, "sum"),
    aten.mean.default: partial(_read_reduction, "mean"),
    aten.mean.dim: partial(_read_reduction, "mean"),
    aten.linalg_vector_norm.default: _read_length,
    aten.avg_pool2d.default: _read_average_pool,
    aten._adaptive_avg_pool2d.default: _read_adaptive_pool,
}
