"""The Home page's example: one convolution, on the CPU and on the device."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch.nn import functional

from ulpscope.analysis.measures import doubles, in_float64, measure_gap
from ulpscope.lab import Device, Flags, Progress, Result, Scenario, Steps, normal, on_cpu
from ulpscope.lab.guesses import guess_notes, tf32_use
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
    cpu, other = doubles(on_cpu(_convolve, *inputs)), doubles(on_device.value)
    exact = doubles(in_float64(_convolve, *inputs))

    gap, word = measure_gap(other, cpu), device.word
    tf32 = tf32_use(on_device.trace, device)
    cpu_error, own_error = (number(measure_gap(each, exact).max_abs) for each in (cpu, other))
    if not gap.differing:
        finding = (
            f"Here one convolution gives the same {gap.total:,} outputs on both sides. Both still "
            f"miss the float64 answer, by up to {cpu_error}."
        )
        finding += " Both sides ran on the CPU: choose a GPU to compare." * (not device.is_gpu)
    else:
        reason = f", as this {word} has none" * (not device.has_tf32)
        cause = (
            f"The {word} {tf32.probably}rounded its inputs to TF32, a shorter format that PyTorch "
            "allows in convolutions by default."
            if tf32.used
            else f"TF32 was {tf32.probably}not used{reason}: each side has its own float32 "
            "routine, which rounds in its own way."
        )
        finding = (
            f"One convolution misses the float64 answer by up to {cpu_error} on the CPU, and by up "
            f"to {own_error} on the {word}. {cause}"
        )
    shown = np.linspace(0, gap.total - 1, _SHOWN).astype(int)
    errors = pd.concat(
        pd.DataFrame(
            {"side": side, "output": range(1, _SHOWN + 1), "error": abs(values - exact)[shown]}
        )
        for side, values in (("CPU", cpu), (device.series_name, other))
    )
    # Where the sides agree, the figures show how they miss float64.
    worst = int(np.argmax(abs(other - (cpu if gap.differing else exact))))
    metrics = {"cpu": cpu[worst], "device": other[worst], "float64": exact[worst]}
    return Result(
        finding, on_device.provenance, metrics, {"errors": errors}, notes=guess_notes(tf32)
    )


SCENARIO = Scenario("home", "Same input, different answer. Why?", Params, experiment, presets=())
