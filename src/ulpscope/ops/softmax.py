"""Softmax and log-softmax, and their gradients. The kernels differ only in how they add."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ulpscope.arithmetic import lanes
from ulpscope.arithmetic.array_operations import fma
from ulpscope.arithmetic.formats import Floats
from ulpscope.arithmetic.functions import exp, log
from ulpscope.ops.rule import by_rule, filled, rounded
from ulpscope.ops.tensors import shared_dtype, to_array
from ulpscope.text import counted
from ulpscope.torch_internals import LOG_SOFTMAX_GRADIENT, SOFTMAX_GRADIENT
from ulpscope.traces.calls import Match, Outputs

aten = torch.ops.aten
_BLOCK = 1024  # threads
_SHARED_BYTES = 48 * 1024 - 128  # what a block may hold of its row


def _adder(
    length: int, inner: int, itemsize: int, offset: int, widens: bool
) -> tuple[int, Callable[[Floats], Floats]]:
    """How many threads share a row, and their sum. `inner` values lie between a row's terms."""
    vector, threads = 16 // itemsize, lanes.WARP
    if inner > 1:
        is_shared = inner <= 64 and length >= 64
        threads = 1 << min(_BLOCK // inner, length).bit_length() - 1 if is_shared else 1
    if inner > 1 or length <= (1024 if widens else 2048):
        return threads, lambda rows: lanes.by_halves(lanes.lane_totals(rows, threads))
    if length <= 9 * _BLOCK and not widens:  # the row fits in registers
        return _BLOCK, lambda rows: lanes.by_warps(lanes.lane_totals(rows, _BLOCK))
    is_held = length * itemsize < _SHARED_BYTES and length % vector == offset % vector == 0

    def add_row(row: Floats, unaligned: int) -> Floats:
        """Terms go singly up to an aligned place, then in vectors, and then singly again."""
        totals, start = np.zeros(_BLOCK, np.float32), -unaligned % _BLOCK
        totals[unaligned : unaligned + start] = row[:start]
        end = length if is_held else length - (length - start) % (vector * _BLOCK)
        lanes.add_to_lanes(totals, row[start:end], vector)
        return lanes.by_warps(lanes.add_to_lanes(totals, row[end:]))

    return _BLOCK, lambda rows: np.array(
        [add_row(row, (offset + i * length) % vector) for i, (row,) in enumerate(rows)]
    )[:, None]


def _read(name: str, input: Tensor, axis: int, widens: bool = False) -> Match | None:
    """With `widens`, the input is float16 and the output float32."""
    if not shared_dtype(input) or not -input.ndim <= axis < input.ndim:
        return None
    length, inner = input.shape[axis], math.prod(input.shape[axis % input.ndim + 1 :])
    offset = int(input.storage_offset()) if input.is_contiguous() else 0
    threads, add = _adder(length, inner, input.itemsize, offset, widens)

    def emulated() -> Tensor:
        rows = to_array(input).reshape(-1, length, inner).mT
        shifted = rows - rows.max(-1, keepdims=True)
        powers = exp(shifted)
        totals = add(powers)[..., None]
        values = shifted - log(totals) if name == "log_softmax" else powers / totals
        output = input.new_empty(input.shape, dtype=torch.float32 if widens else None)
        return filled(output, values.mT)

    def run(operands: Any) -> Outputs:
        (x,) = operands  # the CPU has no kernel that widens, and float64 must stay so
        return (getattr(x, name)(axis, torch.promote_types(x.dtype, torch.float32)),)

    rule = f"CUDA's exp, added up in {counted(threads, 'lane')}"
    return by_rule(name, rule, (input,), emulated, run=run if widens else None)


def _read_gradient(
    operation: Any, grad: Tensor, output: Tensor, axis: int, dtype: torch.dtype
) -> Match | None:
    is_alike = shared_dtype(grad, output) and (grad.shape, grad.dtype) == (output.shape, dtype)
    if not is_alike or not -grad.ndim <= axis < grad.ndim:
        return None
    length, inner = grad.shape[axis], math.prod(grad.shape[axis % grad.ndim + 1 :])
    is_log = operation is LOG_SOFTMAX_GRADIENT
    threads, add = _adder(min(length, _BLOCK) if inner == 1 else length, inner, 4, 0, False)

    def emulated() -> Tensor:
        terms, values = (to_array(x).reshape(-1, length, inner).mT for x in (grad, output))
        terms, shares = (terms, exp(values)) if is_log else (rounded(terms * values, dtype), values)
        return filled(grad.new_empty(grad.shape), fma(-shares, add(terms)[..., None], terms).mT)

    # A longer row is added in an order that is not known. But after a cross-entropy it has only one
    # term, and two add alike in any order.
    is_proved = inner > 1 or length <= _BLOCK or bool(grad.count_nonzero(axis).max() <= 2)
    name = "log_softmax_backward" if is_log else "softmax_backward"
    rule = f"added up in {counted(threads, 'lane')}"
    return by_rule(name, rule, (grad, output), emulated, is_proved=is_proved)


def _read_widening(
    name: str, input: Tensor, axis: int, dtype: torch.dtype | None = None
) -> Match | None:
    """The CPU converts the input first. CUDA has a kernel that does both."""
    widens = (input.dtype, dtype) == (torch.float16, torch.float32)
    return _read(name, input, axis, widens) if widens else None


READERS = {
    aten._softmax.default: partial(_read, "softmax"),
    aten._log_softmax.default: partial(_read, "log_softmax"),
    **{each: partial(_read_gradient, each) for each in (SOFTMAX_GRADIENT, LOG_SOFTMAX_GRADIENT)},
    aten.softmax.int: partial(_read_widening, "softmax"),
    aten.log_softmax.int: partial(_read_widening, "log_softmax"),
}
