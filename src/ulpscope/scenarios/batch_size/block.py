"""The depthwise-separable block: its parameters, tensors and calls."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch.nn import functional

from ulpscope.lab import Flags, InputError, Workload, default_weights, normal
from ulpscope.lab.parameters import integer, random_seed, real, switch
from ulpscope.lab.sizes import conv_output_size, require_fits

BATCHES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256)
STAGES = ("1×1 conv", "Depthwise conv", "Sum over depth", "Bias")


@dataclass(frozen=True)
class Params:
    batch: int = integer(4, 1, 256, "Batch size", "Samples that go through together.", BATCHES)
    size: int = integer(
        16, 1, 64, "Input size", "Each sample's height and width.", (4, 8, 16, 24, 32, 64)
    )
    in_channels: int = integer(12, 1, 256, "Input channels", "Terms in each sum of the 1×1 conv.")
    out_channels: int = integer(2, 1, 32, "Output channels", "Channels that the block returns.")
    depth: int = integer(9, 1, 32, "Depth", "Filtered channels added into each output channel.")
    kernel: int = integer(3, 1, 7, "Filter size", "The depthwise filter's height and width.")
    stride: int = integer(1, 1, 4, "Stride", "The depthwise filter's step.")
    padding: int = integer(1, 0, 4, "Padding", "Zeros around the depthwise conv's input.")
    bias: float = real(0, -1000, 1000, "Bias", "Added to every output at the end.")
    conv_tf32: bool = switch(True, "Allow TF32 in convs", "torch.backends.cudnn.allow_tf32")
    seed: int = random_seed()

    @property
    def flags(self) -> Flags:
        return Flags(conv_tf32=self.conv_tf32)


def make_inputs(params: Params, batch: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The input is drawn last, so that a larger batch only adds samples at the end."""
    rng = np.random.default_rng(params.seed)
    hidden = params.out_channels * params.depth
    pointwise = default_weights(rng, params.in_channels, hidden, params.in_channels, 1, 1)
    depthwise = default_weights(rng, params.kernel**2, hidden, 1, params.kernel, params.kernel)
    return normal(rng, batch, params.in_channels, params.size, params.size), pointwise, depthwise


def run_block(
    params: Params, x: torch.Tensor, pointwise: torch.Tensor, depthwise: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    """The values after each stage. The last is the block's output."""
    mixed = functional.conv2d(x, pointwise)
    filtered = functional.conv2d(
        mixed, depthwise, stride=params.stride, padding=params.padding, groups=len(depthwise)
    )
    summed = filtered.view(len(x), params.out_channels, params.depth, *filtered.shape[2:]).sum(2)
    return mixed, filtered, summed, summed + float(np.float32(params.bias))


def input_shapes(params: Params) -> tuple[tuple[int, ...], ...]:
    """Those of the tensors from `make_inputs`."""
    hidden = params.out_channels * params.depth
    return (
        (params.batch, params.in_channels, params.size, params.size),
        (hidden, params.in_channels, 1, 1),
        (hidden, 1, params.kernel, params.kernel),
    )


def largest_tensor(params: Params) -> int:
    side = max(params.size, _output_size(params))
    return params.batch * side**2 * max(params.in_channels, params.out_channels * params.depth)


def multiply_adds_per_sample(params: Params) -> int:
    pointwise = params.in_channels * params.size**2
    depthwise = (params.kernel * _output_size(params)) ** 2
    return params.out_channels * params.depth * (pointwise + depthwise)


def check(params: Params) -> None:
    if _output_size(params) < 1:
        raise InputError(
            f"kernel {params.kernel} does not fit in size {params.size} "
            f"with padding {params.padding}"
        )
    require_fits(largest_tensor(params), "batch", "size", "in_channels", "out_channels", "depth")


def workloads(params: Params) -> tuple[Workload, ...]:
    return tuple(
        Workload(
            f"Batch {batch}", partial(run_block, params), make_inputs(params, batch), params.flags
        )
        for batch in dict.fromkeys((params.batch, 1))
    )


def _output_size(params: Params) -> int:
    return conv_output_size(params.size, params.kernel, params.stride, params.padding)
