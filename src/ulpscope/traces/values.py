"""Copying the tensors inside whatever a model takes and returns."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ulpscope.nested import tensors_in

T = TypeVar("T")
Tensors = Sequence[Tensor]


def copied(value: T, convert: Callable[[Tensor], Tensor], *, share_weights: bool = False) -> T:
    """A deep copy in which `convert` made each tensor. Tensors that were one stay one.

    With `share_weights`, parameters are not converted, and take no new memory.
    """
    memo: dict[int, Any] = {}
    for tensor in tensors_in(value, in_modules=True):
        if id(tensor) not in memo:
            is_parameter = isinstance(tensor, nn.Parameter)
            fresh = tensor.detach() if is_parameter and share_weights else convert(tensor.detach())
            memo[id(tensor)] = nn.Parameter(fresh, tensor.requires_grad) if is_parameter else fresh
    return copy.deepcopy(value, memo)


def moved(tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """A copy on `device`. Floats become `dtype`. Gaps in the layout are kept: kernels see them."""
    if dtype is not None and tensor.is_complex():
        dtype = dtype.to_complex()
    elif dtype is None or not tensor.is_floating_point():
        dtype = tensor.dtype
    # Moving and casting in one call raises on Apple's GPUs, or gives zeros. They have no float64,
    # so the cast is made on the CPU's side of the move.
    if device.type == "cpu":
        fresh = tensor.to(device).to(dtype, copy=tensor.is_cpu)
    else:
        fresh = tensor.to(dtype).to(device, copy=True)
    if tensor.layout != torch.strided or fresh.stride() == tensor.stride():
        return fresh
    try:
        strided = torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype, device=device)
        return strided.copy_(fresh)
    except RuntimeError:  # an expanded tensor cannot be written to
        return fresh


def snapshot(value: object) -> list[Tensor]:
    """The tensors in `value` as they are now, safe from in-place operations."""
    return [tensor.detach().to("cpu", copy=True) for tensor in tensors_in(value)]


def is_narrow(tensors: Tensors) -> bool:
    """Whether any is stored in fewer bits than float32."""
    return any(each.is_floating_point() and each.element_size() < 4 for each in tensors)


def alike(first: Tensors, second: Tensors) -> bool:
    return [each.shape for each in first] == [each.shape for each in second]
