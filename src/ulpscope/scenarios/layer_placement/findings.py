"""What the placement's figures mean, in words."""

from typing import Any

import pandas as pd

from ulpscope.analysis.measures import Gap
from ulpscope.lab import Device
from ulpscope.scenarios.layer_placement.params import Params
from ulpscope.scenarios.layer_placement.route import Route, Stage
from ulpscope.text import counted, listed, number, percent

_NO_AUTOMATIC_MOVES = (
    "PyTorch never moves a layer's input for you: a layer's weights and its input must be on one "
    "device, and its output stays there."
)


def finding(route: Route, layers: pd.DataFrame, gap: Gap, device: Device) -> str:
    on_gpu = [stage.name for stage in route.layers if stage.on_gpu]
    if not on_gpu:
        reason = "" if device.is_gpu else ", which is the chosen device"
        return (
            f"Every layer ran on the CPU{reason}, so nothing was transferred, and no layer added "
            f"{_only_rounding(layers)}."
        )
    placed = "every layer" if len(on_gpu) == len(layers) else listed(on_gpu)
    worst = _worst(layers)
    if worst.tf32:
        error = f"{worst.layer} adds the most relative error, {number(worst.added)}, "
        error += f"{'probably ' * bool(worst.tf32_guessed)}by rounding to TF32"
    else:
        error = f"{_probably(layers)}no layer adds {_only_rounding(layers)}"
    outcome = (
        f"the worst pixel ends {number(gap.max_abs)} from the CPU's"
        if gap.differing
        else "the picture equals the CPU's"
    )
    transfers = counted(len(route.transfers), "transfer")
    return f"With {placed} on the GPU, the data needs {transfers}; {error}, and {outcome}."


def _only_rounding(layers: pd.DataFrame) -> str:
    return f"more than float32's own rounding (a relative error up to {number(layers.added.max())})"


def _probably(layers: pd.DataFrame) -> str:
    return "probably " * bool(layers.tf32_guessed.any())


def explanation(
    route: pd.DataFrame, layers: pd.DataFrame, gap: Gap, saturated: float
) -> tuple[str, ...]:
    worst, last = _worst(layers), layers.iloc[-1]
    if worst.tf32:
        cause = (
            f"Its kernel {'probably ' * bool(worst.tf32_guessed)}"
            "used **TF32**, which keeps 11 of "
            "float32's 24 significant bits, and which PyTorch allows in convolutions by default. "
            "Later layers inherit that error wherever they run."
        )
    else:
        cause = f"That is ordinary float32 rounding: {_probably(layers)}no kernel here used TF32."
    all_on_cpu = f"; with every layer on the CPU it is {number(last.total_all_on_cpu)}"
    return (
        f"**Each change of device needs a transfer.** {_NO_AUTOMATIC_MOVES} {_transfers(route)}",
        "**Error added and error inherited.** A layer's *added* error compares its output with "
        "the same layer in float64, on the very same input. Its *inherited* error is what that "
        "float64 layer still gets wrong, because its input was already off. Both are relative: "
        "the length of the error over the length of the float64 output.",
        f"**{worst.layer} adds the most**, {number(worst.added)}, on the {worst.device}. {cause} "
        f"The picture's total error is {number(last.total)}"
        f"{all_on_cpu * ('GPU' in set(layers.device))}.",
        *[_hidden_gaps(gap, saturated)] * bool(gap.differing),
    )


def _hidden_gaps(gap: Gap, saturated: float) -> str:
    return (
        f"**The picture hides gaps.** {percent(saturated)} of its pixels are within 0.001 of 0 or "
        "1, where the sigmoid is nearly flat and squashes any difference. "
        f"{gap.differing:,} of {gap.total:,} pixels differ from the CPU's. So compare layer by "
        "layer, and not only at the end."
    )


def _transfers(route: pd.DataFrame) -> str:
    transfers = route[route.kind == "transfer"]
    if transfers.empty:
        return "Here the data stays on one device, so there is no transfer."
    return (
        f"Here there are {len(transfers)} transfers, of {transfers.input_bytes.sum():,} bytes in "
        "all, counting from an input on the CPU to an output on the CPU. A transfer copies bits "
        "exactly: it costs time, but adds no error."
    )


def _worst(layers: pd.DataFrame) -> Any:
    return layers.iloc[int(layers.added.to_numpy().argmax())]


def failure_finding(failure: Stage) -> str:
    return (
        f"Without transfers, PyTorch stops at {failure.name}: its weights are on the "
        f"{failure.place}, but its input is still on the {_other_place(failure)}."
    )


def failure_explanation(failure: Stage) -> tuple[str, ...]:
    other, target = _other_place(failure), "device" if failure.on_gpu else '"cpu"'
    return (
        f"**Nothing moved the data.** {_NO_AUTOMATIC_MOVES} The input began on the {other}, with "
        f"conv1, so it was still there when it reached {failure.name}, a "
        f"`{failure.layer.kind}` on the {failure.place}.",
        "**Reading the message.** `cuda:0`, `torch.cuda.FloatTensor` and `mps` mean a tensor on a "
        "GPU; `cpu` and `torch.FloatTensor` mean one on the CPU. The layer that raises the error "
        "is not at fault: it is only the first with weights on the other device. ReLU and Sigmoid "
        "have no weights, so they never raise it.",
        f"**The fix** is `x = x.to({target})` before {failure.name}, and a transfer at each later "
        "change of device. Assign the result: `module.to()` moves a module in place, but "
        "`tensor.to()` returns a new tensor and leaves the old one where it was.",
    )


def _other_place(stage: Stage) -> str:
    return "CPU" if stage.on_gpu else "GPU"


def notes(params: Params, route: Route, device: Device, assumed: list[str]) -> tuple[str, ...]:
    """`assumed` names the layers whose trace is only an estimate."""
    if not device.is_gpu:
        return ("Choose a GPU, real or emulated, to see transfers and the device error.",)
    found = []
    if displaced := [
        each.name for each in route.layers if each.on_gpu != (each.name in params.on_gpu)
    ]:
        found.append(
            f"Without transfers, {listed(displaced)} ran on the {route.layers[0].place}, and not "
            "where you chose. A layer with no weights runs wherever its input is."
        )
    if assumed:
        found.append(
            f"For {listed(assumed)}, this GPU's exact arithmetic is not known, so the last bits "
            "may differ from a real run's."
        )
    if not device.has_tf32:
        found.append("This GPU has no TF32, so allowing it changes nothing.")
    return tuple(found)
