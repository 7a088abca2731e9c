"""Copying the tensors inside whatever a model takes and returns."""

import copy
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from ulpscope.nested import leaves, tensors_in

T = TypeVar("T")
Tensors = Sequence[Tensor]


def copied(value: T, convert: Callable[[Tensor], Tensor]) -> T:
    """`value` with each tensor replaced by `convert` of it. Tensors that were one stay one."""
    return with_tensors(value, {id(x): convert(x.detach()) for x in tensors_in(value)})


def with_tensors(value: T, replacements: dict[int, Tensor]) -> T:
    """`value` with some tensors replaced, by their ids. Only the containers of those are copied."""

    def is_untouched(item: object) -> bool:
        return not any(id(tensor) in replacements for tensor in tensors_in(item))

    # The rest may be a model, an optimizer that is linked to one, or impossible to copy.
    kept = {id(x): x for _, x in leaves(value, is_leaf=is_untouched)}
    return copy.deepcopy(value, kept | replacements)


def moved(tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """A copy on `device`. Floats become `dtype`. Strides are kept, as they choose the kernel."""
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
