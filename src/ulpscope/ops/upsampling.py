"""Bilinear upsampling. Its backward pass uses atomics."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ulpscope.arithmetic.array_operations import fma
from ulpscope.arithmetic.formats import Floats
from ulpscope.ops.rule import by_rule, filled
from ulpscope.ops.tensors import is_channels_last, shared_dtype, to_array
from ulpscope.traces.calls import Match

_BILINEAR = torch.ops.aten.upsample_bilinear2d.default
_MANY_CHANNELS = 16


def _sources(
    size: int, wanted: int, corners: bool, factor: float | None
) -> tuple[Any, Any, Floats]:
    """For each new place, the old ones before and after it, and how far it is toward the second."""
    new = np.arange(wanted, dtype=np.float32)
    if corners:
        old = new * (np.float32(size - 1) / np.float32(wanted - 1) if wanted > 1 else 0)
    else:
        step = np.float32(1 / factor) if factor else np.float32(size) / np.float32(wanted)
        old = np.maximum(fma(step, new + 0.5, -0.5), 0)
    before = old.astype(np.int64)
    return before, np.minimum(before + 1, size - 1), old - before.astype(np.float32)


def _read(
    input: Tensor, size: list[int], corners: bool, down: float | None = None,
    across: float | None = None,
) -> Match | None:  # fmt: skip
    if not shared_dtype(input):
        return None

    def emulated() -> Tensor:
        output = _BILINEAR(input, size, corners, down, across)  # for its layout, and its checks
        values = to_array(input)
        if input.shape == output.shape:
            return filled(output, values)
        left, right, share = _sources(input.shape[-1], size[1], corners, across)
        across_rows = fma(1 - share, values[..., left], share * values[..., right])
        upper = across_rows
        if (
            input.dtype == torch.float32
            and is_channels_last(input)
            and input.shape[1] >= _MANY_CHANNELS
        ):
            # In this kernel, the compiler fused the upper row's other product.
            upper = fma(share, values[..., right], (1 - share) * values[..., left])
        top, bottom, share = _sources(input.shape[-2], size[0], corners, down)
        share = share[:, None]
        return filled(
            output, fma(1 - share, upper[..., top, :], share * across_rows[..., bottom, :])
        )

    return by_rule("bilinear upsampling", "along rows, then down", (input,), emulated)


READERS = {_BILINEAR: _read}
