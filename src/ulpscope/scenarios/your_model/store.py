"""Built models and their results, kept within the operator's bound on memory."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cache
from typing import Any

from cachetools import LRUCache

from ulpscope.devices.base import Device
from ulpscope.scenarios.your_model.turns import in_turn
from ulpscope.service.cache import bytes_kept_by
from ulpscope.service.settings import read_settings
from ulpscope.steps import Progress, Steps, T

Key = tuple[Hashable, ...]
_LEAST_BYTES = 2**20  # that anything kept counts as, for its Python objects


def kept(
    key: Key, work: Callable[[], T], progress: Progress, device: Device, *, pauses: bool = True
) -> Steps[T]:
    def once() -> T:
        """Another visitor may have asked for the same while this one waited."""
        value: T = store()[key] if key in store() else work()
        with suppress(ValueError):  # it is larger than the whole store
            store()[key] = value
        return value

    if key in store():
        return once()
    return (yield from in_turn(once, progress, device.torch_device, pauses=pauses))


@cache
def store() -> LRUCache[Key, Any]:
    return LRUCache(read_settings().model_memory * 1e9, lambda x: _LEAST_BYTES + bytes_kept_by(x))
