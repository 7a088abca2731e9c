"""The fuzzer: its ranges, and one trial drawn from them and scored."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from ulpscope.lab import Measured, ParameterError, Run, normal, worst_gap
from ulpscope.lab.parameters import choice, integer, random_seed, real, switch
from ulpscope.lab.sizes import require_fits

RANGES = ("channels", "size", "padding", "kernel", "dilation", "stride")
_CHANNEL_STOPS = (1, 2, 3, 4, 5, 8, 16, 32, 64, 128)


@dataclass(frozen=True)
class Params:
    trials: int = integer(
        100, 1, 20_000, "Trials", "Random convs to try.", (1, 100, 300, 1000, 2000, 6000, 20_000)
    )
    first_trial: int = integer(
        0, 0, 10**6, "First trial", "A trial's number and the seed decide its conv and its data."
    )
    min_channels: int = integer(
        8, 1, 128, "Fewest channels", "Input channels summed into each output.", _CHANNEL_STOPS
    )
    max_channels: int = integer(
        64, 1, 128, "Most channels", "Input channels summed into each output.", _CHANNEL_STOPS
    )
    channel_steps: str = choice(
        "doubling",
        {"every": "Every count", "doubling": "Doubling from the fewest"},
        "Channel counts",
        "Draw any count in the range, or only the fewest times 1, 2, 4 and so on.",
    )
    out_channels: int = integer(1, 1, 8, "Output channels", "Filters in each conv.")
    min_size: int = integer(15, 1, 64, "Smallest input", "Height and width, before padding.")
    max_size: int = integer(25, 1, 64, "Largest input", "Height and width, before padding.")
    min_padding: int = integer(1, 0, 8, "Least padding", "Width of the constant border.")
    max_padding: int = integer(5, 0, 8, "Most padding", "Width of the constant border.")
    min_kernel: int = integer(1, 1, 7, "Smallest filter", "The filter's height and width.")
    max_kernel: int = integer(5, 1, 7, "Largest filter", "The filter's height and width.")
    min_dilation: int = integer(
        1, 1, 8, "Least dilation", "Spacing between the pixels that it reads."
    )
    max_dilation: int = integer(
        4, 1, 8, "Most dilation", "Spacing between the pixels that it reads."
    )
    min_stride: int = integer(1, 1, 8, "Least stride", "The filter's step.")
    max_stride: int = integer(5, 1, 8, "Most stride", "The filter's step.")
    max_fill: float = real(10, 0, 1000, "Largest border value", "Drawn from 0 up to this.")
    weights: str = choice(
        "constant",
        {"constant": "One value, repeated", "random": "Each one random"},
        "Weights in a filter",
        "One positive value for the whole filter, as reported, or each drawn alone, with any sign.",
    )
    max_weight: float = real(10, 0.001, 1000, "Largest weight", "No weight's size passes this.")
    tolerance: str = choice(
        "absolute",
        {"absolute": "Fixed", "scaled": "Scaled to each sum"},
        "Tolerance",
        "A fixed limit on the gap, or the most that float32 rounding could do to that trial.",
    )
    atol: float = real(1e-3, 1e-9, 100, "Fixed tolerance", "A gap of this size fails.")
    conv_tf32: bool = switch(True, "Allow TF32 in convs", "torch.backends.cudnn.allow_tf32")
    seed: int = random_seed()


def channel_counts(params: Params) -> list[int]:
    if params.channel_steps == "every":
        return list(range(params.min_channels, params.max_channels + 1))
    doublings = (params.max_channels // params.min_channels).bit_length()
    return [params.min_channels * 2**power for power in range(doublings)]


def draw_trial(params: Params, index: int) -> tuple[dict[str, Any], Run]:
    """A trial's settings, and its conv with a padded input. No other trial affects them."""
    rng = np.random.default_rng([params.seed, index])
    trial: dict[str, Any] = {
        name: int(rng.integers(getattr(params, f"min_{name}"), getattr(params, f"max_{name}") + 1))
        for name in ("size", "padding", "kernel", "dilation", "stride")
    }
    trial["fill"] = rng.uniform(0, params.max_fill)
    constant = rng.uniform(0, params.max_weight)
    counts = channel_counts(params)
    trial["channels"] = counts[rng.integers(len(counts))]
    x = normal(rng, 1, trial["channels"], trial["size"], trial["size"])
    shape = (params.out_channels, trial["channels"], trial["kernel"], trial["kernel"])
    if params.weights == "constant":
        weight = np.full(shape, constant)
    else:
        weight = rng.uniform(-params.max_weight, params.max_weight, shape)
    padded = functional.pad(x, [trial["padding"]] * 4, value=trial["fill"])
    conv = partial(functional.conv2d, stride=trial["stride"], dilation=trial["dilation"])
    inputs = padded, torch.from_numpy(weight.astype(np.float32))
    return trial, Run(f"Trial {index}", conv, inputs, params.conv_tf32)


def random_convs(params: Params) -> Iterator[Run]:
    for index in range(params.first_trial, params.first_trial + params.trials):
        yield draw_trial(params, index)[1]


def rounding_limit(run: Run) -> float:
    """The most that two float32 sums of the same products can differ by, to first order.

    In any order, each is within terms * eps / 2 of the exact sum, times the sum of the sizes.
    """
    x, weight = (each.abs().double() for each in run.inputs)
    return float(weight[0].numel() * torch.finfo(torch.float32).eps * run.function(x, weight).max())


def score(params: Params, trial: Measured) -> dict[str, Any]:
    """The test itself, under both tolerances."""
    gap, limit = worst_gap(trial.output, trial.cpu), rounding_limit(trial.run)
    scored = {"failed_absolute": gap >= params.atol, "failed_scaled": gap > limit}
    failed = scored[f"failed_{params.tolerance}"]
    return {"max_abs": gap, "rounding_limit": limit, **scored, "failed": failed}


def totals(params: Params, scores: list[dict[str, Any]]) -> dict[str, float]:
    gaps = [each["max_abs"] for each in scores]
    return {
        "failed_trials": sum(each["failed"] for each in scores),
        "max_abs": max(gaps),
        "failed_absolute": sum(each["failed_absolute"] for each in scores),
        "failed_scaled": sum(each["failed_scaled"] for each in scores),
        "worst_trial": params.first_trial + gaps.index(max(gaps)),
    }


def figures(params: Params, measured: Iterable[Measured]) -> dict[str, float]:
    return totals(params, [score(params, trial) for trial in measured])


def only_trial(params: Params, index: int) -> Params:
    return replace(params, first_trial=index, trials=1)


def check(params: Params) -> None:
    for name in RANGES:
        low, high = getattr(params, f"min_{name}"), getattr(params, f"max_{name}")
        if low > high:
            raise ParameterError(
                f"{{min_{name}}} ({low}) must not be above {{max_{name}}} ({high})"
            )
    smallest = params.min_size + 2 * params.min_padding
    if params.max_dilation * (params.max_kernel - 1) >= smallest:
        raise ParameterError(
            f"{{max_kernel}} {params.max_kernel} with {{max_dilation}} {params.max_dilation} does "
            f"not fit in {{min_size}} {params.min_size} with {{min_padding}} {params.min_padding}"
        )
    # The float64 conv unfolds its input, to one value for each product.
    largest = params.max_size + 2 * params.max_padding
    unfolded = params.max_channels * (params.max_kernel * largest // params.min_stride) ** 2
    require_fits(unfolded, "max_channels", "max_size", "max_kernel")


def work(params: Params) -> int:
    """Multiply-adds, on average."""
    check(params)  # an empty range has no average

    def mean_of_power(name: str, power: int) -> float:
        low, high = getattr(params, f"min_{name}"), getattr(params, f"max_{name}")
        return float(np.mean(np.arange(low, high + 1.0) ** power))

    side = mean_of_power("size", 1) + 2 * mean_of_power("padding", 1)
    terms = float(np.mean(channel_counts(params))) * mean_of_power("kernel", 2)
    outputs = params.out_channels * side**2 * mean_of_power("stride", -2)
    return round(params.trials * terms * outputs)
