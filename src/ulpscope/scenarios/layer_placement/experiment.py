"""Run the generator along its route, and score each layer against float64."""

import copy

import numpy as np
import pandas as pd
import torch

from ulpscope.analysis.measures import doubles, relative_l2
from ulpscope.lab import Device, Labelled, Result, Run, Steps, cpu_device, measure, result_of
from ulpscope.lab.runs import worst_gap
from ulpscope.lab.sources import measured_or_recorded, on_cpu
from ulpscope.scenarios.layer_placement import findings
from ulpscope.scenarios.layer_placement.costs import placed
from ulpscope.scenarios.layer_placement.generator import Params, activations, build_generator
from ulpscope.scenarios.layer_placement.route import Route, Stage, plan_route

SATURATION = 1e-3  # an output this close to 0 or 1 is saturated


def experiment(params: Params, device: Device) -> Steps[Result]:
    route = plan_route(params, device.is_gpu)
    model, x = build_generator(params.seed)
    exact = on_cpu(activations, copy.deepcopy(model).double(), x.double())
    all_on_cpu = on_cpu(activations, model, x)
    rows, found = [], []
    for at, stage in enumerate(route.layers):
        run = Run(stage.name, model[at], (x,), params.conv_tf32)
        layer = yield from measure(run, device if stage.on_gpu else cpu_device())
        x = layer.output
        rows.append(
            {
                "layer": stage.name,
                "device": stage.place,
                "added": relative_l2(x, layer.exact),
                "inherited": relative_l2(layer.exact, exact[at + 1]),
                "total": relative_l2(x, exact[at + 1]),
                "total_all_on_cpu": relative_l2(all_on_cpu[at + 1], exact[at + 1]),
                "tf32": layer.tf32.used,
                "tf32_guessed": layer.tf32.guessed,
                "source": str(layer.trace.provenance),
            }
        )
        found.append(layer)
    layers = pd.DataFrame(rows)
    tables = {"layers": layers, "route": _route_table(route, all_on_cpu)}
    metrics = {
        "transfers": len(route.transfers),
        "layers_on_gpu": sum(stage.on_gpu for stage in route.layers),
        "device_error": route.failure is not None,
        "most_error_added": float(layers.added.max()),
    }
    assumed = [layer.run.name for layer in found if layer.is_estimate]
    notes = findings.notes(params, route, device, assumed)
    if route.failure:
        note = "PyTorch's message for this case was not recorded."
        if error := device_error(route.failure, params, device):
            note = f"PyTorch's message ({error.provenance}): {error.value}"
            tables["error"] = pd.DataFrame(
                [{"message": error.value, "source": str(error.provenance)}]
            )
        notes = note, *notes
        finding, why = findings.about_failure(route.failure)
    else:
        gap, tables["outputs"] = worst_gap(x, all_on_cpu[-1]), _pixels(x, all_on_cpu[-1])
        saturated = float(np.mean(doubles(torch.minimum(x, 1 - x)) < SATURATION))
        metrics |= {"max_abs": gap, "saturated_share": saturated}
        finding = findings.finding(route, layers, device)
        why = findings.explanation(route, layers, gap, saturated)
    # The result names the GPU, unless no layer ran there.
    on_gpu = [layer for layer, stage in zip(found, route.layers, strict=True) if stage.on_gpu]
    return result_of(finding, on_gpu or found, metrics, why, (), notes, **tables)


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


def _pixels(output: torch.Tensor, expected: torch.Tensor) -> pd.DataFrame:
    row, column = np.indices(output.shape[-2:]).reshape(2, -1)
    own, cpu = doubles(output), doubles(expected)
    return pd.DataFrame(
        {"row": row, "column": column, "placed": own, "cpu": cpu, "difference": own - cpu}
    )


def device_error(failure: Stage, params: Params, device: Device) -> Labelled[str] | None:
    """What PyTorch really raises when this layer's input is on the other device."""

    def provoke() -> str:
        layer, x = placed(failure, params, device)
        try:
            layer(x.cpu() if failure.on_gpu else device.put(x))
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
        if stage.on_gpu and stage.is_conv
    ]
