"""A real GPU that remembers what is asked of it, for `ulpscope record`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
import torch

from ulpscope.devices.base import T
from ulpscope.devices.real_device import RealDevice
from ulpscope.traces.calls import Call
from ulpscope.traces.events import Trace
from ulpscope.traces.flags import DEFAULT_FLAGS, Flags
from ulpscope.traces.provenance import Labelled


class RecordingDevice(RealDevice):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.calls: list[Call] = []
        self.figures: dict[str, Any] = {}
        self._values: dict[str, Any] = {}

    @contextmanager
    def active(self, flags: Flags = DEFAULT_FLAGS, trace: Trace | None = None) -> Iterator[Trace]:
        with super().active(flags, trace or Trace(self.name, is_emulated=False)) as trace:
            yield trace
        self.calls += [event.call for event in trace.events if event.call]

    def uses_tf32(self, call: Call) -> Labelled[bool]:
        self.calls.append(call)
        return super().uses_tf32(call)

    def observe(self, key: str, kind: type[T], measure: Callable[[], T]) -> Labelled[T]:
        if key not in self._values:
            self._values[key] = measure()
            self.figures[key] = msgspec.json.decode(msgspec.json.encode(self._values[key]))
        return Labelled(self._values[key], self.provenance)
