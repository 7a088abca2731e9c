"""A trace: the list of what one run did."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from ulpscope.torch_internals import in_backward_pass
from ulpscope.traces.calls import Call, Operands, Outputs
from ulpscope.traces.flags import Flags, current_flags
from ulpscope.traces.places import Place, users_place
from ulpscope.traces.provenance import Labelled, Provenance, Source, weakest

T = TypeVar("T")


class TensorLayout(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(slots=True)
class Event:
    """One operation that computed floating-point values, or that a GPU may do otherwise."""

    # On an emulated GPU: EMULATED if it is known to have the GPU's bits, and otherwise ESTIMATED.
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
    uses_atomics: bool = False  # on a GPU, whose result can then change from run to run
    # Copies of the tensors, for a call in the table, if they were asked for.
    operands: Operands = ()
    results: Outputs = ()
    run: Callable[[Operands], Outputs] | None = None  # makes the call again, on any such operands
    # The user's line that led to it, and the flags in force there, if the trace keeps places.
    place: Place | None = None
    flags: Flags | None = None

    def in_float64(self, operands: Operands) -> Outputs:
        """The call's exact answer, which both a CPU and a GPU are scored against."""

        def widened(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.cpu().double() if tensor.is_floating_point() else tensor.cpu()

        assert self.run is not None
        return self.run(tuple(None if each is None else widened(each) for each in operands))


class ModuleCall(NamedTuple):
    name: str  # from named_modules(): "" is the model itself
    number: int = 1  # a reused module is called more than once


class Boundary(NamedTuple):
    """The moment when a module is entered or left."""

    module: ModuleCall
    leaving: bool


@dataclass
class Trace:
    device_name: str
    is_emulated: bool
    # A block that may run for hours keeps only the first event of each kind, to bound its memory.
    keeps_repeats: bool = True
    keeps_tensors: bool = False
    keeps_places: bool = False
    events: list[Event] = field(default_factory=list, repr=False)
    # While the run lasts: the modules that it is inside, and the kinds of event so far.
    open_modules: list[ModuleCall] = field(default_factory=list, repr=False)
    is_paused: bool = False
    # What a program asked of a virtual GPU, whose answers are not a GPU's: "times" and "memory".
    asked_for: set[str] = field(default_factory=set, repr=False)
    _kinds: set[object] = field(default_factory=set, repr=False)

    def admits(self, kind: object) -> bool:
        """Whether to keep the next event, which is of this kind."""
        return self.keeps_repeats or self._is_new(kind)

    def _is_new(self, kind: object) -> bool:
        if self.keeps_places:
            kind = kind, users_place(), current_flags()
        known = len(self._kinds)
        self._kinds.add(kind)
        return len(self._kinds) > known

    def add(self, event: Event) -> None:
        """Keep an event that is happening now."""
        if self.keeps_places:  # a copy, since one event may stand for a call on several lines
            event = replace(event, place=users_place(), flags=current_flags())
        event.backward = in_backward_pass()
        event.module = self.open_modules[-1].name if self.open_modules else None
        self.events.append(event)

    def note_guess(self, name: str) -> None:
        """Say, once for each module, that a GPU does this in a way that is not known."""
        if self._is_new((name, self.open_modules[-1].name if self.open_modules else None)):
            self.add(Event(Source.ESTIMATED, name=name))

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For ulpscope's own work inside a run, which is neither noted nor emulated."""
        was_paused, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = was_paused

    @contextmanager
    def set_apart(self) -> Iterator[list[Event]]:
        """The block starts with no events. At its end, its own move to the list that it gave."""
        # All is changed in place, since other threads' copies of the trace share it.
        before, apart = self.events.copy(), list[Event]()
        self.events.clear()
        self._kinds.clear()
        try:
            yield apart
        finally:
            apart += self.events
            self.events[:] = before
            self._kinds.clear()

    @property
    def calls(self) -> list[Event]:
        """The events that the table of operations has."""
        return [event for event in self.events if event.call]

    def within(self, module: str) -> "Trace":
        """What that module's own code did."""
        return replace(self, events=[event for event in self.events if event.module == module])

    @property
    def emulated(self) -> list[Call]:
        """Calls replayed by a plan or rule that was checked on the real GPU, once each."""
        return self._calls_from(Source.EMULATED)

    @property
    def estimated(self) -> list[Call]:
        """Calls computed in the GPU's arithmetic, by an assumed plan, once each."""
        return self._calls_from(Source.ESTIMATED)

    @property
    def left_to_cpu(self) -> list[str]:
        """The other operations that made floating-point values, such as "relu" or "cumsum"."""
        return list(dict.fromkeys(e.name for e in self.events if self.is_emulated and not e.call))

    @property
    def inexact_events(self) -> list[Event]:
        """The events that were estimated, or left to the CPU where a GPU may differ."""
        return [event for event in self.events if event.source is Source.ESTIMATED]

    @property
    def inexact(self) -> list[str]:
        """What keeps the run from being exact, in words and once each."""
        return list(dict.fromkeys(str(e.call or e.name) for e in self.inexact_events))

    @property
    def exact(self) -> bool:
        """Whether every operation is known to have the device's bits."""
        return not self.inexact_events

    @property
    def provenance(self) -> Provenance:
        if not self.is_emulated:
            return Provenance(Source.MEASURED, self.device_name)
        return Provenance(Source.EMULATED if self.exact else Source.ESTIMATED, self.device_name)

    @property
    def used_tf32(self) -> Labelled[bool]:
        """Whether any call's kernel rounded its inputs to TF32."""
        answers = [event.used_tf32 for event in self.events if event.used_tf32]
        labels = [answer.provenance for answer in answers] or [self.provenance]
        return Labelled(any(answer.value for answer in answers), weakest(*labels))

    def __str__(self) -> str:
        lines = [f"emulated: {call}" for call in self.emulated]
        lines += [f"estimated: {call}" for call in self.estimated]
        unsure = dict.fromkeys(event.name for event in self.inexact_events if not event.call)
        sure = [name for name in self.left_to_cpu if name not in unsure]
        for words, names in (("agrees with a GPU", sure), ("may differ from a GPU", unsure)):
            if names:
                lines.append(f"left to the CPU, which {words}: {', '.join(names)}")
        # Some Windows consoles can't print a multiplication sign.
        return "\n  ".join([self.device_name, *lines]).replace("×", "x")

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
