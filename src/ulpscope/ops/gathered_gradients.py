"""The backward passes of embeddings and of pooling, which add in order and use no atomics."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ulpscope.arithmetic.formats import Floats
from ulpscope.ops.rule import by_rule, filled, rounded
from ulpscope.ops.sums import pooling_windows, steps_into
from ulpscope.ops.tensors import are_plain, is_channels_last, shared_dtype, to_array
from ulpscope.traces.calls import Match

aten = torch.ops.aten
_MOST_INDICES = 3072  # with more indices, a GPU sorts them first, and may then use atomics
_RUN = 32  # a GPU adds up this many rows of an embedding's gradient, then adds that to the total
_IN_ORDER = "added in order"


def _sums_by(keys: Any, rows: Floats, count: int) -> Floats:
    """For each key up to `count`, its rows added in order."""
    totals = np.zeros((count, *rows.shape[1:]), np.float32)
    np.add.at(totals, keys, rows)
    return totals


def _read_embedding(
    grad: Tensor, indices: Tensor, count: int, padding: int, by_frequency: bool
) -> Match | None:
    if not (shared_dtype(grad) and are_plain(grad, indices)):
        return None
    if by_frequency or indices.numel() > _MOST_INDICES:
        return None

    def emulated() -> Tensor:
        ids = indices.long().flatten().numpy(force=True)
        rows = to_array(grad).reshape(len(ids), -1)
        totals = np.zeros((count, rows.shape[1]), np.float32)
        for at in range(0, len(ids), _RUN):
            used, places = np.unique(ids[at : at + _RUN], return_inverse=True)
            sums = rounded(_sums_by(places, rows[at : at + _RUN], len(used)), grad.dtype)
            totals[used] = rounded(totals[used] + sums, grad.dtype)
        totals[padding : padding + 1] = 0
        return filled(grad.new_empty(totals.shape), totals)

    return by_rule("embedding_backward", _IN_ORDER, (grad, indices), emulated)


def _read_max_pool(grad: Tensor, input: Tensor, *options: Any) -> Match | None:
    *options, winners = options  # type: ignore[assignment]
    if not shared_dtype(grad, input):
        return None

    def emulated() -> Tensor:
        output = aten.max_pool2d_with_indices_backward(grad, input, *options, winners)
        places, area = (
            winners.flatten(-2).flatten(0, -2).numpy(force=True),
            input.shape[-2:].numel(),
        )
        places = places + area * np.arange(len(places))[:, None]
        totals = _sums_by(places.ravel(), to_array(grad).ravel(), input.numel())
        return filled(output, totals)

    return by_rule("max_pool2d_backward", _IN_ORDER, (grad, input, winners), emulated)


def _read_average_pool(grad: Tensor, input: Tensor, *options: Any) -> Match | None:
    if not shared_dtype(grad, input):
        return None

    def emulated() -> Tensor:
        output = aten.avg_pool2d_backward(grad, input, *options)
        rows, columns, counts = pooling_windows(input, grad, options)
        shares = rounded(to_array(grad) / rounded(counts, input.dtype), input.dtype)
        height, width = input.shape[-2:]
        # The axes are reversed, for speed. A step outside the input adds into a spare line.
        totals = np.zeros((width + 1, height + 1, *input.shape[-3::-1]), np.float32)
        # A value's windows add in order, and it lies furthest into the first of them.
        for down in reversed(steps_into(rows, height)):
            for across in reversed(steps_into(columns, width)):
                totals[across[:, None], down] += shares.T
        return filled(output, totals[:width, :height].T)

    # With padding, PyTorch 2.11's channels-last kernel puts gradients in other places than the CPU.
    is_proved = not (is_channels_last(input) and any(options[2]))
    return by_rule("avg_pool2d_backward", _IN_ORDER, (grad, input), emulated, is_proved=is_proved)


READERS: dict[Any, Any] = {
    aten.embedding_dense_backward.default: _read_embedding,
    aten.max_pool2d_with_indices_backward.default: _read_max_pool,
    aten.avg_pool2d_backward.default: _read_average_pool,
}
