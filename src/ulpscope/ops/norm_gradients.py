"""Layer norm's backward pass, in float32."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ulpscope.arithmetic import lanes
from ulpscope.arithmetic.array_operations import fma
from ulpscope.arithmetic.formats import Floats
from ulpscope.ops.rule import by_rule, filled
from ulpscope.ops.tensors import shared_dtype, to_array
from ulpscope.traces.calls import Match

aten = torch.ops.aten
_THREADS, _RUN = 128, 4  # the threads that share a row, and the terms that each takes at once
_ROWS_AT_A_TIME = 8
_MOST_ROWS = 65_536  # beyond these, several blocks of threads may share a column


def _input_gradient(grad: Floats, gaps: Floats, scale: Floats, weight: Any) -> Floats:
    width, weighted = np.float32(grad.shape[1]), grad * weight
    total = lanes.by_warps(lanes.lane_totals(weighted, _THREADS, _RUN))[:, None]
    along = lanes.by_warps(lanes.lane_totals(weighted * gaps, _THREADS, _RUN, scale))[:, None]
    return (fma(width * weight, grad, -(gaps * scale * along)) - total) * (1 / width * scale)


def _column_sums(terms: Floats, factors: Floats | None = None) -> Floats:
    rows = len(terms)
    threads = 1 if rows < 64 else min(1 << (rows // _ROWS_AT_A_TIME).bit_length() - 1, lanes.WARP)
    return lanes.by_halves(lanes.lane_totals(terms.T, threads, _ROWS_AT_A_TIME, factors))


def _read(
    grad: Tensor, input: Tensor, shape: list[int], mean: Tensor, scale: Tensor,
    weight: Tensor | None, bias: Tensor | None, wanted: list[bool],
) -> Match | None:  # fmt: skip
    # In half precision a GPU keeps the mean and the scale in float32, which the CPU does not.
    operands, width = (grad, input, mean, scale, weight, bias), math.prod(shape)
    if shared_dtype(*operands) != "fp32" or grad.shape != input.shape or not any(wanted):
        return None

    def emulated() -> tuple[Tensor | None, ...]:
        outputs = aten.native_layer_norm_backward(grad, input, shape, *operands[2:], wanted)
        grads, x, means, scales = (
            to_array(each).reshape(mean.numel(), -1) for each in (grad, input, mean, scale)
        )
        gain = np.float32(1) if weight is None else to_array(weight).reshape(width)
        gradients: tuple[Callable[[], Floats], ...] = (
            lambda: _input_gradient(grads, x - means, scales, gain),
            lambda: _column_sums(grads * (x - means), scales.T),
            lambda: _column_sums(grads),
        )
        return tuple(
            filled(output, gradient()) if is_wanted else None
            for output, gradient, is_wanted in zip(outputs, gradients, wanted, strict=True)
        )

    rule, is_proved = f"each row added in {_THREADS} threads", mean.numel() <= _MOST_ROWS
    return by_rule("layer_norm_backward", rule, operands, emulated, is_proved=is_proved)


READERS = {aten.native_layer_norm_backward.default: _read}
