"""Long work is a generator of short steps, so that the worker can share a GPU and stop a run."""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Progress:
    fraction: float
    label: str
    partial: Any = None  # a result so far, for pages that stream


Steps = Generator[Progress, None, T]


def finish(steps: Steps[T], report: Callable[[Progress], object] = lambda _: None) -> T:
    """Take every step at once, and return the result."""
    try:
        while True:
            report(next(steps))
    except StopIteration as done:
        result: T = done.value
        return result
