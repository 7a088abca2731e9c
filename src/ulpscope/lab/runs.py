"""A scenario's computation is a list of runs. Each is measured alike, whatever it computes."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pandas as pd
import torch

from ulpscope.devices.base import Device
from ulpscope.lab.distribution import Row, distribution_tables, error_rows
from ulpscope.lab.guesses import Tf32Use, guess_notes, tf32_use
from ulpscope.lab.scenario import Result
from ulpscope.lab.sources import on_cpu
from ulpscope.ops.dot.call import DotCall
from ulpscope.steps import Progress, Steps
from ulpscope.traces.events import Trace, Traced
from ulpscope.traces.flags import Flags
from ulpscope.traces.provenance import Source, weakest


class Run(NamedTuple):
    """A function to call on the GPU, with its inputs and PyTorch's two TF32 flags."""

    name: str
    function: Callable[..., Any]
    inputs: tuple[Any, ...]
    conv_tf32: bool = True
    matmul_tf32: bool = False
    dtype: torch.dtype | None = None  # if the GPU is to get its inputs in another one


def run_on(device: Device, run: Run, *, tensors: bool = False) -> Traced[Any]:
    inputs = [each.to(run.dtype) for each in run.inputs] if run.dtype else run.inputs
    flags = Flags(run.conv_tf32, run.matmul_tf32)
    return device.run(run.function, *inputs, flags=flags, tensors=tensors)


def with_tf32(run: Run, allowed: bool) -> Run:
    return run._replace(conv_tf32=allowed, matmul_tf32=allowed)


def worst_gap(first: torch.Tensor, second: torch.Tensor) -> float:
    return (first.double() - second).abs_().max().item()


@dataclass(frozen=True)
class Measured:
    """What a run gave. A script has only the first four fields, so `figures` may use no other."""

    run: Run
    output: Any  # the device's
    cpu: Any
    exact: Any  # in float64
    trace: Trace
    tf32: Tf32Use

    @property
    def is_estimate(self) -> bool:
        """The order of its sums is assumed, and so are its last bits."""
        return self.trace.provenance.source is Source.ESTIMATED

    @property
    def tf32_by_layer(self) -> list[bool]:
        """Whether each matmul or conv used TF32."""
        layers = (each for each in self.trace.calls if isinstance(each.call, DotCall))
        return [bool(each.used_tf32 and each.used_tf32.value) for each in layers]

    def errors(self, fixed: "Measured | None" = None) -> Row:
        """The device's row of the distribution. `fixed` is the same run with the page's fix."""
        (row,) = error_rows({self.run.name: self.output}, self.exact)
        return replace(row, with_fix=fixed.errors().typical) if fixed else row


def measure(run: Run, device: Device, exact: Any = None, done: float = 0) -> Steps[Measured]:
    """Run it in float64, on the CPU and on the device. `done` places it on the progress bar."""
    progress = Progress(done, run.name)
    if exact is None:
        yield progress
        exact = on_cpu(*map(_widened, (run.function, *run.inputs)))
    yield progress
    ran = run_on(device, run)
    yield progress
    cpu = on_cpu(run.function, *run.inputs)
    return Measured(run, ran.value, cpu, exact, ran.trace, tf32_use(ran.trace, device))


def _widened(value: Any) -> Any:
    if isinstance(value, torch.nn.Module):
        return copy.deepcopy(value).double()
    return value.double() if torch.is_tensor(value) and value.is_floating_point() else value


def measure_all(runs: Iterable[Run], device: Device, exact: Any = None) -> Steps[list[Measured]]:
    """For runs that have the same exact answer. Unless it is given, it is the first run's."""
    listed, found = list(runs), []
    for number, run in enumerate(listed):
        found.append((yield from measure(run, device, exact, number / len(listed))))
        exact = found[0].exact
    return found


def without_tf32(measured: Measured, device: Device) -> Steps[Measured | None]:
    """The same run with TF32 off, or None if it did not use TF32."""
    if not measured.tf32.used:
        return None
    return (yield from measure(with_tf32(measured.run, False), device, measured.exact, 1))


def result_of(
    finding: str,
    measured: Sequence[Measured],
    metrics: Mapping[str, Any] | None = None,
    explanation: Iterable[str] = (),
    rows: Sequence[Row] = (),
    notes: Iterable[str] = (),
    **tables: pd.DataFrame,
) -> Result:
    """Adds the runs' source, the distribution of `rows`, and a note if TF32's use is a guess."""
    return Result(
        finding,
        weakest(*(each.trace.provenance for each in measured)),
        metrics or {},
        {**distribution_tables(rows), **tables} if rows else tables,
        tuple(explanation),
        (*notes, *guess_notes(*(each.tf32 for each in measured))),
    )
