"""Layer placement: some of a model's layers on the GPU, and the rest on the CPU."""

from ulpscope.analysis.measures import FP32_LIMIT
from ulpscope.lab import Fix, Preset, Result, Scenario, Story
from ulpscope.lab.scripts import script_around
from ulpscope.scenarios.layer_placement.costs import costs
from ulpscope.scenarios.layer_placement.experiment import convs_on_gpu, experiment
from ulpscope.scenarios.layer_placement.generator import LAYER_NAMES, Params, placing, run_placed
from ulpscope.scenarios.layer_placement.recorded import record
from ulpscope.scenarios.layer_placement.route import fix_code


def _shows(result: Result, transfers: int, tf32_layers: list[str]) -> bool:
    layers = result.tables["layers"]
    coarse = layers.layer[layers.tf32 & (layers.added > FP32_LIMIT)]
    return result.metrics["transfers"] == transfers and list(coarse) == tf32_layers


PRESETS = (
    Preset(
        "as-reported",
        "One layer",
        placing("conv1"),
        "One layer on the GPU needs two transfers, and its TF32 error reaches every later layer.",
        lambda result: _shows(result, 2, ["conv1"]),
    ),
    Preset(
        "no-transfers",
        "The device error",
        {**placing("conv1"), "leave_out_transfers": True},
        "Without transfers, the first batch norm raises a device error.",
        lambda result: (
            result.tables["route"].iloc[-1][["stage", "kind"]].tolist() == ["norm1", "failed"]
        ),
    ),
    Preset(
        "no-tf32",
        "Without TF32",
        {**placing("conv1"), "conv_tf32": False},
        "With TF32 off, the layer on the GPU adds only float32 rounding.",
        lambda result: _shows(result, 2, []),
    ),
    Preset(
        "every-conv",
        "Every conv",
        placing("conv1", "conv2", "conv3"),
        "Three separate layers need six transfers, and only conv1 uses TF32.",
        lambda result: _shows(result, 6, ["conv1"]),
    ),
    Preset(
        "all-on-gpu",
        "All on the GPU",
        placing(*LAYER_NAMES),
        "The whole model needs only as many transfers as one layer does.",
        lambda result: _shows(result, 2, ["conv1"]),
    ),
)

FIX = Fix(
    {"leave_out_transfers": False},
    code=fix_code(Params()),
    cost="Each transfer takes time. For speed, keep neighbouring layers on one device.",
    summary="add transfers",
    line='x = layer(x.to(device))  # there\nx = x.to("cpu")          # and back',
)

_QUESTION = "How do I run just one layer on the GPU?"
_PROBLEM = (
    "A user moved one layer of an image generator to the GPU, and the next layer raised a device "
    "error."
)

SCENARIO = Scenario(
    name="layer-placement",
    question=_QUESTION,
    params_type=Params,
    experiment=experiment,
    presets=PRESETS,
    fix=FIX,
    story=lambda _: Story(_PROBLEM, rows=[]),  # the main chart is the picture
    details={"costs": costs},
    runs=convs_on_gpu,
    script=lambda params: script_around(run_placed, params, _QUESTION),
    record=record,
)
