"""The error that each layer adds, and the error that it inherits.

One trace on the device keeps the tensors at every module's boundary. The float64 and CPU runs are
guided along it, so whatever differs at a boundary arose since the last one, from identical inputs.
A gap on the way into a module belongs to the code of the module that called it.
"""

from dataclasses import dataclass

from torch import nn

from ulpscope.analysis.diagnose.findings import LayerErrors
from ulpscope.analysis.diagnose.runner import Runner
from ulpscope.analysis.diagnose.scores import error_of, verdict_of
from ulpscope.analysis.measures import is_as_exact_as_cpu
from ulpscope.analysis.verdicts import Verdict, beyond_fp32, severity
from ulpscope.traces.events import Boundary, Handover, ModuleCall, Trace
from ulpscope.traces.flags import Flags
from ulpscope.traces.values import is_narrow


@dataclass(frozen=True)
class _Added:
    """The error that arose between one boundary and the one before it."""

    verdict: Verdict = "identical"
    on_device: float = 0.0
    on_cpu: float = 0.0


def measure_layers(
    on_device: Runner, on_cpu: Runner, in_float64: Runner, flags: Flags
) -> tuple[LayerErrors, ...]:
    """One row for each call of a module that computes something, in the order they finish."""
    trace = on_device.trace(flags)
    totals = _total_errors(trace, in_float64.trace(flags))
    added = _added_errors(trace, in_float64.trace(flags, trace), on_cpu.trace(flags, trace))
    return _rows(trace, totals, added, on_device.model)


def _total_errors(trace: Trace, exact: Trace) -> dict[Boundary, float]:
    return {
        at: error_of(handover.tensors, exact.handovers[at].tensors) if at in exact.handovers else 0
        for at, handover in trace.handovers.items()
    }


def _added_errors(trace: Trace, exact: Trace, on_cpu: Trace) -> dict[Boundary, _Added]:
    """`exact` and `on_cpu` were guided along `trace`."""

    def added(at: Boundary, found: Handover) -> _Added:
        truth = exact.handovers.get(at, found).tensors
        error = error_of(found.tensors, truth)
        cpu_error = error_of(on_cpu.handovers[at].tensors, truth) if at in on_cpu.handovers else 0
        verdict: Verdict = verdict_of(found.tensors, truth) if error else "identical"
        could_be_float32 = verdict == "reduced-precision" and not is_narrow(found.tensors)
        if could_be_float32 and is_as_exact_as_cpu(error, cpu_error):
            verdict = "fp32-rounding"
        elif found.drew_random and beyond_fp32(verdict):
            verdict = "not-rounding"
        return _Added(verdict, error, cpu_error)

    return {at: added(at, handover) for at, handover in trace.handovers.items()}


def _rows(
    trace: Trace, totals: dict[Boundary, float], added: dict[Boundary, _Added], model: nn.Module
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
        verdicts = [added[at].verdict for at in own]
        drew_random = any(handovers[at].drew_random for at in own)
        verdict = max(verdicts, key=severity)
        if call in callers and verdict == "identical" and not drew_random:
            continue  # a container that only passes tensors along
        # A parent's fault comes before the errors of the children that it then calls.
        time = times[verdicts.index(verdict)] if beyond_fp32(verdict) else times[-1]
        layer = LayerErrors(
            name=call.name,
            kind=type(modules[call.name]).__name__,
            call=call.number,
            verdict=verdict,
            added=float(max(added[at].on_device for at in own)),
            cpu_added=float(max(added[at].on_cpu for at in own)),
            inherited=float(totals[Boundary(call, leaving=False)]),
            total=float(totals[own[-1]]),
            narrow=any(is_narrow(handovers[at].tensors) for at in own),
            drew_random=drew_random,
        )
        rows.append((time, layer))
    return tuple(layer for _, layer in sorted(rows, key=lambda row: row[0]))
