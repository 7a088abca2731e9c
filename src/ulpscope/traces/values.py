"""Finding and copying the tensors inside whatever a model takes and returns."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

T = TypeVar("T")
Tensors = Sequence[Tensor]


def tensors_in(value: object, *, in_modules: bool = False) -> list[Tensor]:
    """Every tensor in nested tuples, lists, mappings and objects, in a fixed order."""
    enclosing: set[int] = set()

    def walk(item: object) -> Iterator[Tensor]:
        if isinstance(item, Tensor):
            if not item.is_nested:
                yield item
        elif id(item) not in enclosing:
            enclosing.add(id(item))
            for part in _parts_of(item, in_modules):
                yield from walk(part)
            enclosing.remove(id(item))

    return list(walk(value))


def _parts_of(item: object, in_modules: bool) -> list[object]:
    if isinstance(item, PackedSequence):  # its batch sizes must stay on the CPU
        return [item.data, item.sorted_indices, item.unsorted_indices]
    if isinstance(item, Mapping):
        return list(item.values())
    if isinstance(item, tuple | list):
        return list(item)
    if isinstance(item, nn.Module):
        return list(vars(item).values()) if in_modules else []
    if isinstance(item, ModuleType) or callable(item):
        return []
    slots = [getattr(item, name, None) for name in getattr(item, "__slots__", ())]
    return [*getattr(item, "__dict__", {}).values(), *slots]


def copied(value: T, convert: Callable[[Tensor], Tensor]) -> T:
    """A deep copy in which `convert` made each tensor. Tensors that were one stay one."""
    memo: dict[int, Any] = {}
    for tensor in tensors_in(value, in_modules=True):
        if id(tensor) not in memo:
            fresh = convert(tensor.detach())
            is_parameter = isinstance(tensor, nn.Parameter)
            memo[id(tensor)] = nn.Parameter(fresh, tensor.requires_grad) if is_parameter else fresh
    return copy.deepcopy(value, memo)


def moved(tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """A copy on `device`. Floats become `dtype`. Gaps in the layout are kept: kernels see them."""
    if dtype is not None and tensor.is_complex():
        dtype = dtype.to_complex()
    elif dtype is None or not tensor.is_floating_point():
        dtype = tensor.dtype
    fresh = tensor.to(device, dtype, copy=True)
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
