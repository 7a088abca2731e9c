"""Each stage's kernels and time, measured on its own, so that any route can be added up."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import pandas as pd
import torch

from ulpscope.devices.base import Timing
from ulpscope.lab import Device, Progress, Provenance, Result, Source, Steps, cpu_device, weakest
from ulpscope.lab.sources import measured_or_recorded
from ulpscope.scenarios.layer_placement.generator import activations, build_generator
from ulpscope.scenarios.layer_placement.params import Params
from ulpscope.scenarios.layer_placement.route import Stage, plan_route
from ulpscope.text import duration, percent
from ulpscope.traces.flags import applied
from ulpscope.traces.kernels import kernel_names


@dataclass(frozen=True)
class Cost(Timing):
    kernels: tuple[str, ...]


class PlacedGenerator:
    """The generator's stages as calls on a real device."""

    def __init__(self, params: Params, device: Device) -> None:
        self.device, self.flags = device, params.flags
        self._model, x = build_generator(params.seed)
        self._inputs = activations(self._model, x)

    def function(self, stage: Stage) -> Callable[[torch.Tensor], torch.Tensor]:
        place = self.device if stage.on_gpu else cpu_device()
        if stage.is_transfer:
            return lambda x: x.to(place.torch_device)
        return place.put(self._model[stage.position])

    def input(self, stage: Stage) -> torch.Tensor:
        starts_on_gpu = stage.on_gpu != stage.is_transfer
        x = self._inputs[stage.position]
        return self.device.put(x) if starts_on_gpu else x

    def measure(self, stage: Stage) -> Cost:
        call = partial(self.function(stage), self.input(stage))
        place = self.device if stage.on_gpu or stage.is_transfer else cpu_device()
        timing = place.time(stage.key("time", self.flags.conv_tf32), call, flags=self.flags)
        assert timing is not None  # only an emulated device can lack one
        with applied(self.flags):
            kernels = kernel_names(place.torch_device, call)
        return Cost(timing.value.seconds, timing.value.busy, kernels)


def costs(params: Params, device: Device) -> Steps[Result]:
    route = plan_route(params, device.is_gpu)
    stages = route.stages
    generator = PlacedGenerator(params, device)
    rows, provenances = [], []
    for index, stage in enumerate(stages):
        yield Progress(index / len(stages), f"Timing {stage.name}")
        key = stage.key("cost", params.conv_tf32)
        found = measured_or_recorded(device, key, Cost, partial(generator.measure, stage))
        if found is None:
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
