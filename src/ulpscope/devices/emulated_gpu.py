"""A GPU that is not there: the operations in the table run on the CPU, by plans."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch

from ulpscope.arithmetic.architectures import MOST_THREADS, find_core
from ulpscope.arithmetic.formats import TF32
from ulpscope.devices import replays, threads
from ulpscope.devices.autocast import as_on_cuda
from ulpscope.devices.base import Device, T, Timing
from ulpscope.invariance import kept_innermost
from ulpscope.ops.dot.call import DotCall
from ulpscope.ops.table import TABLE
from ulpscope.recordings.recording import Recording
from ulpscope.torch_internals import unseen_by_modes
from ulpscope.traces.calls import Call, KnownGpu, Match, RecordedCall
from ulpscope.traces.capture import Performer, capturing
from ulpscope.traces.events import Event, Trace
from ulpscope.traces.flags import DEFAULT_FLAGS, Flags, applied, library_overrides
from ulpscope.traces.provenance import Labelled, Provenance, Source

# Where the rules for operations other than matrix products and convolutions were tested.
# The two cards have one chip, and run the same kernels.
TESTED_GPUS, TESTED_RELEASE = ("NVIDIA H100 80GB HBM3", "NVIDIA H200"), "2.11."


class EmulatedGpu(Device):
    torch_device = torch.device("cpu")
    is_emulated = is_gpu = has_float64 = True

    def __init__(
        self, key: str, name: str, architecture: str | None, recording: Recording, *, own: bool
    ) -> None:
        """`own` says that the recording was made on this GPU. If not, it only guides estimates."""
        self.key, self.name, self.architecture = key, name, architecture
        self.has_tf32 = find_core(architecture or "", TF32) is not None
        self.recording = recording if own else Recording(name, architecture, {})
        release = self.recording.versions.get("torch", "")
        is_tested = name in TESTED_GPUS and release.startswith(TESTED_RELEASE)
        most_threads = MOST_THREADS.get(key, MOST_THREADS["h100"])
        self._known = KnownGpu(architecture, recording.calls, is_tested, most_threads)

    @classmethod
    def of(cls, recording: Recording) -> "EmulatedGpu":
        """The GPU that a user's recording was made on."""
        return cls("recording", recording.gpu_name, recording.architecture, recording, own=True)

    def foresee(self, call: Call) -> Event:
        """What this GPU does for the call: its plan and kernels, and how well they are known."""
        entry = self.recording.calls.get(call)
        if entry and entry.exact:
            event = Event(Source.EMULATED, call, entry.plan, checked=(entry.matched, entry.checked))
        else:
            plan, is_proved, uses_tf32 = call.plan_on(self._known)
            event = Event(Source.EMULATED if is_proved else Source.ESTIMATED, call, plan)
            # Only a library's choice of kernel can leave TF32 in doubt.
            certainty = event.source if isinstance(call, RecordedCall) else Source.EMULATED
            event.used_tf32 = Labelled(uses_tf32, Provenance(certainty, self.name))
        if entry:
            event.kernels = entry.kernels
            event.used_tf32 = Labelled(entry.uses_tf32, Provenance(Source.RECORDED, self.name))
        return event

    @contextmanager
    def active(self, flags: Flags = DEFAULT_FLAGS, trace: Trace | None = None) -> Iterator[Trace]:
        with applied(flags), self.emulating(trace) as trace:
            yield trace

    @contextmanager
    def emulating(self, trace: Trace | None = None) -> Iterator[Trace]:
        """As `active`, under whatever flags are set."""
        trace = trace or Trace(self.name, is_emulated=True, keeps_repeats=False)
        with (
            as_on_cuda(),
            replays.followed(self.emulating),
            threads.watched(trace),
            capturing(trace, TABLE, self.performer(trace)),
            kept_innermost(),
        ):
            yield trace

    def performer(self, trace: Trace) -> Performer:
        # A trace that drops repeats needs only one event for each call.
        foresee = self.foresee if trace.keeps_repeats else cache(self.foresee)
        return partial(self._replay, trace, foresee)

    def _replay(
        self, trace: Trace, foresee: Callable[[Call], Event], match: Match, _natively: object
    ) -> tuple[Any, Event]:
        call, event = match.call, foresee(match.call)
        if isinstance(call, RecordedCall):
            for setting in library_overrides():
                trace.note_guess(setting)
        with unseen_by_modes():  # an enclosing emulation must not take this work over
            if isinstance(call, DotCall) and call.may_turn_padding_into_nan(match.operands):
                # In a trace that drops repeats, an earlier event stands for this call too.
                earlier = [] if trace.keeps_repeats else [x for x in trace.calls if x.call == call]
                for each in (event, *earlier):
                    each.source, each.checked = Source.ESTIMATED, None
            return match.replay(event.plan), event

    def uses_tf32(self, call: Call) -> Labelled[bool]:
        answer = self.foresee(call).used_tf32
        assert answer is not None
        return answer

    def observe(self, key: str, kind: type[T], measure: object = None) -> Labelled[T] | None:
        if key not in self.recording.figures:
            return None
        return Labelled(self.recording.figure(key, kind), Provenance(Source.RECORDED, self.name))

    def time(self, key: str, *_: Any, **__: Any) -> Labelled[Timing] | None:
        return self.observe(key, Timing)

    def environment(self) -> dict[str, str]:
        recorded = {f"recorded_{name}": value for name, value in self.recording.versions.items()}
        return {"device": f"{self.name} (emulated)", "torch": str(torch.__version__), **recorded}
