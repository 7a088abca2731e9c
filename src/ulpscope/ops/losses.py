"""Mean squared error, and the negative log likelihood that ends a cross-entropy."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ulpscope.arithmetic import lanes
from ulpscope.ops.rule import by_rule, filled, rounded
from ulpscope.ops.tensors import are_plain, shared_dtype, to_array
from ulpscope.traces.calls import Match

aten = torch.ops.aten
_NONE, _MEAN, _SUM = range(3)  # PyTorch's numbers for `reduction`
_ROWS_PER_THREAD, _MOST_THREADS = 16, 1024


def _squared_error(input: Tensor, target: Tensor, reduction: int = _MEAN) -> Any:
    if not shared_dtype(input, target):
        return NotImplemented
    gaps = input - target
    squares = gaps * gaps
    return (
        squares if reduction == _NONE else squares.mean() if reduction == _MEAN else squares.sum()
    )


def _squared_error_slope(grad: Tensor, input: Tensor, target: Tensor, reduction: int) -> Any:
    if not shared_dtype(grad, input, target):
        return NotImplemented
    factor = input.new_full((), 2 / input.numel() if reduction == _MEAN else 2)
    return (factor * (input - target) * grad).contiguous()


def _is_batch(input: Tensor, target: Tensor, weight: Tensor | None) -> bool:
    return bool(shared_dtype(input, weight)) and input.ndim == 2 and are_plain(input, target)


def _picks(target: Tensor, weight: Tensor | None, ignored: int) -> tuple[Any, Any, Any]:
    """The rows that count, and each one's class and weight."""
    rows = np.flatnonzero((target != ignored).numpy())
    classes = target.long().numpy(force=True)[rows] if len(rows) else rows
    return rows, classes, np.float32(1) if weight is None else to_array(weight)[classes]


def _read_likelihood(
    input: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int
) -> Match | None:
    if not _is_batch(input, target, weight):
        return None
    threads = 1 << round(math.log2(len(input) // _ROWS_PER_THREAD or 1))
    threads = min(max(threads, lanes.WARP), _MOST_THREADS)

    def emulated() -> tuple[Tensor, Tensor]:
        # PyTorch checks the arguments.
        loss, total_weight = aten.nll_loss_forward(input, target, weight, reduction, ignored)
        rows, classes, picked = _picks(target, weight, ignored)
        terms, weights = np.zeros((2, len(input)), np.float32)
        terms[rows], weights[rows] = -to_array(input)[rows, classes], picked
        if input.itemsize == 2 or reduction == _NONE:
            terms, factors = rounded(terms * weights, input.dtype), None
        else:
            factors = weights
        if reduction == _NONE:
            return filled(loss, terms), total_weight.zero_()
        total = lanes.by_halves(lanes.lane_totals(terms, threads, factors=factors))
        divisor = lanes.by_halves(lanes.lane_totals(weights, threads))
        value = total / divisor if reduction == _MEAN else total
        return filled(loss, value), filled(total_weight, divisor)

    rule = f"added in {threads:,} threads"
    return by_rule("nll_loss", rule, (input, target, weight), emulated)


def _read_likelihood_slope(
    grad: Tensor, input: Tensor, target: Tensor, weight: Tensor | None, reduction: int,
    ignored: int, total_weight: Tensor,
) -> Match | None:  # fmt: skip
    if not (_is_batch(input, target, weight) and shared_dtype(grad, input, total_weight)):
        return None

    def emulated() -> Tensor:
        output = aten.nll_loss_backward(
            grad, input, target, weight, reduction, ignored, total_weight
        )
        values = np.zeros(input.shape, np.float32)
        rows, classes, weights = _picks(target, weight, ignored)
        shares = to_array(grad) / to_array(total_weight) if reduction == _MEAN else to_array(grad)
        values[rows, classes] = (
            -weights * np.broadcast_to(rounded(shares, input.dtype), len(input))[rows]
        )
        return filled(output, values)

    operands = input, grad, target, weight, total_weight
    return by_rule("nll_loss_backward", "one product for each row", operands, emulated)


READERS: dict[Any, Any] = {
    aten.nll_loss_forward.default: _read_likelihood,
    aten.nll_loss_backward.default: _read_likelihood_slope,
}
ROUTES: dict[Any, Any] = {
    aten.mse_loss.default: _squared_error,
    aten.mse_loss_backward.default: _squared_error_slope,
}
