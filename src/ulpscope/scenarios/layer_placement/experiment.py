"""Run the generator along its route, and score each layer against float64."""

import copy
from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from ulpscope.analysis.measures import doubles, measure_gap, relative_l2
from ulpscope.lab import Device, Progress, Result, Run, Steps, cpu_device
from ulpscope.lab.guesses import guess_notes, tf32_use
from ulpscope.lab.sources import measured_or_recorded
from ulpscope.scenarios.layer_placement import findings
from ulpscope.scenarios.layer_placement.generator import activations, build_generator
from ulpscope.scenarios.layer_placement.params import Params
from ulpscope.scenarios.layer_placement.route import Route, Stage, plan_route
from ulpscope.traces.provenance import Labelled, Provenance, Source, weakest

SATURATION = 1e-3  # an output this close to 0 or 1 is saturated


def experiment(params: Params, device: Device) -> Steps[Result]:
    yield Progress(0, "Running the generator")
    route = plan_route(params, device.is_gpu)
    model, x = build_generator(params.seed)
    exact_model = copy.deepcopy(model).double()
    with cpu_device().active():
        exact, on_cpu = activations(exact_model, x.double()), activations(model, x)
    rows, provenances, uses, assumed = [], [], [], []
    for stage in route.layers:
        at, given = stage.position, x
        ran = (device if stage.on_gpu else cpu_device()).run(model[at], x, flags=params.flags)
        x, trace = ran.value, ran.trace
        exact_from_here = exact_model[at](given.double())
        uses.append(tf32_use(trace, device))
        rows.append(
            {
                "layer": stage.name,
                "device": stage.place,
                "added": relative_l2(x, exact_from_here),
                "inherited": relative_l2(exact_from_here, exact[at + 1]),
                "total": relative_l2(x, exact[at + 1]),
                "total_all_on_cpu": relative_l2(on_cpu[at + 1], exact[at + 1]),
                "tf32": uses[-1].used,
                "tf32_guessed": uses[-1].guessed,
                "source": str(trace.provenance),
            }
        )
        provenances += [trace.provenance] * stage.on_gpu
        assumed += [stage.name] * (trace.provenance.source is Source.ESTIMATED)
    layers = pd.DataFrame(rows)
    result = Result(
        finding="",
        provenance=weakest(*provenances, Provenance(Source.MEASURED, cpu_device().name)),
        metrics={
            "transfers": len(route.transfers),
            "layers_on_gpu": sum(stage.on_gpu for stage in route.layers),
            "device_error": route.failure is not None,
            "most_error_added": float(layers.added.max()),
        },
        tables={"layers": layers, "route": _route_table(route, on_cpu)},
        notes=findings.notes(params, route, device, assumed) + guess_notes(*uses),
    )
    if route.failure:
        return _failed(result, route.failure, device_error(route.failure, params, device))
    return _finished(result, route, device, x, on_cpu[-1])


def _route_table(route: Route, tensors: list[torch.Tensor]) -> pd.DataFrame:
    """The layers and transfers in order, up to any layer that fails."""
    rows = [(stage, "transfer" if stage.is_transfer else "ran") for stage in route.stages]
    if route.failure:
        rows.append((route.failure, "failed"))
    return pd.DataFrame(
        [
            (stage.position, stage.name, stage.place, kind, tensors[stage.position].nbytes)
            for stage, kind in rows
        ],
        columns=["position", "stage", "device", "kind", "input_bytes"],
    )


def _finished(
    result: Result, route: Route, device: Device, output: torch.Tensor, on_cpu: torch.Tensor
) -> Result:
    placed, gap = doubles(output), measure_gap(output, on_cpu)
    saturated = float(np.mean(np.minimum(placed, 1 - placed) < SATURATION))
    row, column = np.indices(output.shape[-2:]).reshape(2, -1)
    pixels = pd.DataFrame({"row": row, "column": column, "placed": placed, "cpu": doubles(on_cpu)})
    layers = result.tables["layers"]
    return replace(
        result,
        finding=findings.finding(route, layers, device),
        metrics={**result.metrics, "max_abs": gap.max_abs, "saturated_share": saturated},
        tables={**result.tables, "outputs": pixels.assign(difference=pixels.placed - pixels.cpu)},
        explanation=findings.explanation(result.tables["route"], layers, gap, saturated),
    )


def _failed(result: Result, failure: Stage, message: Labelled[str] | None) -> Result:
    tables, note = dict(result.tables), "PyTorch's message for this case was not recorded."
    if message:
        note = f"PyTorch's message ({message.provenance}): {message.value}"
        tables["error"] = pd.DataFrame(
            {"message": [message.value], "source": [str(message.provenance)]}
        )
    return replace(
        result,
        finding=findings.failure_finding(failure),
        tables=tables,
        explanation=findings.failure_explanation(failure),
        notes=(note, *result.notes),
    )


def device_error(failure: Stage, params: Params, device: Device) -> Labelled[str] | None:
    """What PyTorch really raises when this layer's input is on the other device."""

    def provoke() -> str:
        model, x = build_generator(params.seed)
        module, x = model[failure.position], activations(model, x)[failure.position]
        module, x = (device.put(module), x) if failure.on_gpu else (module, device.put(x))
        try:
            module(x)
        except RuntimeError as error:
            # Any further lines are a C++ trace, with this machine's paths in it.
            return f"RuntimeError: {str(error).splitlines()[0]}"
        return "This version of PyTorch raised no error."

    return measured_or_recorded(device, failure.key("error", conv_tf32=True), str, provoke)


def convs_on_gpu(params: Params) -> list[Run]:
    """The convolutions that run on the GPU, each on the input that the CPU would give it."""
    model, x = build_generator(params.seed)
    inputs = activations(model, x)
    return [
        Run(stage.name, model[stage.position], (inputs[stage.position],), params.conv_tf32)
        for stage in plan_route(params).layers
        if stage.on_gpu and stage.layer.is_conv
    ]
