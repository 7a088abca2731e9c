"""Finished answers, bounded in number and in memory. The least recently used goes first."""

import dataclasses
import sys
from collections.abc import Hashable, Mapping
from contextlib import suppress
from typing import Any

import pandas as pd
from cachetools import LRUCache


class Cache(LRUCache[Hashable, Any]):
    """Not thread-safe: the worker guards it with its own lock."""

    def __init__(self, most_entries: int = 256, most_bytes: int = 256 * 2**20) -> None:
        # Each answer counts as at least an equal share, which bounds their number too.
        super().__init__(most_bytes, lambda x: max(bytes_kept_by(x), most_bytes // most_entries))

    def keep(self, key: Hashable, value: Any) -> None:
        with suppress(ValueError):  # it is larger than the whole cache
            self[key] = value


def bytes_kept_by(value: Any) -> int:
    """Roughly the bytes that `value` keeps alive, counting the arrays and tables inside it."""
    if hasattr(value, "nbytes"):  # an array, a tensor, or whatever else knows its own size
        return int(value.nbytes)
    if isinstance(value, pd.DataFrame):
        return value.size * 16  # between a float and a short label; asking pandas takes 1 ms
    if dataclasses.is_dataclass(value):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    elif isinstance(value, Mapping):
        value = list(value.values())
    inside = sum(map(bytes_kept_by, value)) if isinstance(value, list | tuple) else 0
    return sys.getsizeof(value) + inside
