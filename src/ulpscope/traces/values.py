"""Finding and copying the tensors inside whatever a model takes and returns."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import is_dataclass
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

T = TypeVar("T")
Tensors = Sequence[Tensor]

_PLAIN = (str, int, float, type(None))


def tensors_in(value: object, *, in_modules: bool = False) -> list[Tensor]:
    """Every tensor in nested tuples, lists, mappings and objects, in a fixed order."""
    found = named_tensors(value, in_modules=in_modules).values()
    return [tensor for tensor in found if not tensor.is_nested]


def named_tensors(
    value: object, *, in_modules: bool = False, in_objects: bool = True
) -> dict[str, Tensor]:
    """The tensors by their path, such as "0" or "logits". Dataclasses are always looked into."""
    enclosing: set[int] = set()
    found: dict[str, Tensor] = {}

    def walk(path: str, item: object) -> None:
        if isinstance(item, Tensor):
            while path in found:  # the keys 1 and "1" print alike
                path += "'"
            found[path] = item
        elif id(item) not in enclosing:
            enclosing.add(id(item))
            for key, part in _parts_of(item, in_modules, in_objects):
                if not isinstance(part, _PLAIN):
                    walk(f"{path}.{key}" if path else str(key), part)
            enclosing.remove(id(item))

    walk("", value)
    return found


def _parts_of(item: object, in_modules: bool, in_objects: bool) -> Iterable[tuple[Any, object]]:
    if isinstance(item, PackedSequence):  # its batch sizes must stay on the CPU
        return enumerate([item.data, item.sorted_indices, item.unsorted_indices])
    if isinstance(item, Mapping):
        return item.items()
    if isinstance(item, tuple | list):
        return enumerate(item)
    if isinstance(item, nn.Module):
        return vars(item).items() if in_modules else ()
    if isinstance(item, ModuleType) or callable(item) or not (in_objects or is_dataclass(item)):
        return ()
    slots = [(name, getattr(item, name, None)) for name in getattr(item, "__slots__", ())]
    return [*getattr(item, "__dict__", {}).items(), *slots]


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
