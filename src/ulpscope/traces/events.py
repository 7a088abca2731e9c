"""A trace: the list of what one run did."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from ulpscope.traces.calls import Call, Operands, Outputs
from ulpscope.traces.provenance import Labelled, Provenance, Source, weakest

T = TypeVar("T")


class TensorLayout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # empty for a sparse tensor
    dtype: torch.dtype


@dataclass(slots=True)
class Event:
    """One operation that computed floating-point values."""

    source: Source
    call: Call | None = None  # None if the table of operations does not have it
    plan: Any = None  # None if it is not known
    kernels: tuple[str, ...] = ()  # empty if they are not known
    # The outputs that the plan reproduced bit for bit on the real device, and the outputs checked.
    # If no plan is known, this is what the closest one managed.
    checked: tuple[int, int] | None = None
    used_tf32: Labelled[bool] | None = None
    name: str = ""  # PyTorch's, such as "addmm" or "sigmoid"
    inputs: tuple[TensorLayout, ...] = ()
    outputs: tuple[TensorLayout, ...] = ()
    module: str | None = None  # from named_modules(), if the run's modules were followed
    backward: bool = False
    # Copies of the tensors, for a call in the table, if they were asked for.
    operands: Operands = ()
    results: Outputs = ()


class ModuleCall(NamedTuple):
    name: str  # from named_modules(): "" is the model itself
    number: int = 1  # a reused module is called more than once


class Boundary(NamedTuple):
    """The moment when a module is entered or left."""

    module: ModuleCall
    leaving: bool


@dataclass(frozen=True)
class Handover:
    """The tensors that went into a module, or came out of it."""

    tensors: list[Tensor]  # copies, on the CPU
    author: ModuleCall | None  # whose own code ran since the boundary before
    drew_random: bool  # since the boundary before


@dataclass
class Trace:
    device_name: str
    is_emulated: bool
    # A block that may run for hours keeps only the first event of each kind, to bound its memory.
    keeps_repeats: bool = True
    keeps_tensors: bool = False
    events: list[Event] = field(default_factory=list, repr=False)
    handovers: dict[Boundary, Handover] = field(default_factory=dict, repr=False)
    # While the run lasts: the modules that it is inside, and the kinds of event so far.
    open_modules: list[ModuleCall] = field(default_factory=list, repr=False)
    is_paused: bool = False
    _kinds: set[object] = field(default_factory=set, repr=False)

    def admits(self, kind: object) -> bool:
        """Whether to keep the next event, which is of this kind."""
        is_new = kind not in self._kinds
        self._kinds.add(kind)
        return is_new or self.keeps_repeats

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For ulpscope's own work inside a run, which is neither noted nor emulated."""
        was_paused, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = was_paused

    @property
    def calls(self) -> list[Event]:
        """The events that the table of operations has."""
        return [event for event in self.events if event.call]

    def within(self, module: str) -> "Trace":
        """What that module's own code did."""
        return replace(self, events=[event for event in self.events if event.module == module])

    @property
    def emulated(self) -> list[Call]:
        """Calls replayed by a plan that was checked in every bit on the real GPU, once each."""
        return self._calls_from(Source.EMULATED)

    @property
    def estimated(self) -> list[Call]:
        """Calls computed in the GPU's arithmetic, by an assumed plan, once each."""
        return self._calls_from(Source.ESTIMATED)

    @property
    def left_to_cpu(self) -> list[str]:
        """The other operations that made floating-point values, such as "sigmoid"."""
        return list(dict.fromkeys(e.name for e in self.events if self.is_emulated and not e.call))

    @property
    def provenance(self) -> Provenance:
        if not self.is_emulated:
            return Provenance(Source.MEASURED, self.device_name)
        # With nothing emulated, the CPU's result only stands in for the GPU's.
        is_exact = self.emulated and not self.estimated
        return Provenance(Source.EMULATED if is_exact else Source.ESTIMATED, self.device_name)

    @property
    def used_tf32(self) -> Labelled[bool]:
        """Whether any call's kernel rounded its inputs to TF32."""
        answers = [event.used_tf32 for event in self.events if event.used_tf32]
        labels = [answer.provenance for answer in answers] or [self.provenance]
        return Labelled(any(answer.value for answer in answers), weakest(*labels))

    def __str__(self) -> str:
        lines = [f"emulated: {call}" for call in self.emulated]
        lines += [f"estimated: {call}" for call in self.estimated]
        lines += [f"left to the CPU: {', '.join(self.left_to_cpu)}"] * bool(self.left_to_cpu)
        return "\n  ".join([self.device_name, *lines])

    def _calls_from(self, source: Source) -> list[Call]:
        return list(dict.fromkeys(e.call for e in self.events if e.call and e.source == source))


@dataclass(frozen=True)
class Traced(Generic[T]):
    """What a run returned, and what it did."""

    value: T
    trace: Trace

    @property
    def provenance(self) -> Provenance:
        return self.trace.provenance
