"""Finished answers, bounded in number and in memory. The least recently used goes first."""

import dataclasses
import sys
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch


class Cache:
    """Not thread-safe: the worker guards it with its own lock."""

    def __init__(self, most_entries: int = 256, most_bytes: int = 256 * 2**20) -> None:
        self._most_entries = most_entries
        self._most_bytes = most_bytes
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self.bytes = 0

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def get(self, key: Hashable) -> Any:
        self._entries.move_to_end(key)
        return self._entries[key][0]

    def put(self, key: Hashable, value: Any, size: int) -> None:
        if size > self._most_bytes or key in self._entries:
            return
        self._entries[key] = (value, size)
        self.bytes += size
        while len(self._entries) > self._most_entries or self.bytes > self._most_bytes:
            _, (_, freed) = self._entries.popitem(last=False)
            self.bytes -= freed


def bytes_kept_by(value: Any) -> int:
    """Roughly the bytes that `value` keeps alive, counting the arrays and tables inside it."""
    if isinstance(value, np.ndarray | torch.Tensor):
        return int(value.nbytes)
    if isinstance(value, pd.DataFrame):
        return value.size * 16  # between a float and a short label; asking pandas takes 1 ms
    if dataclasses.is_dataclass(value):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    elif isinstance(value, Mapping):
        value = list(value.values())
    inside = sum(map(bytes_kept_by, value)) if isinstance(value, list | tuple) else 0
    return sys.getsizeof(value) + inside
