"""The tensors in a dict, a tuple or a model's output, by name."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ulpscope.analysis.sides import Side
from ulpscope.errors import InputError

_DEEPEST = 32


def named_tensors(value: Any, side: str) -> dict[str, Any] | None:
    """Nested names are joined by dots. None if `value` is one tensor, or a list of numbers."""
    if _parts(value) is None:
        return None
    found: dict[str, Any] = {}
    for name, tensor in _walk(value, (), side):
        while name in found:  # {"a.b": x, "a": {"b": y}}
            name += f" ({len(found) + 1})"
        found[name] = tensor
    if not found:
        raise InputError(f"{side} holds no tensor")
    return found


def parts_of(value: Mapping[Any, Any] | Sequence[Any]) -> Iterable[tuple[Any, Any]]:
    """Each item with its key, its field's name or else its position."""
    if isinstance(value, Mapping):
        return value.items()
    names = getattr(value, "__match_args__", ())  # named tuples, and results such as topk's
    return zip(names, value, strict=True) if len(names) == len(value) else enumerate(value)


def _walk(value: Any, path: tuple[str, ...], side: str) -> Iterator[tuple[str, Any]]:
    if len(path) > _DEEPEST:
        raise InputError(f"{side} holds itself, or is nested more than {_DEEPEST} deep")
    if (parts := _parts(value)) is not None:
        for name, part in parts.items():
            yield from _walk(part, (*path, str(name)), side)
    elif _is_numeric(value):
        yield ".".join(path), value


def _parts(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple | list):
        if all(_is_plain(each) for each in value[:1]) and _is_numeric(value):
            return None
        return dict(parts_of(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, Side | type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    # A Hugging Face cache has no items, but yields each layer's keys and values.
    if type(value).__name__.endswith("Cache") and hasattr(value, "__iter__"):
        return dict(enumerate(value))
    return None


def _is_plain(value: Any) -> bool:
    """Whether this is a number, or a list that starts with one."""
    for _ in range(_DEEPEST):
        if not isinstance(value, tuple | list) or not value:
            break
        value = value[0]
    return np.isscalar(value) or getattr(value, "ndim", None) == 0


def _is_numeric(value: Any) -> bool:
    if isinstance(value, torch.Tensor | Side):
        return True
    try:
        return np.asarray(value).dtype.kind in "biufc"
    except (ValueError, TypeError, RuntimeError):
        return False
