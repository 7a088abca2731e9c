"""What the placement's figures mean, in words."""

from typing import Any

import pandas as pd

from ulpscope.fixes import TF32_OFF
from ulpscope.lab import Device
from ulpscope.lab.guesses import probably_if
from ulpscope.scenarios.layer_placement.generator import Params
from ulpscope.scenarios.layer_placement.route import Route, Stage
from ulpscope.text import correct_digits, counted, listed, percent, right_to

_NO_AUTOMATIC_MOVES = (
    "PyTorch never moves data for you: a layer's input must be on the same device as its weights."
)


def finding(route: Route, layers: pd.DataFrame, device: Device) -> str:
    on_gpu = [stage.name for stage in route.layers if stage.on_gpu]
    if not on_gpu:
        reason = "" if device.is_gpu else ", which is the chosen device"
        return (
            f"Every layer ran on the CPU{reason}, so nothing was transferred. The output is "
            f"{right_to(layers.total.iloc[-1])}."
        )
    placed = "every layer" if len(on_gpu) == len(layers) else listed(on_gpu)
    worst, last = _worst(layers), layers.iloc[-1]
    probably = probably_if(worst.tf32_guessed if worst.tf32 else layers.tf32_guessed)
    cause = f"{probably}no layer adds more than float32's own rounding"
    if worst.tf32:
        cause = f"{worst.layer} {probably}loses the most, by rounding to TF32"
        cause += ", a shorter and faster format"
    return (
        f"With {placed} on the GPU, the data needs {counted(len(route.transfers), 'transfer')} "
        f"between devices. The output is {right_to(last.total)}, against "
        f"{correct_digits(last.total_all_on_cpu)} on the CPU alone: {cause}."
    )


def explanation(
    route: Route, layers: pd.DataFrame, gap: float, saturated: float
) -> tuple[str, ...]:
    worst = _worst(layers)
    probably = probably_if(worst.tf32_guessed if worst.tf32 else layers.tf32_guessed)
    cause = f"That is ordinary rounding: {probably}no layer here used TF32."
    if worst.tf32:
        cause = (
            f"It {probably}used TF32, which keeps about 3 of float32's 7 digits. Later layers "
            "inherit that error wherever they run. To keep the digits, turn TF32 off:\n"
            f"```python\n{TF32_OFF}\n```"
        )
    hidden = (
        f"**Some pixels can hide gaps.** The final sigmoid squashes {percent(saturated)} of them "
        "to nearly 0 or 1, where both runs look alike. So compare layer by layer."
    )
    transfers = "Here the data stays on one device."
    if route.transfers:
        transfers = "A transfer copies bits exactly: it costs time, but adds no error."
    return (
        f"**Each change of device needs a transfer.** {_NO_AUTOMATIC_MOVES} {transfers}",
        f"**{worst.layer} adds the most error**, on the {worst.device}. {cause}",
        *([hidden] if gap else []),
    )


def _worst(layers: pd.DataFrame) -> Any:
    return layers.iloc[int(layers.added.to_numpy().argmax())]


def about_failure(failure: Stage) -> tuple[str, tuple[str, ...]]:
    """The finding, and its explanation."""
    other, target = ("CPU", "device") if failure.on_gpu else ("GPU", '"cpu"')
    finding = (
        f"Without transfers, PyTorch stops at {failure.name}: its weights are on the "
        f"{failure.place}, but its input is still on the {other}."
    )
    return finding, (
        f"**Nothing moved the data.** {_NO_AUTOMATIC_MOVES} The input was still on the {other} "
        f"when it reached {failure.name}, the first layer with weights on the {failure.place}.",
        "**In the message,** `cuda:0`, `torch.cuda.FloatTensor` and `mps` mean a GPU; `cpu` and "
        "`torch.FloatTensor` mean the CPU.",
        f"**The fix** is `x = x.to({target})` before {failure.name}, and at each later change of "
        "device. Assign the result: `tensor.to()` leaves the old tensor where it was.",
    )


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
