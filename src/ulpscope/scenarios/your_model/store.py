"""Built models and their results, kept within the operator's bound on memory."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from cachetools import LRUCache
from torch.nn.parameter import is_lazy

from ulpscope.nested import tensors_in
from ulpscope.scenarios.your_model.turns import in_turn
from ulpscope.service.settings import read_settings
from ulpscope.steps import Progress, Steps, T

_LEAST_BYTES = 2**20  # that anything kept counts as, for its Python objects


def kept(key: Hashable, work: Callable[[], T], progress: Progress, *, pauses: bool) -> Steps[T]:
    def once() -> T:
        """Another visitor may have asked for the same while this one waited."""
        value: T = store()[key] if key in store() else work()
        with suppress(ValueError):  # it is larger than the whole store
            store()[key] = value
        return value

    if key in store():
        return once()
    return (yield from in_turn(once, progress, torch.device("cpu"), pauses=pauses))


@cache
def store() -> LRUCache[Hashable, Any]:
    return LRUCache(read_settings().model_memory * 1e9, bytes_in)


def bytes_in(value: object) -> int:
    """A large value lists its tensors as `held`, which spares a search through it."""
    tensors = (x for x in tensors_in(getattr(value, "held", value)) if not is_lazy(x))
    return _LEAST_BYTES + sum(x.numel() * x.element_size() for x in tensors)
