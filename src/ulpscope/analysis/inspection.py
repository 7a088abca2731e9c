"""For each matrix product and convolution in some code: its kernels, and their plan."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from ulpscope.analysis.explain.search import Search
from ulpscope.analysis.workload import Workload
from ulpscope.arithmetic.formats import Floats
from ulpscope.arithmetic.plans import Plan
from ulpscope.devices.base import Device
from ulpscope.devices.calls import Call, Operands, to_array
from ulpscope.devices.emulated import EmulatedGpu
from ulpscope.devices.flags import applied
from ulpscope.devices.interception import intercepting
from ulpscope.devices.provenance import Provenance, Source
from ulpscope.devices.recognition import Recognised
from ulpscope.devices.tracing import kernel_names_of_each

_Made = tuple[Recognised, torch.Tensor]


@dataclass(frozen=True)
class Inspection:
    call: Call
    kernels: tuple[str, ...]  # empty off CUDA, and for calls that were never recorded
    plan: Plan | None  # None if a real device's output fits no known plan
    provenance: Provenance
    # Outputs reproduced bit for bit, and outputs checked: now on a real device, or while
    # recording. None for an estimate. Without a plan, it is what the closest one managed.
    checked: tuple[int, int] | None
    input: Floats
    weight: Floats
    bias: Floats | None
    output: Floats


def inspect_calls(device: Device, workload: Workload) -> tuple[Inspection, ...]:
    """One for each call, in the order made."""
    function, inputs = device.put((workload.function, workload.inputs))
    made: list[_Made] = []

    def keep(found: Recognised, output: torch.Tensor) -> torch.Tensor:
        # Later operations may work in place.
        input, weight, bias = found.operands
        operands = Operands(input.clone(), weight.clone(), None if bias is None else bias.clone())
        made.append((found._replace(operands=operands), output.clone()))
        return output

    with torch.no_grad(), applied(workload.flags):
        if isinstance(device, EmulatedGpu):
            with device.emulating(keep):
                function(*inputs)
            return tuple(_from_recording(device, *each) for each in made)

        def run_and_keep(found: Recognised, natively: Callable[[], torch.Tensor]) -> torch.Tensor:
            return keep(found, natively())

        with intercepting(run_and_keep):
            function(*inputs)
        repeats = [partial(found.call.run, found.operands) for found, _ in made]
        kernels = kernel_names_of_each(device, repeats)
    return tuple(
        _explained(device, *each, names) for each, names in zip(made, kernels, strict=True)
    )


def _from_recording(device: EmulatedGpu, found: Recognised, output: torch.Tensor) -> Inspection:
    call, entry, plan = found.call, device.entry(found.call), device.plan(found.call)
    return Inspection(
        call,
        entry.kernels if entry else (),
        plan.value,
        plan.provenance,
        (entry.matched, entry.checked) if entry and entry.exact else None,
        *found.operands.arrays(),
        to_array(output).reshape(call.geometry.output_shape),
    )


def _explained(
    device: Device, found: Recognised, output: torch.Tensor, kernels: tuple[str, ...]
) -> Inspection:
    call, arrays = found.call, found.operands.arrays()
    values = to_array(output).reshape(call.geometry.output_shape)
    search = Search(call.geometry, call.format, *arrays, values, device.architecture, kernels)
    plan, matched = search.best()
    return Inspection(
        call,
        kernels,
        plan if matched == values.size else None,
        Provenance(Source.MEASURED, device.name),
        (matched, values.size),
        *arrays,
        values,
    )
