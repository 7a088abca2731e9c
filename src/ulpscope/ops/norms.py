"""Layer, RMS and group norm."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ulpscope.arithmetic import lanes
from ulpscope.arithmetic.array_operations import fma
from ulpscope.arithmetic.special_unit import rsqrt
from ulpscope.ops.rule import by_rule, filled, rounded
from ulpscope.ops.tensors import shared_dtype, to_array
from ulpscope.traces.calls import Match

aten = torch.ops.aten
_VECTOR, _VECTOR_THREADS, _PLAIN_THREADS = 4, 128, 512
# Adding it changes nothing, not even the sign of a zero.
_NOTHING = np.float32(-0.0)


def _values(tensor: Tensor | None, absent: Any, *shape: int) -> Any:
    return np.float32(absent) if tensor is None else to_array(tensor).reshape(shape or -1)


def _row_width(input: Tensor, shape: list[int], *affine: Tensor | None) -> int:
    """The values in each normalised row, or 0 if the GPU's kernels don't take these tensors."""
    fits = shape and all(x is None or [*x.shape] == [*shape] for x in affine)
    is_valid = fits and shared_dtype(input, *affine) and [*input.shape[-len(shape) :]] == [*shape]
    return math.prod(shape) if is_valid else 0


def _reads_vectors(width: int, *tensors: Tensor | None) -> bool:
    # A tensor that is not contiguous is copied first, and a copy is aligned.
    offsets = [x.storage_offset() for x in tensors if x is not None and x.is_contiguous()]
    return width <= 2**24 and not any(each % _VECTOR for each in (width, *offsets))


def _read_layer_norm(
    input: Tensor, shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> Match | None:
    if not (width := _row_width(input, shape, weight, bias)):
        return None
    has_vectors = _reads_vectors(width, input, weight, bias)
    threads, run = (_VECTOR_THREADS, _VECTOR) if has_vectors else (_PLAIN_THREADS, 1)

    def emulated() -> tuple[Tensor, ...]:
        rows = to_array(input).reshape(-1, width)
        mean, variance = lanes.mean_and_variance(rows, threads, run)
        gaps, scale = rows - mean[:, None], rsqrt(variance + eps)[:, None]
        shift = _values(bias, _NOTHING if has_vectors else 0)
        if weight is None:
            values = fma(gaps, scale, shift)
        else:
            values = fma(gaps * scale, _values(weight, 1), shift)
        small = *input.shape[: -len(shape)], *[1] * len(shape)
        parts = (input.shape, values), (small, mean), (small, scale)
        return tuple(filled(input.new_empty(size), part) for size, part in parts)

    rule = f"Welford's mean and variance in {threads} threads"
    # With a bias alone, the compiler fused the last addition for only some of a vector's values.
    is_proved = not (has_vectors and weight is None and bias is not None)
    return by_rule("layer_norm", rule, (input, weight, bias), emulated, is_proved=is_proved)


def _read_rms_norm(
    input: Tensor, shape: list[int], weight: Tensor | None = None, eps: float | None = None
) -> Match | None:
    if not (width := _row_width(input, shape, weight)):
        return None
    has_vectors = _reads_vectors(width, input, weight)
    eps = torch.finfo(torch.float32).eps if eps is None else eps

    def emulated() -> Tensor:
        rows = to_array(input).reshape(-1, width)
        mean_square: Any
        if has_vectors:
            squares = lanes.lane_totals(rows, _VECTOR_THREADS, _VECTOR, factors=rows)
            mean_square = lanes.by_warps(squares) / np.float32(width)
        else:
            mean, variance = lanes.mean_and_variance(rows, _PLAIN_THREADS)
            mean_square = fma(mean, mean, variance)
        values = rows * rsqrt(mean_square + eps)[:, None] * _values(weight, 1)
        return filled(input.new_empty(input.shape), values)

    rule = f"the mean square in {_VECTOR_THREADS if has_vectors else _PLAIN_THREADS} threads"
    return by_rule("rms_norm", rule, (input, weight), emulated)


def _read_group_norm(
    input: Tensor, weight: Tensor | None, bias: Tensor | None,
    batch: int, channels: int, area: int, groups: int, eps: float,
) -> Match | None:  # fmt: skip
    if not shared_dtype(input, weight, bias) or groups < 1 or channels % groups:
        return None
    has_valid_affine = all(x is None or x.shape == (channels,) for x in (weight, bias))
    if not has_valid_affine or input.numel() != batch * channels * area:
        return None
    threads = lanes.WARP if channels // groups * area < _PLAIN_THREADS else _PLAIN_THREADS

    def emulated() -> tuple[Tensor, ...]:
        rows = to_array(input).reshape(batch, groups, -1)
        mean, variance = lanes.mean_and_variance(rows, threads)
        # The statistics, and eps too, pass through memory in the input's dtype.
        mean, scale = (
            rounded(y, input.dtype) for y in (mean, rsqrt(variance + rounded(eps, input.dtype)))
        )
        cells = rows.reshape(batch, groups, -1, area)
        centre, factor = mean[..., None, None], scale[..., None, None]
        gain, shift = _values(weight, 1, groups, -1, 1), _values(bias, _NOTHING, groups, -1, 1)
        if weight is None and (area == 1 or bias is None):
            values = fma(cells - centre, factor, shift)
        elif area == 1:
            values = fma((cells - centre) * factor, gain, shift)
        else:
            values = fma(factor * gain, cells, (shift + 0) - factor * gain * centre)
        parts = (input.shape, values), (mean.shape, mean), (mean.shape, scale)
        return tuple(filled(input.new_empty(size), part) for size, part in parts)

    rule = f"Welford's mean and variance in {threads} threads"
    return by_rule("group_norm", rule, (input, weight, bias), emulated)


READERS = {
    aten.native_layer_norm.default: _read_layer_norm,
    aten.rms_norm.default: _read_rms_norm,
    aten.native_group_norm.default: _read_group_norm,
}
