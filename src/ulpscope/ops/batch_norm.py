"""Batch norm: with running statistics in any layout, and in training for small float32 batches."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ulpscope.arithmetic import jit, lanes
from ulpscope.arithmetic.array_operations import fma
from ulpscope.arithmetic.special_unit import rsqrt
from ulpscope.ops.dot.offsets import flattened
from ulpscope.ops.rule import by_rule, filled
from ulpscope.ops.tensors import are_plain, is_channels_last, shared_dtype, to_array
from ulpscope.traces.calls import Match

_BATCH_NORM = torch.ops.aten.native_batch_norm.default
_THREADS = 512
# Up to this many values a channel, cuDNN was seen to train with one kernel. It has others.
_MOST_VALUES = 10_000


def _read(*args: Any) -> Match | None:
    *operands, is_training, momentum, eps = args
    input, weight, bias, mean, variance = operands
    given = [x for x in operands[1:] if x is not None]
    if not (shared_dtype(input) and shared_dtype(*given) and are_plain(input, *given)):
        return None
    if given[0].dtype not in (input.dtype, torch.float32) or (mean is None) != (variance is None):
        return None
    if input.ndim < 2 or {x.shape for x in given} != {input.shape[1:2]}:
        return None
    has_affine = weight is not None and bias is not None and weight.dtype == torch.float32
    suits_cudnn = has_affine and input.ndim > 2 and input.dtype != torch.bfloat16
    has_cudnn, is_last = suits_cudnn and torch.backends.cudnn.enabled, is_channels_last(input)
    layout = torch.contiguous_format
    if is_last:
        layout = torch.channels_last if input.ndim == 4 else torch.channels_last_3d

    def emulated() -> tuple[Tensor, ...]:
        x, output = to_array(input), torch.empty_like(input, memory_format=layout)
        arrays = [each if each is None else to_array(each) for each in operands[1:]]
        if not is_training:
            is_folded = has_cudnn and is_last
            values = _evaluated(x, arrays, eps, to_array(output), is_folded=is_folded)
            return filled(output, values), input.new_empty(0), input.new_empty(0)
        values, *statistics = _trained(x, arrays, np.float32(momentum), eps)
        return filled(output, values), *(filled(input.new_empty(len(y)), y) for y in statistics)

    if is_training:
        is_small = 1 < input.numel() // input.shape[1] <= _MOST_VALUES
        if (
            not (has_cudnn and is_small and input.dtype == torch.float32 and input.is_cpu)
            or is_last
        ):
            return None
        rule = f"the mean, and then the variance, in {_THREADS} threads"
    elif mean is None:
        return None
    else:
        rule = (
            "one scale and shift" if has_cudnn and is_last else "(x − mean) · weight, then scaled"
        )
    is_proved = input.is_contiguous(memory_format=layout) and layout != torch.channels_last_3d
    return by_rule("batch_norm", rule, tuple(operands), emulated, is_proved=is_proved)


def _by_channel(x: Any, *parameters: Any) -> list[Any]:
    return [np.reshape(each, (-1, *[1] * (x.ndim - 2))).astype(np.float32) for each in parameters]


def _evaluated(x: Any, parameters: list[Any], eps: float, room: Any, *, is_folded: bool) -> Any:
    """The result may lie in `room`, an array of its shape, which saves a copy."""
    weight, bias, mean, variance = parameters
    gain = np.ones_like(mean) if weight is None else weight
    shift = np.zeros_like(mean) if bias is None else bias
    scale = rsqrt(variance + eps)
    if is_folded:
        slope, offset = _by_channel(x, scale * gain, fma(scale, -gain * mean, shift))
        return fma(slope, x, offset, out=room)
    planes, out = (flattened(each).reshape(*x.shape[:2], -1) for each in (x, room))
    _normalise(planes, np.array([mean, gain, scale, shift]), out)
    return out


@jit.inner_loop
def _normalise(planes: Any, by_channel: Any, out: Any) -> None:
    for sample in range(len(planes)):
        for channel in range(planes.shape[1]):
            mean, gain, scale, shift = by_channel[:, channel]
            x, y = planes[sample, channel], out[sample, channel]
            for i in range(len(x)):
                y[i] = jit.fma((x[i] - mean) * gain, scale, shift)


def _trained(x: Any, parameters: list[Any], momentum: np.float32, eps: float) -> tuple[Any, ...]:
    """The output, the mean and 1/σ. The running statistics are updated in place."""
    weight, bias, running_mean, running_variance = parameters
    rows = x.swapaxes(0, 1).reshape(x.shape[1], -1)
    count, threads = rows.shape[1], _THREADS
    share = np.float32(1 / count)
    mean = lanes.by_warps(lanes.lane_totals(rows, threads)) * share
    gaps = rows - mean[:, None]
    variance = lanes.by_warps(lanes.lane_totals(gaps, threads, factors=gaps)) * share
    if running_mean is not None:
        unbiased, kept = count / (count - 1), 1 - momentum
        running_mean[...] = fma(kept, running_mean, momentum * mean)
        running_variance[...] = fma(variance * momentum, unbiased, kept * running_variance)
    scale = rsqrt(variance + eps)
    gain, shift = _by_channel(x, weight * scale, bias - weight * scale * mean)
    return fma(gain, x, shift), mean, scale


READERS = {_BATCH_NORM: _read}
