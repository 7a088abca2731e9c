"""The error that each layer adds, and the error that it inherits.

One pass on the device records the tensors that cross every module's boundary. Another pass is then
guided along it: at each boundary its own tensors are measured against the record, and overwritten
with it. So whatever differs at a boundary arose since the last one, from identical inputs. A gap
on the way into a module belongs to the code of the module that called it.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from ulpscope.analysis.diagnose import randomness
from ulpscope.analysis.diagnose.report import Layer
from ulpscope.analysis.diagnose.runner import Runner
from ulpscope.analysis.diagnose.values import (
    alike,
    error_of,
    is_narrow,
    snapshot,
    tensors_in,
    verdict_of,
)
from ulpscope.analysis.verdicts import Verdict, beyond_fp32, severity
from ulpscope.devices.flags import Flags

# An error within this factor of the CPU's own is float32's doing, however ill-conditioned.
CPU_ERROR_FACTOR = 4


@dataclass(frozen=True)
class _Call:
    name: str
    number: int  # a reused module is called more than once


@dataclass(frozen=True)
class _Boundary:
    call: _Call
    leaving: bool
    owner: _Call | None  # whose code ran since the boundary before


@dataclass
class _Crossing:
    tensors: list[Tensor]
    drew_random: bool
    verdict: Verdict = "identical"
    added: float = 0.0
    cpu_added: float = 0.0
    total: float = 0.0
    truth: list[Tensor] = field(default_factory=list)


Visitor = Callable[[_Boundary, object], None]


@contextmanager
def _watched(visit: Visitor, model: nn.Module) -> Iterator[Callable[..., Any]]:
    counts: Counter[str] = Counter()
    stack: list[_Call] = []

    def enter(name: str, _module: object, args: object, kwargs: object) -> None:
        counts[name] += 1
        call = _Call(name, counts[name])
        visit(_Boundary(call, False, stack[-1] if stack else None), (args, kwargs))
        stack.append(call)

    def leave(_module: object, _args: object, output: object) -> None:
        call = stack.pop()
        visit(_Boundary(call, True, call), output)

    def whole(*args: Any, **kwargs: Any) -> Any:
        enter("", model, args, kwargs)
        output = model(*args, **kwargs)
        leave(model, args, output)
        return output

    # TorchScript takes no hooks, and a parametrization is part of the layer whose weight it makes.
    lists = [each for each in model.modules() if isinstance(each, ParametrizationList)]
    hidden = {part for each in lists for part in each.modules()}
    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if name and module not in hidden and not isinstance(module, torch.jit.ScriptModule):
                on_entry = module.register_forward_pre_hook(partial(enter, name), with_kwargs=True)
                hooks.callback(on_entry.remove)
                hooks.callback(module.register_forward_hook(leave, always_call=True).remove)
        yield whole


def trace_layers(
    on_device: Runner, on_cpu: Runner, in_float64: Runner, flags: Flags
) -> tuple[Layer, ...]:
    """One row for each call of a module that computes something, in the order they finish."""
    record = _record(on_device, flags)

    def follow(
        runner: Runner, measure: Callable[[_Crossing, list[Tensor]], None], guide: bool
    ) -> None:
        def visit(boundary: _Boundary, value: object) -> None:
            if crossing := record.get(boundary):
                tensors = tensors_in(value)
                measure(crossing, tensors)
                if guide:
                    _overwrite(tensors, crossing.tensors)

        runner.run(flags, partial(_watched, visit))

    def measure_total(crossing: _Crossing, truth: list[Tensor]) -> None:
        crossing.total = error_of(crossing.tensors, truth)

    def measure_added(crossing: _Crossing, truth: list[Tensor]) -> None:
        crossing.added = error_of(crossing.tensors, truth)
        if crossing.added:
            crossing.verdict = verdict_of(crossing.tensors, truth)
            crossing.truth = snapshot(truth)

    def measure_cpu(crossing: _Crossing, tensors: list[Tensor]) -> None:
        crossing.cpu_added = error_of(tensors, crossing.truth or crossing.tensors)
        crossing.truth = []

    follow(in_float64, measure_total, guide=False)
    follow(in_float64, measure_added, guide=True)
    follow(on_cpu, measure_cpu, guide=True)
    return _rows(record, on_device.model)


def _record(runner: Runner, flags: Flags) -> dict[_Boundary, _Crossing]:
    record: dict[_Boundary, _Crossing] = {}
    state = randomness.fingerprint(runner.device.torch_device)

    def visit(boundary: _Boundary, value: object) -> None:
        nonlocal state
        before, state = state, randomness.fingerprint(runner.device.torch_device)
        record[boundary] = _Crossing(snapshot(value), drew_random=state != before)

    runner.run(flags, partial(_watched, visit))
    return record


def _overwrite(tensors: list[Tensor], recorded: list[Tensor]) -> None:
    """In place, so that views, skip connections and in-place activations see the same values."""
    if not alike(tensors, recorded):
        return
    for tensor, values in zip(tensors, recorded, strict=True):
        with suppress(RuntimeError):  # sparse tensors may refuse
            # An expanded dimension has one element behind it, and only that can be written.
            own = tuple(slice(None if stride else 1) for stride in tensor.stride())
            tensor[own] = values[own].to(tensor.dtype)


def _own_verdict(crossing: _Crossing) -> Verdict:
    as_on_cpu = crossing.added <= CPU_ERROR_FACTOR * crossing.cpu_added
    if crossing.verdict == "reduced-precision" and as_on_cpu and not is_narrow(crossing.tensors):
        return "fp32-rounding"
    if crossing.drew_random and beyond_fp32(crossing.verdict):
        return "not-rounding"
    return crossing.verdict


def _rows(record: dict[_Boundary, _Crossing], model: nn.Module) -> tuple[Layer, ...]:
    modules = dict(model.named_modules())
    inherited = {at.call: crossing.total for at, crossing in record.items() if not at.leaving}
    callers = {at.owner for at in record if not at.leaving}
    owned: dict[_Call, list[tuple[int, _Crossing]]] = {}
    for time, (boundary, crossing) in enumerate(record.items()):
        if boundary.owner:
            owned.setdefault(boundary.owner, []).append((time, crossing))

    rows = []
    for call, crossings in owned.items():
        times, own = zip(*crossings, strict=True)
        verdicts = [_own_verdict(crossing) for crossing in own]
        drew_random = any(crossing.drew_random for crossing in own)
        verdict = max(verdicts, key=severity)
        if call in callers and verdict == "identical" and not drew_random:
            continue  # a container that only passes tensors along
        # A parent's fault comes before the errors of the children that it then calls.
        time = times[verdicts.index(verdict)] if beyond_fp32(verdict) else times[-1]
        layer = Layer(
            name=call.name,
            kind=type(modules[call.name]).__name__,
            call=call.number,
            verdict=verdict,
            added=max(crossing.added for crossing in own),
            cpu_added=max(crossing.cpu_added for crossing in own),
            inherited=inherited[call],
            total=own[-1].total,
            narrow=any(is_narrow(crossing.tensors) for crossing in own),
            drew_random=drew_random,
        )
        rows.append((time, layer))
    return tuple(layer for _, layer in sorted(rows, key=lambda row: row[0]))
