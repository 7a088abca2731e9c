"""The one way to set up a run of a user's code."""

import copy
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, is_dataclass
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ulpscope.analysis.runs.bystanders import Survey
from ulpscope.analysis.runs.isolation import bytes_restored, objects_restored
from ulpscope.analysis.runs.placing import Placement
from ulpscope.analysis.runs.snapshots import MOST_ARRAY_BYTES, Snapshot
from ulpscope.analysis.runs.widening import InFloat64
from ulpscope.devices.base import Device
from ulpscope.errors import InputError, one_line
from ulpscope.nested import leaves, tensors_in
from ulpscope.torch_internals import compiled_original
from ulpscope.traces import flags, randomness
from ulpscope.traces.events import Trace
from ulpscope.traces.flags import Flags
from ulpscope.traces.modules import WatchingError
from ulpscope.traces.writes import WriteWatcher

QUIET_SECONDS = 5.0  # work that is shorter than this shows no progress


@dataclass(frozen=True)
class Inputs:
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]


class ModelError(InputError):
    """The user's code raised the error that is this one's cause."""


@dataclass(frozen=True)
class Setup:
    """How a function is run. What is left out is as the caller would have it."""

    device: Device | None = None
    flags: Flags | None = None  # for the device
    trace: Trace | None = None  # for the device's events
    placement: Placement = field(default_factory=Placement)
    survey: Survey | None = None  # if it has been made already
    changes: Callable[[], object] = lambda: None  # made to the user's objects, for this run alone
    autocast: Callable[[], AbstractContextManager[object]] = nullcontext
    # The generators of the CPU and of this device are put back. With None, their draws go on.
    draws_on: torch.device | None = None
    may_compile: bool = True
    reports_writes: bool = False  # the function enters a dispatch mode that does so
    is_timed: bool = False

    @contextmanager
    def running(self, functions: object, given: Inputs) -> Iterator["Run"]:
        """All that the block does to PyTorch's settings and to the user's objects is undone."""
        inputs: list[Any] = [
            tuple(map(_safe, given.args)),
            {name: _safe(x) for name, x in given.kwargs.items()},
        ]
        device, trace = self.device, Trace("CPU", is_emulated=False)
        survey = self.survey or Survey(functions, given)
        with ExitStack() as stack:
            stack.enter_context(flags.preserved())
            # Autocast keeps its casts of the weights, which a run may change, until its block ends.
            torch.clear_autocast_cache()
            stack.callback(torch.clear_autocast_cache)
            if self.draws_on:
                stack.enter_context(randomness.preserved(self.draws_on))
            if not self.may_compile:
                stack.enter_context(uncompiled())
            snapshot = stack.enter_context(objects_restored(survey.snapshot.extended([inputs])))
            with torch.inference_mode(False), torch.no_grad():
                tensors = self.placement.apply(snapshot, inputs, self.changes)
            has_mode = self.reports_writes or bool(device and (self.trace or device.is_emulated))
            # Watching single operations would turn the compiler off, or spoil a timing.
            compiles = self.may_compile and any(
                map(compiled_original, snapshot.all_of(FunctionType))
            )
            is_watched = has_mode or not (compiles or self.is_timed)
            stack.enter_context(
                bytes_restored(snapshot, tensors, survey.bystanders, is_watched=is_watched)
            )
            if is_watched and not has_mode:
                stack.enter_context(WriteWatcher())  # type: ignore[no-untyped-call]
            if device:
                chosen = self.flags or flags.current_flags()
                trace = stack.enter_context(device.active(chosen, self.trace))
            yield Run(self, Inputs(*inputs), trace, snapshot)


def _safe(value: Any) -> Any:
    """A snapshot leaves out large arrays, so an input that is one is copied."""
    is_large = type(value) is np.ndarray and value.nbytes > MOST_ARRAY_BYTES
    return np.copy(value) if is_large else value


@dataclass
class Run:
    setup: Setup
    inputs: Inputs
    trace: Trace
    snapshot: Snapshot

    def call(self, function: Callable[..., Any], where: str) -> Any:
        """Call it with the inputs. `where` completes an error's "model failed"."""
        widening = InFloat64(self.trace) if self.setup.placement.widens else nullcontext()
        with blamed(where), self.setup.autocast(), widening:
            return function(*self.inputs.args, **self.inputs.kwargs)

    def kept(self, result: Any) -> Any:
        """A copy that outlives the run, since a result may be part of what is then put back."""

        def is_whole(x: object) -> bool:
            return not (isinstance(x, list | tuple | dict) or is_dataclass(x) or tensors_in(x))

        copies = {id(x): x for _, x in leaves(result, is_leaf=is_whole)}
        for key, each in copies.items():
            if isinstance(each, Tensor):
                copies[key] = each.detach().clone()
            elif isinstance(each, np.ndarray):
                # An array that is a new tensor's view stays one, so that its origin can be told.
                base = each.base
                if not isinstance(base, Tensor) or base.untyped_storage() in self.snapshot.storages:
                    copies[key] = each.copy()
        return copy.deepcopy(result, copies)


@contextmanager
def uncompiled() -> Iterator[None]:
    """Turns torch.compile off, since each flag or hook that we change would make it recompile."""
    # Asking the compiler would import it, which takes seconds. Without it nothing is compiled.
    is_loaded = "torch._dynamo" in sys.modules
    with torch.compiler.set_stance("force_eager") if is_loaded else nullcontext():
        yield


def cuda_autocast(dtype: torch.dtype | None) -> AbstractContextManager[object]:
    return torch.autocast("cuda", dtype) if dtype else nullcontext()


def lost_autocast() -> torch.dtype | None:
    """The dtype of a caller's `torch.autocast("cuda")`, which PyTorch turns off without a GPU.

    All that shows of such a block is the count of open autocast blocks. A block with
    `enabled=False` looks the same, so a report must say what it assumed.
    """
    depth = torch.autocast_increment_nesting() - 1
    torch.autocast_decrement_nesting()
    is_lost = depth == 1 and not (torch.cuda.is_available() or torch.is_autocast_enabled("cpu"))
    return torch.get_autocast_dtype("cuda") if is_lost else None


def assumptions(lost: torch.dtype | None) -> Iterator[str]:
    if lost:
        yield f"This takes the autocast block around the call for CUDA's, enabled, in {lost}."


@contextmanager
def blamed(where: str) -> Iterator[None]:
    """For a block that runs the model: an error is the model's, unless it is marked as ours."""
    try:
        yield
    except (InputError, WatchingError):
        raise
    except Exception as error:
        raise ModelError(f"model failed {where}: {one_line(error)}") from error


def announcer(name: str) -> Callable[[str], None]:
    """Gives a function that prints the stage that the work has reached, once it has taken long."""
    start = time.monotonic()

    def announce(stage: str) -> None:
        if (seconds := time.monotonic() - start) >= QUIET_SECONDS:
            print(f"ulpscope.{name}, {seconds:.0f} s: {stage}", file=sys.stderr, flush=True)

    return announce
