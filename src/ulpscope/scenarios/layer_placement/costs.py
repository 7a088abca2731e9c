"""Each stage's kernels and time, measured on its own, so that any route can be added up."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd
import torch

from ulpscope.devices.base import Timing
from ulpscope.lab import Device, Labelled, Progress, Provenance, Result, Steps, cpu_device, weakest
from ulpscope.lab.sources import measured_or_recorded
from ulpscope.scenarios.layer_placement.generator import Params, activations, build_generator
from ulpscope.scenarios.layer_placement.route import Stage, plan_route
from ulpscope.text import duration, percent
from ulpscope.traces.flags import Flags, applied
from ulpscope.traces.kernels import kernel_names
from ulpscope.traces.provenance import Source


@dataclass(frozen=True)
class Cost(Timing):
    kernels: tuple[str, ...]


def placed(stage: Stage, params: Params, device: Device) -> tuple[Callable[..., Any], torch.Tensor]:
    """The stage as a function on a real device, and its input, where the stage expects it."""
    model, x = build_generator(params.seed)
    place, x = device if stage.on_gpu else cpu_device(), activations(model, x)[stage.position]
    if stage.is_transfer:
        return lambda x: x.to(place.torch_device), x if stage.on_gpu else device.put(x)
    return place.put((model[stage.position], x))


def stage_cost(stage: Stage, params: Params, device: Device) -> Labelled[Cost] | None:
    def measure() -> Cost:
        function, x = placed(stage, params, device)
        call, flags = partial(function, x), Flags(conv_tf32=params.conv_tf32)
        place = device if stage.on_gpu or stage.is_transfer else cpu_device()
        timing = place.time(stage.key("time", params.conv_tf32), call, flags=flags)
        assert timing is not None  # only an emulated device can lack one
        with applied(flags):
            kernels = kernel_names(place.torch_device, call)
        return Cost(timing.value.seconds, timing.value.busy, kernels)

    return measured_or_recorded(device, stage.key("cost", params.conv_tf32), Cost, measure)


def costs(params: Params, device: Device) -> Steps[Result]:
    route = plan_route(params, device.is_gpu)
    stages = route.stages
    rows, provenances = [], []
    for index, stage in enumerate(stages):
        yield Progress(index / len(stages), f"Timing {stage.name}")
        if (found := stage_cost(stage, params, device)) is None:
            unrecorded = Provenance(Source.RECORDED, device.name)
            return Result("Kernels and timings were not recorded for this GPU.", unrecorded)
        kind = "Transfer" if stage.is_transfer else f"Layer on the {stage.place}"
        kernels = "\n".join(found.value.kernels)
        rows.append({"stage": stage.name, "kind": kind, **vars(found.value), "kernels": kernels})
        provenances.append(found.provenance)
    table = pd.DataFrame(rows)
    total = float(table.seconds.sum())
    moving = float(table.seconds[table.kind == "Transfer"].sum())
    transfers = (
        f"Transfers take {duration(moving)} of that, or {percent(moving / total)}."
        if moving
        else "There are no transfers."
    )
    before = f" before the error at {route.failure.name}" if route.failure else ""
    notes = []
    if device.is_emulated and any(not stage.on_gpu for stage in route.layers):
        notes.append("The CPU's times were recorded too, on the machine that held that GPU.")
    if table.busy.any():
        notes.append("Something else was using the GPU, so these times may be too long.")
    return Result(
        f"Timed one by one, the stages{before} add up to {duration(total)}. {transfers}",
        weakest(*provenances),
        metrics={"total_seconds": total, "transfer_seconds": moving},
        tables={"costs": table.drop(columns="busy")},
        notes=tuple(notes),
    )
