"""The error that each layer adds, and the error that it inherits.

One trace on the device keeps the tensors at every module's boundary. The float64 and CPU runs are
guided along it, so whatever differs at a boundary arose since the last one, from identical inputs.
A gap on the way into a module belongs to the code of the module that called it.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

from torch import Tensor, nn

from ulpscope.analysis.diagnose.findings import LayerErrors
from ulpscope.analysis.diagnose.scores import Score, error_of, is_broken, score
from ulpscope.analysis.measures import is_as_exact_as_cpu
from ulpscope.analysis.runs.runner import Runner
from ulpscope.analysis.verdicts import beyond_fp32, severity
from ulpscope.traces.events import Boundary, Handover, ModuleCall, Trace
from ulpscope.traces.flags import Flags
from ulpscope.traces.modules import Keeper, is_same
from ulpscope.traces.values import alike, is_narrow

# Below this error, which is a few steps of float32, no closer look is needed.
_PLAINLY_ROUNDING = 2.0**-21


@dataclass(frozen=True)
class Layers:
    rows: tuple[LayerErrors, ...]  # in the order that they finish
    trace: Trace  # on the device, without its tensors
    # Where NaN or infinity first shows. The list is empty if it never does, and holds None if it
    # is in the inputs.
    breaks_in: list[ModuleCall | None]


class _Scorer(Keeper):
    """Scores the device's run, and the CPU's, against a float64 run as that goes along."""

    def __init__(self, on_device: Trace, on_cpu: Trace | None = None) -> None:
        """With `on_cpu`, this run is guided as that one was."""
        super().__init__()
        self.errors: dict[Boundary, float] = {}
        self.cpu_errors: dict[Boundary, float] = {}
        self.scores: dict[Boundary, Score] = {}
        self._on_device, self._on_cpu = on_device, on_cpu

    def keep(self, boundary: Boundary, value: object) -> list[Tensor]:
        truth = self.tensors_at(value)
        if not (found := self._on_device.handovers.get(boundary)):
            return []
        self.errors[boundary] = error = error_of(found.tensors, truth)
        if self._on_cpu:
            on_cpu = self._on_cpu.handovers.pop(boundary, None)
            self.cpu_errors[boundary] = cpu_error = error_of(on_cpu.tensors, truth) if on_cpu else 0
            self.scores[boundary] = _score(found, truth, error, cpu_error)
            _overwrite(truth, found.tensors)
        return []


def _score(found: Handover, truth: list[Tensor], error: float, cpu_error: float) -> Score:
    if error <= _PLAINLY_ROUNDING:
        return Score("fp32-rounding" if error else "identical")
    scored = score(found.tensors, truth, against_float64=True)
    could_be_float32 = scored.verdict == "reduced-precision" and not is_narrow(found.tensors)
    if could_be_float32 and is_as_exact_as_cpu(error, cpu_error):
        return Score("fp32-rounding")
    return Score("not-rounding") if found.drew_random and beyond_fp32(scored.verdict) else scored


class _Guided(Keeper):
    """Keeps a run's tensors at each boundary, and then overwrites them with the guide's."""

    def __init__(self, guide: Trace) -> None:
        super().__init__()
        self._guide = guide

    def keep(self, boundary: Boundary, value: object) -> list[Tensor]:
        own, handover = self.tensors_at(value), self._guide.handovers.get(boundary)
        if not handover or not alike(own, handover.tensors):
            return [tensor.clone() for tensor in own]
        pairs = zip(own, handover.tensors, strict=True)
        kept = [wanted if is_same(x, wanted) else x.clone() for x, wanted in pairs]
        _overwrite(own, handover.tensors)
        return kept


def _overwrite(tensors: list[Tensor], wanted: list[Tensor]) -> None:
    """In place, so that views, skip connections and in-place activations see the same values."""
    if not alike(tensors, wanted):
        return
    for tensor, values in zip(tensors, wanted, strict=True):
        with suppress(RuntimeError):  # sparse tensors may refuse
            # An expanded dimension has one element behind it, and only that can be written.
            own = tuple(slice(None if stride else 1) for stride in tensor.stride())
            tensor[own] = values[own].to(tensor.dtype)


def measure_layers(on_device: Runner, on_cpu: Runner, in_float64: Runner, flags: Flags) -> Layers:
    """One row for each call of a module that computes something."""
    trace = on_device.trace(flags)
    free = _Scorer(trace)
    in_float64.trace(flags, free)
    guided = _Scorer(trace, on_cpu.trace(flags, _Guided(trace)))
    in_float64.trace(flags, guided)
    rows = _rows(trace, free.errors, guided, on_device.model)
    broken = (
        handover.author
        for at, handover in trace.handovers.items()
        if is_broken(handover.tensors, free.errors.get(at, 0))
    )
    return Layers(rows, replace(trace, handovers={}), list(islice(broken, 1)))


def _rows(
    trace: Trace, totals: dict[Boundary, float], added: _Scorer, model: nn.Module
) -> tuple[LayerErrors, ...]:
    modules, handovers = dict(model.named_modules()), trace.handovers
    callers = {handover.author for at, handover in handovers.items() if not at.leaving}
    by_author: dict[ModuleCall, list[tuple[int, Boundary]]] = {}
    for time, (at, handover) in enumerate(handovers.items()):
        if handover.author:
            by_author.setdefault(handover.author, []).append((time, at))

    rows = []
    for call, boundaries in by_author.items():
        times, own = zip(*boundaries, strict=True)
        scores = [added.scores.get(at, Score()) for at in own]
        drew_random = any(handovers[at].drew_random for at in own)
        worst = max(scores, key=lambda each: severity(each.verdict))
        if call in callers and worst.verdict == "identical" and not drew_random:
            continue  # a container that only passes tensors along
        # A parent's fault comes before the errors of the children that it then calls.
        time = times[scores.index(worst)] if beyond_fp32(worst.verdict) else times[-1]
        layer = LayerErrors(
            name=call.name,
            kind=type(modules[call.name]).__name__,
            call=call.number,
            verdict=worst.verdict,
            added=float(max(added.errors.get(at, 0) for at in own)),
            cpu_added=float(max(added.cpu_errors.get(at, 0) for at in own)),
            inherited=float(totals.get(Boundary(call, leaving=False), 0)),
            total=float(totals.get(own[-1], 0)),
            narrow=any(is_narrow(handovers[at].tensors) for at in own),
            drew_random=drew_random,
            certain=worst.certain,
            cause=worst.cause,
        )
        rows.append((time, layer))
    return tuple(layer for _, layer in sorted(rows, key=lambda row: row[0]))
