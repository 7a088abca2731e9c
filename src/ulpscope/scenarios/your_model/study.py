"""What every part of the page reads: the model's three passes, and the checks that they fail."""

from dataclasses import dataclass
from typing import Any

import torch

from ulpscope.analysis.diagnose.bench import Outputs
from ulpscope.analysis.diagnose.checks import check_fast_path, run_checks
from ulpscope.analysis.diagnose.result import Check
from ulpscope.lab import Device, Progress, Steps, cpu_device
from ulpscope.scenarios.your_model.building import built
from ulpscope.scenarios.your_model.catalog import Entry
from ulpscope.scenarios.your_model.passes import ARITHMETICS, Model, Pass


@dataclass(frozen=True)
class Study:
    model: Model
    cpu: Pass
    exact: Pass  # in float64
    ran: Pass  # on the device, in the chosen arithmetic
    failed: list[Check]  # of `diagnose`'s checks


def studied(entry: Entry, params: Any, device: Device, *, afresh: bool = False) -> Steps[Study]:
    """With `afresh`, a real GPU runs again. Later calls then share that run."""
    model = yield from built(entry, params)
    if afresh and device.is_gpu and not device.is_emulated:
        model.forget_runs_on(device)
    cpu = yield from model.on_cpu(Progress(0.05, "On the CPU"))
    exact = yield from model.exact(Progress(0.15, "In float64"))
    ran = yield from model.on_device(
        device, params.arithmetic, Progress(0.45, f"On the {device.word}")
    )
    arithmetic = ARITHMETICS[params.arithmetic]

    def failed_checks() -> list[Check]:
        again = ran if device.is_emulated else model.run(model.on(device), arithmetic)
        runners = model.runner, model.on(device), model.on(cpu_device(), torch.float64)
        tensors = cpu.tensors, ran.tensors, again.tensors, exact.tensors
        outputs = Outputs(*runners, arithmetic.flags, *tensors, ran.trace, cpu.random_layers)
        fast_path = () if arithmetic.autocast else check_fast_path(outputs)
        return [check for check in (*run_checks(outputs), *fast_path) if not check.passed]

    progress = Progress(0.9, "Checking for other causes")
    failed = yield from model.kept(("checks", params.arithmetic), device, failed_checks, progress)
    return Study(model, cpu, exact, ran, failed)
