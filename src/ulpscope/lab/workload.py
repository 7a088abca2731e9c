"""A piece of torch code, ready to run on any device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ulpscope.traces.flags import DEFAULT_FLAGS, Flags


@dataclass(frozen=True)
class Workload:
    label: str
    function: Callable[..., Any]
    inputs: tuple[Any, ...]
    flags: Flags = DEFAULT_FLAGS
