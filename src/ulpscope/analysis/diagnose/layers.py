"""The error that each layer adds, and the error that it inherits.

One run on the device keeps the tensors at every module's boundary, as `trace` does. The CPU and
float64 runs are then guided along it: at each boundary, their own tensors are looked at and then
overwritten with the device's. So whatever differs there arose since the last one, from identical
inputs.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ulpscope.analysis import walk
from ulpscope.analysis.align.modules import ROOT
from ulpscope.analysis.allowance import Allowance, coarsest, precision_of
from ulpscope.analysis.by_floor import Floor
from ulpscope.analysis.diagnose.result import LayerErrors
from ulpscope.analysis.diagnose.scores import error_of, gaps_between, is_broken
from ulpscope.analysis.judge import judge
from ulpscope.analysis.judgement import Judgement
from ulpscope.analysis.limits import LAYER_RUNS, MOST_MEASURED, PLAINLY_ROUNDING
from ulpscope.analysis.measures import is_as_exact_as_cpu
from ulpscope.analysis.noise.disturbing import Disturbance
from ulpscope.analysis.noise.measuring import measure_floors
from ulpscope.analysis.patterns import Pattern
from ulpscope.analysis.runs.facts import Lowered, formats_used, lowered_by
from ulpscope.analysis.runs.keeping import StoringKeeper, tensors_at
from ulpscope.analysis.runs.runner import Runner
from ulpscope.analysis.runs.sampling import Store, plain
from ulpscope.analysis.verdicts import Precision, beyond_fp32, is_fault
from ulpscope.steps import finish
from ulpscope.torch_internals import unseen_by_functions, unseen_by_modes
from ulpscope.traces.events import Boundary, Event, ModuleCall, Trace
from ulpscope.traces.flags import Flags, applied
from ulpscope.traces.modules import Keeper
from ulpscope.traces.values import is_narrow

_EVERYTHING = 2**62  # a budget that no run reaches

Place = tuple[Boundary, str]  # one tensor, by its path
# Is shown a place, whose code made the tensor there, this run's tensor and the device's.
Look = Callable[[Place, ModuleCall | None, Tensor, Tensor], None]


@dataclass(frozen=True, kw_only=True)
class Step(walk.Step):
    place: Place
    added: float
    cpu_added: float
    narrow: bool
    drew_random: bool


@dataclass(frozen=True)
class Layers:
    rows: tuple[LayerErrors, ...]  # in the order that they finish
    steps: list[Step]
    trace: Trace  # on the device
    output: list[Tensor]  # of that run
    truth: list[Tensor]  # the output in float64
    lowered: Lowered

    @property
    def may_use_tf32(self) -> list[str]:
        """The modules whose own code has an operation in which TF32 is allowed."""
        events = (x for x in self.trace.events if "tf32" in formats_used([x], self.lowered))
        return [event.module or "" for event in events]


class _DeviceRun:
    """The device's tensors, and other runs that go along beside them."""

    def __init__(self, runner: Runner, flags: Flags) -> None:
        self.flags, self._store = flags, Store(_EVERYTHING)
        self.run = runner.run(flags, self._new_keeper, watched=True)

    def _new_keeper(self, trace: Trace) -> Keeper:
        keeper = StoringKeeper(self._store, trace, backward=False)
        self.crossings = keeper.crossings
        return keeper

    def key(self, place: Place) -> str | None:
        """Equal tensors have one key."""
        crossing = self.crossings.get(place[0])
        return crossing.tensors.get(place[1]) if crossing else None

    def tensor(self, place: Place) -> Tensor:
        return self._store.values[self.key(place) or ""]

    def beside(
        self,
        runner: Runner,
        look: Look,
        *,
        guided: bool = True,
        within: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> list[Tensor]:
        """Makes one run, and gives its output."""
        new_keeper = partial(_Beside, self, look, guided)
        return runner.run(self.flags, new_keeper, lambda _: within()).value


@dataclass
class _Beside(Keeper):
    device: _DeviceRun
    look: Look
    is_guided: bool
    trace: Trace

    def keep(self, boundary: Boundary, value: Any, drew_random: bool) -> None:
        author = self.trace.open_modules[-1] if self.trace.open_modules else None
        with unseen_by_functions(), unseen_by_modes():
            pairs = [
                (path, own, self.device.tensor((boundary, path)))
                for path, own in tensors_at(boundary, value).items()
                if not own.is_nested and self.device.key((boundary, path))
            ]
            for path, own, wanted in pairs:
                self.look((boundary, path), author, plain(own), wanted)
        for _, own, wanted in pairs if self.is_guided else ():
            _overwrite(own, wanted)


def _overwrite(tensor: Tensor, wanted: Tensor) -> None:
    """In place, so that views, skip connections and in-place activations see the same values."""
    with unseen_by_functions(), suppress(RuntimeError):  # sparse tensors may refuse
        values = tensor.data  # autograd must not see the write: the model may take gradients
        real = torch.view_as_real(values) if values.is_complex() else values
        if real.shape == wanted.shape:
            # An expanded dimension has one element behind it, and only that can be written.
            own = tuple(slice(None if stride else 1) for stride in real.stride())
            real[own] = wanted[own].to(real.device)


def measure_layers(on_device: Runner, on_cpu: Runner, in_float64: Runner, flags: Flags) -> Layers:
    """One row for each call of a module that computes something."""
    device = _DeviceRun(on_device, flags)
    lowered = lowered_by(flags) if on_device.device.has_tf32 else {}
    events: dict[str, list[Event]] = {}
    for event in device.run.trace.events:
        events.setdefault(event.module or "", []).append(event)
    totals: dict[Boundary, float] = {}
    cpu_tensors: dict[Place, Tensor] = {}
    truths: dict[Place, Tensor] = {}  # of the steps that need a noise floor
    suspects: dict[Place, Tensor] = {}  # the CPU's, where the device may be too far from float64
    steps: list[Step] = []

    def note_total(place: Place, _: ModuleCall | None, truth: Tensor, found: Tensor) -> None:
        totals[place[0]] = max(error_of([found], [truth]), totals.get(place[0], 0.0))

    def keep_cpus(place: Place, _: ModuleCall | None, own: Tensor, found: Tensor) -> None:
        is_same = own.dtype == found.dtype and torch.equal(own, found)
        cpu_tensors[place] = found if is_same else own.clone()

    def judge_added(place: Place, author: ModuleCall | None, truth: Tensor, found: Tensor) -> None:
        drew_random, cpu = device.crossings[place[0]].drew_random, cpu_tensors.pop(place, truth)
        used = formats_used(events.get(author.name, []) if author else [], lowered)
        precision = coarsest((*used, precision_of(found.dtype)))
        error = error_of([found], [truth])
        cpu_error = error if cpu is found else error_of([cpu], [truth])
        # A flag only allows TF32. If the CPU is no more exact, it was not used.
        if precision == "tf32" and is_as_exact_as_cpu(error, cpu_error):
            precision = "fp32"
        judgement = Judgement("fp32-rounding" if error else "identical")
        if truth.shape != found.shape:
            sentence = f"It is {[*found.shape]} on the device, and {[*truth.shape]} in float64."
            judgement = Judgement("not-rounding", None, Pattern("shape", sentence))
        elif error > PLAINLY_ROUNDING:
            allowance = Allowance(precision, layers=1, difference="values" if drew_random else None)
            judgement = judge(gaps_between(found, truth), allowance)
            has_room = sum(x.numel() for x in truths.values()) < MOST_MEASURED
            # Whether a gap near TF32's allowance is TF32's is settled by turning that off.
            is_settled = judgement.certain or (
                precision == "tf32" and not is_fault(judgement.verdict)
            )
            if not is_settled and has_room and truth.is_floating_point():
                truths[place] = truth.clone()
        may_be_fault = judgement.verdict == "not-rounding" or place in truths
        if may_be_fault and cpu is not truth and cpu.shape == found.shape and not drew_random:
            suspects[place] = cpu
        steps.append(
            Step(
                author=author or ROOT,
                judgement=judgement,
                precision=precision,
                is_given=author is None,
                has_nan=is_broken([found], error)
                or (cpu is not found and is_broken([cpu], cpu_error)),
                integers=0
                if found.is_floating_point() or not error or truth.shape != found.shape
                else int((found != truth).sum()),
                place=place,
                added=error,
                cpu_added=cpu_error,
                narrow=is_narrow([found]),
                drew_random=drew_random,
            )
        )

    truth = device.beside(in_float64, note_total, guided=False)
    device.beside(on_cpu, keep_cpus)
    device.beside(in_float64, judge_added)
    floors = _floors(truths, device, on_cpu, None if lowered else "fp32") if truths else {}
    for at, step in enumerate(steps):
        place, floor = step.place, floors.get(step.place)
        if floor:
            steps[at] = step = _against_floor(step, device.tensor(place), truths[place], floor)
        if place in suspects and step.verdict == "not-rounding":
            steps[at] = _against_cpu(step, device.tensor(place), suspects[place], floor)
    rows = _rows([step for step in steps if not step.is_given], totals, on_device)
    return Layers(rows, steps, device.run.trace, device.run.value, truth, lowered)


def _floors(
    truths: dict[Place, Tensor], device: _DeviceRun, on_cpu: Runner, precision: Precision | None
) -> dict[Place, Floor]:
    """Before a layer is accused, measure how far rounding can move it from these very inputs."""

    def run(disturbance: Disturbance, hand_over: Callable[[Place, Any], None]) -> None:
        def look(place: Place, _: ModuleCall | None, own: Tensor, found: Tensor) -> None:
            if place in truths and own.shape == found.shape:
                hand_over(place, own)

        device.beside(on_cpu, look, within=disturbance.applied)

    with applied(device.flags):
        return finish(measure_floors(run, precision, LAYER_RUNS))[0]


def _against_floor(step: Step, found: Tensor, truth: Tensor, floor: Floor) -> Step:
    judgement = judge(gaps_between(found, truth), Allowance(step.precision), floor)
    is_within = not is_fault(judgement.verdict) and judgement.doubt == floor.blind_spot
    is_amplified = is_within and step.judgement.gap > step.judgement.allowed
    grew_in = floor.past.growth.operation if is_amplified else None
    return replace(step, judgement=judgement, amplified_in=grew_in)


def _against_cpu(step: Step, found: Tensor, cpu: Tensor, floor: Floor | None) -> Step:
    """If the CPU agrees, the layer is another function in float64, as with a dtype's epsilon."""
    judgement = judge(gaps_between(found, cpu), Allowance(step.precision, layers=1), floor)
    if is_fault(judgement.verdict):
        return step
    return replace(step, judgement=judgement, leaves_float64=True)


def _cause_of(step: Step) -> str | None:
    if step.amplified_in is not None:
        return "amplified"
    return step.judgement.cause if beyond_fp32(step.verdict) else None


def _rows(
    steps: list[Step], totals: dict[Boundary, float], runner: Runner
) -> tuple[LayerErrors, ...]:
    modules = dict(runner.model.named_modules())
    callers = {step.author for step in steps if not step.place[0].leaving}
    return tuple(
        LayerErrors(
            name=step.author.name,
            kind=type(modules[step.author.name]).__name__,
            call=step.author.number,
            verdict=step.verdict,
            added=max(x.added for x in own),
            cpu_added=max(x.cpu_added for x in own),
            inherited=totals.get(Boundary(step.author, leaving=False), 0.0),
            total=totals.get(own[-1].place[0], 0.0),
            narrow=any(x.narrow for x in own),
            drew_random=any(x.drew_random for x in own),
            certain=step.judgement.certain,
            cause=_cause_of(step),
        )
        for step, own in walk.by_call(steps)
        # A container that only hands tensors on has no row.
        if step.author not in callers
        or step.verdict != "identical"
        or any(x.drew_random for x in own)
    )
