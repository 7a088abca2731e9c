"""Whole functions whose route through PyTorch depends on the batch, each given one fixed route.

They are written in ordinary operations, which `operations` then makes invariant. So gradients work.
"""

import math
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ulpscope.invariance.sums import widened
from ulpscope.invariance.tiles import each_sample


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """PyTorch adds the bias before rounding or after, by whether the input is contiguous."""
    if input.ndim == 0 or input.numel() == 0 or weight.ndim != 2:
        return functional.linear(input, weight, bias)
    rows = input.reshape(-1, input.shape[-1])
    rows = torch.mm(rows, weight.T) if bias is None else torch.addmm(bias, rows, weight.T)
    return rows.view(*input.shape[:-1], -1)


def _matmul(input: Tensor, other: Tensor) -> Tensor:
    """PyTorch makes one product or a batch of them, by the strides and by which sizes are 1."""
    if not (input.ndim and other.ndim and input.numel() and other.numel()):
        return torch.matmul(input, other)
    if other.ndim <= 2:
        rows = torch.matmul(input.reshape(-1, input.shape[-1]), other)
        return rows.view((*input.shape[:-1], *other.shape[1:]))
    if input.ndim <= 2:
        return _matmul(other.mT, input.t()).transpose(-1, -input.ndim).contiguous()
    batch = torch.broadcast_shapes(input.shape[:-2], other.shape[:-2])  # type: ignore[no-untyped-call]
    left, right = (each.expand(*batch, -1, -1).flatten(0, -3) for each in (input, other))
    return torch.bmm(left, right).unflatten(0, batch)  # type: ignore[no-untyped-call,no-any-return]


def _attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None,
    dropout_p: float = 0.0, is_causal: bool = False, *, scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:  # fmt: skip
    """Fused kernels work in tiles of keys, and padding moves a key to another tile."""
    kind, dtype = query.device.type, query.dtype
    if torch.is_autocast_enabled(kind) and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(kind)
    query, key, value = (widened(each.to(dtype))[None] for each in (query, key, value))
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    with torch.autocast(kind, enabled=False):
        scores = _matmul(query, key.mT) * (query.shape[-1] ** -0.5 if scale is None else scale)
        if is_causal:
            is_later = scores.new_ones(scores.shape[-2:], dtype=torch.bool).triu(1)
            scores = scores.masked_fill(is_later, -math.inf)
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            scores = scores.masked_fill(~attn_mask, -math.inf)
        elif attn_mask is not None:
            scores = scores + attn_mask
        shares = functional.dropout(torch.ops.aten._safe_softmax(scores, -1), dropout_p)
        return _matmul(shares, value)[0].to(dtype)


def _batch_norm(
    input: Tensor, running_mean: Tensor | None, running_var: Tensor | None,
    weight: Tensor | None = None, bias: Tensor | None = None, training: bool = False,
    momentum: float = 0.1, eps: float = 1e-5,
) -> Tensor:  # fmt: skip
    if training or running_mean is None or running_var is None:
        statistics = running_mean, running_var
        return functional.batch_norm(input, *statistics, weight, bias, training, momentum, eps)

    def by_channel(values: Tensor) -> Tensor:
        return widened(values).view(input.shape[1], *[1] * (input.ndim - 2))

    scale = torch.rsqrt(by_channel(running_var) + eps)
    scale = scale if weight is None else scale * by_channel(weight)
    output = (input - by_channel(running_mean)) * scale
    return (output if bias is None else output + by_channel(bias)).to(input.dtype)


def _group_norm(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return each_sample(functional.group_norm, input, *args, **kwargs)


def picks_order_by_shape(function: Any, args: Any) -> bool:
    """Of three or more factors, PyTorch may multiply first the two that cost least."""
    if function is torch.einsum and torch.backends.opt_einsum.is_available():
        return len(args[1] if isinstance(args[1], list | tuple) else args[1:]) > 2
    return function is torch.linalg.multi_dot


def _opened(function: Any) -> Callable[..., Any]:
    """A copy of one of PyTorch's Python functions that runs its body, and asks no mode first."""
    scope = {**function.__globals__, "has_torch_function": lambda _: False}
    copy = FunctionType(function.__code__, scope, argdefs=function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


REROUTED: dict[Any, Callable[..., Tensor]] = {
    functional.linear: _linear,
    **dict.fromkeys((torch.matmul, torch.linalg.matmul, Tensor.matmul, Tensor.__matmul__), _matmul),
    functional.scaled_dot_product_attention: _attention,
    functional.batch_norm: _batch_norm,
    functional.group_norm: _group_norm,
}
# These call the functions above, which a mode would not see from outside.
OPENED = {functional.multi_head_attention_forward: _opened(functional.multi_head_attention_forward)}
