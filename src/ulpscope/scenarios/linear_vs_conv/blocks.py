"""One block written twice: its parameters, its tensors, and a picture of both versions."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

from ulpscope.lab import Data, Measured, Operation, Run, Story, default_weights, normal, worst_gap
from ulpscope.lab.parameters import integer, random_seed, switch
from ulpscope.lab.sizes import require_short_call

_POWERS = tuple(2**power for power in range(12))


@dataclass(frozen=True)
class Params:
    conv_tf32: bool = switch(True, "Allow TF32 in convs", "torch.backends.cudnn.allow_tf32")
    matmul_tf32: bool = switch(
        False, "Allow TF32 in Linear", "torch.backends.cuda.matmul.allow_tf32"
    )
    batch: int = integer(64, 1, 2048, "Batch size", "Samples that go through together.", _POWERS)
    channels: int = integer(512, 1, 2048, "Channels", "The block's inputs and outputs.", _POWERS)
    hidden: int = integer(64, 1, 2048, "Hidden channels", "Between its two layers.", _POWERS)
    seed: int = random_seed()


def make_inputs(params: Params) -> tuple[torch.Tensor, ...]:
    """The input, then each layer's weight and bias."""
    rng = np.random.default_rng(params.seed)
    layers = [
        default_weights(rng, fan_in, *shape)
        for fan_in, fan_out in ((params.channels, params.hidden), (params.hidden, params.channels))
        for shape in ((fan_out, fan_in), (fan_out,))
    ]
    return normal(rng, params.batch, params.channels), *layers


def with_linear(x: torch.Tensor, *layers: torch.Tensor) -> torch.Tensor:
    hidden = functional.linear(x, layers[0], layers[1]).relu()
    return functional.linear(hidden, layers[2], layers[3]).sigmoid()


def with_conv(x: torch.Tensor, *layers: torch.Tensor) -> torch.Tensor:
    hidden = functional.conv2d(x[..., None, None], layers[0][..., None, None], layers[1]).relu()
    return functional.conv2d(hidden, layers[2][..., None, None], layers[3]).sigmoid().flatten(1)


def both_versions(params: Params) -> list[Run]:
    inputs = make_inputs(params)
    return [
        Run("Linear", with_linear, inputs, matmul_tf32=params.matmul_tf32),
        Run("Conv", with_conv, inputs, conv_tf32=params.conv_tf32),
    ]


def figures(params: Params, measured: Iterable[Measured]) -> dict[str, float]:
    linear, conv = measured
    gaps = (linear.output.double() - conv.output).abs()
    return {
        "sum_abs": gaps.sum().item(),
        "mean_abs": gaps.mean().item(),
        "max_abs": gaps.max().item(),
        "outputs": gaps.numel(),
        "linear_error": worst_gap(linear.output, linear.exact),
        "conv_error": worst_gap(conv.output, conv.exact),
    }


def check_steps(params: Params) -> None:
    work = 2 * params.batch * params.channels * params.hidden
    values = params.batch * max(params.channels, params.hidden)
    require_short_call(values, work, "batch", "channels", "hidden")


def story(params: Params) -> Story:
    def row(layer: str, allowed: bool, *sides: int) -> list[Data | Operation]:
        step = Operation(layer, marked=allowed)
        outer = params.batch, params.channels, *sides
        hidden = Data("ReLU", (params.batch, params.hidden, *sides))
        return [Data("Input", outer), step, hidden, step, Data("Sigmoid", outer)]

    return Story(
        "With the same weights, `Linear` and 1×1 `Conv2d` layers do the same arithmetic. Yet a "
        "user added up the gaps between their outputs, and got 0.4.",
        [row("Linear", params.matmul_tf32), row("1×1 conv", params.conv_tf32, 1, 1)],
        "A dashed step may use TF32.",
    )
