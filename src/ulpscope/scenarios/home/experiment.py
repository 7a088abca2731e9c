"""The Home page's example: one convolution, on the CPU and on the device."""

import math
import re
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch.nn import functional

from ulpscope.analysis.measures import doubles, measure_gap
from ulpscope.fixes import TF32_OFF
from ulpscope.lab import Device, Fix, Result, Scenario, Steps, normal
from ulpscope.lab.parameters import random_seed, switch
from ulpscope.lab.runs import Run, measure, result_of
from ulpscope.text import correct_digits, counted

_INPUT_SHAPE = (2, 64, 16, 16)
_WEIGHT_SHAPE = (64, 64, 3, 3)
_DIGITS = 9  # enough to tell any two float32 numbers apart


@dataclass(frozen=True)
class Params:
    conv_tf32: bool = switch(True, "Let the GPU use TF32", "It is on by default, in convolutions.")
    seed: int = random_seed()


def _convolve(input: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return functional.conv2d(input, weight, padding=1)


def experiment(params: Params, device: Device) -> Steps[Result]:
    rng = np.random.default_rng(params.seed)
    inputs = normal(rng, *_INPUT_SHAPE), normal(rng, *_WEIGHT_SHAPE)
    run = Run("Running one convolution", _convolve, inputs, params.conv_tf32)
    measured = yield from measure(run, device)
    cpu, other, exact = map(doubles, (measured.cpu, measured.output, measured.exact))

    gap, word, tf32 = measure_gap(other, cpu), device.word, measured.tf32
    # Where the sides agree, the output shown is the one furthest from the exact answer.
    worst = int(np.argmax(abs(other - (cpu if gap.differing else exact))))
    metrics = {"cpu": cpu[worst], "device": other[worst], "float64": exact[worst]}
    sides = {"Exact": exact[worst], "CPU": cpu[worst], device.series_name: other[worst]}
    answers = _answers(sides, exact[worst])
    _, on_the_cpu, on_the_device = answers["digits"]
    if not gap.differing:
        finding = (
            f"Here one convolution gives the same {gap.total:,} outputs on both sides. Even so, "
            f"this one has only {counted(on_the_cpu, 'correct digit')}."
        )
        if not device.is_gpu:
            finding += " Both sides ran on the CPU: choose a GPU to compare."
    else:
        reason = "" if device.has_tf32 else f", as this {word} has none"
        cause = (
            f"The {word} {tf32.probably}rounded its inputs to TF32, a shorter and faster format."
            if tf32.used
            else f"TF32 was {tf32.probably}not used{reason}: the two only add in different orders."
        )
        finding = (
            f"In its worst output, one convolution gets {counted(on_the_cpu, 'digit')} right on "
            f"the CPU, and {on_the_device} on the {word}. {cause}"
        )
    return result_of(finding, [measured], metrics, answers=answers)


def _answers(sides: dict[str, float], exact: float) -> pd.DataFrame:
    """Each side's value in writing, and how many of its characters and digits are right."""
    places = max(0, _DIGITS - 1 - math.floor(math.log10(abs(exact))))
    texts = [f"{value:.{places}f}".replace("-", "−") for value in sides.values()]
    texts = [text.rjust(max(map(len, texts))) for text in texts]
    rows = []
    for (side, value), text in zip(sides.items(), texts, strict=True):
        right = next((at for at, each in enumerate(text) if each != texts[0][at]), len(text))
        # 1.9999 and 2.0001 share no digit, and yet are close. There the error's size decides.
        if value != exact and (sound := correct_digits(abs(value - exact))):
            right = max(right, min(len(text), text.index(".") + sound))
        digits = len(re.sub(r"\D", "", text[:right]).lstrip("0"))
        remark = "" if side == "Exact" else f"{counted(digits, 'digit')} right"
        rows.append((side, text, right, digits, remark))
    return pd.DataFrame(rows, columns=["side", "text", "right", "digits", "remark"])


SCENARIO = Scenario(
    "home",
    "Same input, different answer. Why?",
    Params,
    experiment,
    presets=(),
    fix=Fix(
        {"conv_tf32": False},
        TF32_OFF,
        "Large convolutions can then take several times as long.",
        summary="stop using TF32",
    ),
)
