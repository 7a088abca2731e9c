"""What a scenario may ask of a device, real or emulated."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar, cast

import msgspec
import torch

from ulpscope.ops.table import TABLE
from ulpscope.torch_internals import tree_map_only
from ulpscope.traces.calls import Call, Match
from ulpscope.traces.capture import capturing
from ulpscope.traces.events import Event, Trace, Traced
from ulpscope.traces.flags import DEFAULT_FLAGS, Flags, applied
from ulpscope.traces.modules import following
from ulpscope.traces.provenance import Labelled, Source

T = TypeVar("T")


@dataclass(frozen=True)
class Timing:
    # The median, after warm-up and with synchronisation.
    seconds: Annotated[float, msgspec.Meta(ge=1e-12, le=1e6)]
    busy: bool  # something else was using the GPU


class Device(ABC):
    key: str  # what `open_device` takes: "cpu", "cuda:0", "h100"
    name: str  # for people: "NVIDIA H100 80GB HBM3"
    torch_device: torch.device  # where its tensors live: the CPU, if emulated
    is_emulated: bool
    is_gpu: bool
    has_tf32: bool
    has_float64: bool
    architecture: str | None  # its row in the table of tensor cores

    @abstractmethod
    def active(
        self, flags: Flags = DEFAULT_FLAGS, trace: Trace | None = None
    ) -> AbstractContextManager[Trace]:
        """Inside the block, torch code on `put` tensors runs as this device with `flags`.

        Every event goes into `trace`. Without one, a real device runs at full speed and notes
        nothing, and an emulated one notes each kind of event once.

        An emulated device takes over every CPU tensor in the block, so compute the CPU's side
        outside it. Never yield from inside: the flags are process-wide.
        """

    @abstractmethod
    def uses_tf32(self, call: Call) -> Labelled[bool]:
        """Whether the call's kernel rounds to TF32. A scenario asks its run's trace instead."""

    @abstractmethod
    def observe(self, key: str, kind: type[T], measure: Callable[[], T]) -> Labelled[T] | None:
        """A figure that can't be emulated. `kind` is its type, which msgspec must know.

        A real device calls `measure`, and `ulpscope record` keeps the value under `key`. An
        emulated one returns that value, checked against `kind`, or None if it was never recorded.
        """

    @abstractmethod
    def environment(self) -> dict[str, str]:
        """The device's name and the versions of the libraries that choose its kernels."""

    def find_plans(self, trace: Trace) -> None:  # noqa: B027
        """Fill in the kernels and plans of a trace that kept its tensors, if they are not known."""

    def put(self, value: T) -> T:
        """Move tensors and modules here, in any nesting. Modules are copied first."""

        def move(item: Any) -> Any:
            is_module = isinstance(item, torch.nn.Module)
            return (copy.deepcopy(item) if is_module else item).to(self.torch_device)

        return cast(T, tree_map_only((torch.Tensor, torch.nn.Module), move, value))

    def run(
        self,
        function: Callable[..., T],
        *inputs: Any,
        flags: Flags = DEFAULT_FLAGS,
        tensors: bool = False,
    ) -> Traced[T]:
        """Call a function or module here, without gradients, and bring its outputs back.

        With `tensors`, the trace keeps those of each call, and names the module that made it.
        """
        function, inputs = self.put((function, inputs))
        trace = Trace(self.name, self.is_emulated, keeps_tensors=tensors)
        followed: AbstractContextManager[Callable[..., Any]] = nullcontext(function)
        if tensors and isinstance(function, torch.nn.Module):
            followed = following(function, trace, self.torch_device)
        with torch.no_grad(), followed as call, self.active(flags, trace):
            output = call(*inputs)
        self.judge_tf32(trace)
        return Traced(tree_map_only(torch.Tensor, torch.Tensor.cpu, output), trace)

    def first_call(
        self, function: Callable[..., Any], *shapes: tuple[int, ...], flags: Flags = DEFAULT_FLAGS
    ) -> Trace:
        """The trace of the first call that `function` makes on float32 tensors of these shapes.

        The call is not computed, so this is quick at any size.
        """
        trace = Trace(self.name, self.is_emulated)

        def stop(match: Match, _: object) -> tuple[Any, Event]:
            trace.events.append(Event(Source.ESTIMATED, match.call))
            raise _ReachedError

        try:
            with torch.no_grad(), applied(flags), capturing(trace, TABLE, stop):
                function(*map(torch.empty, shapes))
        except _ReachedError:
            self.judge_tf32(trace)
        return trace

    @abstractmethod
    def time(
        self, key: str, function: Callable[..., Any], *inputs: Any, flags: Flags = DEFAULT_FLAGS
    ) -> Labelled[Timing] | None:
        """Time one call, as `observe` does. `key` must name everything that the time depends on."""

    @property
    def word(self) -> str:
        """What a sentence calls it, after "the"."""
        return "GPU" if self.is_gpu else "CPU"

    @property
    def series_name(self) -> str:
        """Its series in a chart that also has a series called "CPU"."""
        return "GPU" if self.is_gpu else "CPU again"

    @property
    def limitations(self) -> tuple[str, ...]:
        """What this device can't do, as sentences for the reader."""
        notes = []
        if not self.has_tf32:
            notes.append(f"The {self.name} has no TF32, so allowing TF32 changes nothing.")
        if not self.has_float64:
            notes.append(f"The {self.name} has no float64, so float64 work runs on the CPU.")
        return tuple(notes)

    def judge_tf32(self, trace: Trace) -> None:
        """Fill in whether each call used TF32. `run` does this itself."""
        for event in trace.events:
            if event.call and not event.used_tf32:
                event.used_tf32 = self.uses_tf32(event.call)


class _ReachedError(Exception):
    """Ends a run at its first call."""
