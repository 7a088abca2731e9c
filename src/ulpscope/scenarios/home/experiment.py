"""The Home page's example: one convolution, on the CPU and on the device."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch.nn import functional

from ulpscope.analysis.measures import doubles, in_float64, measure_gap
from ulpscope.lab import Device, Flags, Progress, Result, Scenario, Steps, cpu_device, normal
from ulpscope.lab.parameters import random_seed, switch
from ulpscope.text import number

_INPUT_SHAPE = (2, 64, 16, 16)
_WEIGHT_SHAPE = (64, 64, 3, 3)
_SHOWN = 48


@dataclass(frozen=True)
class Params:
    conv_tf32: bool = switch(True, "Allow TF32 in convs", "On is PyTorch's default.")
    seed: int = random_seed()


def _convolve(input: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return functional.conv2d(input, weight, padding=1)


def experiment(params: Params, device: Device) -> Steps[Result]:
    yield Progress(0, "Running one convolution")
    rng = np.random.default_rng(params.seed)
    inputs = normal(rng, *_INPUT_SHAPE), normal(rng, *_WEIGHT_SHAPE)
    on_device = device.run(_convolve, *inputs, flags=Flags(conv_tf32=params.conv_tf32))
    cpu, other = doubles(cpu_device().run(_convolve, *inputs).value), doubles(on_device.value)
    exact = doubles(in_float64(_convolve, *inputs))

    gap, word = measure_gap(other, cpu), device.word
    if not gap.differing:
        finding = (
            f"Here one convolution gives the same {gap.total:,} outputs on both sides. Both still "
            f"miss the float64 answer, by up to {number(measure_gap(cpu, exact).max_abs)}."
        )
    else:
        cause = (
            f"The {word} rounded its inputs to TF32, a shorter format that PyTorch allows in "
            "convolutions by default."
            if on_device.trace.used_tf32.value
            else "TF32 was not used: the two sides only add and round in different orders."
        )
        finding = (
            f"One convolution gives {gap.differing:,} different outputs of {gap.total:,} on the "
            f"CPU and the {word}, up to {number(gap.max_abs)} apart. {cause}"
        )
    shown = np.linspace(0, gap.total - 1, _SHOWN).astype(int)
    errors = pd.concat(
        pd.DataFrame(
            {"side": side, "output": range(1, _SHOWN + 1), "error": abs(values - exact)[shown]}
        )
        for side, values in (("CPU", cpu), (device.series_name, other))
    )
    worst = int(np.argmax(abs(other - cpu)))
    metrics = {"cpu": cpu[worst], "device": other[worst], "float64": exact[worst]}
    return Result(finding, on_device.provenance, metrics, {"errors": errors})


SCENARIO = Scenario("home", "Same input, different answer. Why?", Params, experiment, presets=())
