"""The reported block, or a visitor's own Conv2d or Linear: its parameters, tensors and calls."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

from ulpscope.lab import Measured, ParameterError, Run, default_weights, normal, worst_gap
from ulpscope.lab.parameters import choice, integer, random_seed, real, switch
from ulpscope.lab.sizes import WHOLE_BATCH, require_fits, require_short_call
from ulpscope.ops.dot.geometry import Conv2d, Geometry, Linear

BATCHES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256)
LAYERS = {"block": "Depthwise-separable conv", "conv": "My own Conv2d", "linear": "My own Linear"}
STAGES = {
    "block": ("1×1 conv", "Depthwise conv", "Sum over depth", "Bias"),
    "conv": ("conv",),
    "linear": ("Linear",),
}
_SHARED = ("layer", "batch", "in_channels", "out_channels", "seed")
_WINDOW = ("size", "kernel", "stride", "padding", "conv_tf32")
# The parameters that each kind of layer reads.
USES = {
    "block": (*_SHARED, *_WINDOW, "depth", "bias"),
    "conv": (*_SHARED, *_WINDOW, "dilation", "groups", "has_bias"),
    "linear": (*_SHARED, "rows", "has_bias", "matmul_tf32"),
}


@dataclass(frozen=True)
class Params:
    batch: int = integer(4, 1, 256, "Batch size", "Samples that go through together.", BATCHES)
    size: int = integer(
        16, 1, 512, "Input size", "Each sample's height and width.", (4, 8, 16, 24, 32, 64)
    )
    in_channels: int = integer(12, 1, 16_384, "Input channels", "For a Linear, its in_features.")
    out_channels: int = integer(2, 1, 65_536, "Output channels", "For a Linear, its out_features.")
    depth: int = integer(9, 1, 32, "Depth", "Filtered channels added into each output channel.")
    kernel: int = integer(3, 1, 32, "Filter size", "The filter's height and width: kernel_size.")
    stride: int = integer(1, 1, 32, "Stride", "The filter's step.")
    padding: int = integer(1, 0, 32, "Padding", "Zeros around the filter's input.")
    bias: float = real(0, -1000, 1000, "Bias", "Added to every output at the end.")
    conv_tf32: bool = switch(True, "Allow TF32 in convs", "torch.backends.cudnn.allow_tf32")
    seed: int = random_seed()
    layer: str = choice("block", LAYERS, "Layer", "What each batch is sent through.")
    dilation: int = integer(
        1, 1, 32, "Dilation", "Spacing between the pixels that the filter reads."
    )
    groups: int = integer(1, 1, 16_384, "Groups", "As in Conv2d. It must divide both channels.")
    has_bias: bool = switch(True, "Has a bias", "As bias=True in Conv2d and Linear.")
    rows: int = integer(
        1, 1, 4096, "Rows per sample", "Such as a sequence's tokens.", (1, 4, 16, 64, 128, 512)
    )
    matmul_tf32: bool = switch(
        False, "Allow TF32 in matmuls", "torch.backends.cuda.matmul.allow_tf32, off by default."
    )

    @property
    def allows_tf32(self) -> bool:
        return self.matmul_tf32 if self.layer == "linear" else self.conv_tf32

    @property
    def extent(self) -> str:
        """The parameter that sets how large one sample is."""
        return "rows" if self.layer == "linear" else "size"


def input_shapes(params: Params, batch: int) -> list[tuple[int, ...]]:
    """The input's, and then those of the layer's own tensors."""
    channels, filters, window = params.in_channels, params.out_channels, (params.kernel,) * 2
    image = (batch, channels, params.size, params.size)
    bias: list[tuple[int, ...]] = [(filters,)] if params.has_bias else []
    if params.layer == "linear":
        return [(batch, params.rows, channels), (filters, channels), *bias]
    if params.layer == "conv":
        return [image, (filters, channels // params.groups, *window), *bias]
    hidden = filters * params.depth
    return [image, (hidden, channels, 1, 1), (hidden, 1, *window)]


def make_inputs(params: Params, batch: int) -> tuple[torch.Tensor, ...]:
    """The input is drawn last, so that a larger batch only adds samples at the end."""
    rng = np.random.default_rng(params.seed)
    x_shape, *shapes = input_shapes(params, batch)
    weights = [
        default_weights(rng, int(np.prod(shape[1:] or shapes[0][1:])), *shape) for shape in shapes
    ]
    return normal(rng, *x_shape), *weights


def run_block(params: Params, x: torch.Tensor, *weights: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The values after each stage. The last is the output."""
    first, second = weights[0], weights[1] if len(weights) > 1 else None
    if params.layer == "linear":
        return (functional.linear(x, first, second),)
    if params.layer == "conv":
        step = params.stride, params.padding
        return (functional.conv2d(x, first, second, *step, params.dilation, params.groups),)
    mixed, filtered = mix_and_filter(params, x, *weights)
    return mixed, filtered, *merge_channels(params, filtered)


def mix_and_filter(
    params: Params, x: torch.Tensor, *weights: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The block's two convs. Each of their channels needs only its own weights."""
    mixed = functional.conv2d(x, weights[0])
    step = params.stride, params.padding
    return mixed, functional.conv2d(mixed, weights[1], None, *step, groups=len(weights[1]))


def merge_channels(params: Params, filtered: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The block's sum, and then its bias."""
    summed = filtered.view(len(filtered), -1, params.depth, *filtered.shape[2:]).sum(2)
    return summed, (summed + float(np.float32(params.bias)) if params.bias else summed)


def alone_and_in_batch(params: Params) -> list[Run]:
    def output(*inputs: torch.Tensor) -> torch.Tensor:
        return run_block(params, *inputs)[-1]

    flags = params.conv_tf32, params.matmul_tf32
    batches = sorted({1, params.batch})
    return [Run(f"Batch {size}", output, make_inputs(params, size), *flags) for size in batches]


def figures(params: Params, measured: Iterable[Measured]) -> dict[str, float]:
    runs = list(measured)
    alone, in_batch = runs[0], runs[-1]
    return {
        "max_abs": worst_gap(in_batch.output, in_batch.cpu),
        "max_abs_alone": worst_gap(alone.output, alone.cpu),
        "differing": int((in_batch.output != in_batch.cpu).sum()),
        "outputs": in_batch.output.numel(),
        "first_sample_max_abs": worst_gap(in_batch.output[0], alone.output[0]),
        "first_sample_differing": int((in_batch.output[0] != alone.output[0]).sum()),
        "first_sample_error": worst_gap(in_batch.output[0], in_batch.exact[0]),
        "first_sample_error_alone": worst_gap(alone.output[0], in_batch.exact[0]),
        "cpu_error": worst_gap(in_batch.cpu, in_batch.exact),
        "device_error": worst_gap(in_batch.output, in_batch.exact),
    }


def geometries(params: Params) -> list[Geometry]:
    """The sizes of each matmul or conv, for one sample."""
    x, first, *others = input_shapes(params, 1)
    if params.layer == "linear":
        return [Linear(x[1:], first)]
    step = (params.stride,) * 2, (params.padding,) * 2
    if params.layer == "conv":
        return [Conv2d(x, first, *step, (params.dilation,) * 2, params.groups)]
    mixing = Conv2d(x, first)
    return [mixing, Conv2d(mixing.output_shape, others[0], *step, groups=mixing.filters)]


def values_per_sample(params: Params) -> int:
    """In the largest input or output."""
    shapes = ((each.input_shape, each.output_shape) for each in geometries(params))
    return max(math.prod(shape) for pair in shapes for shape in pair)


def multiply_adds_per_sample(params: Params) -> int:
    return sum(each.multiply_adds for each in geometries(params))


def check_geometry(params: Params) -> None:
    if min((last := geometries(params)[-1]).output_shape) < 1:
        spread = f" with {{dilation}} {params.dilation}" if last.dilation[0] > 1 else ""
        raise ParameterError(
            f"{{kernel}} {params.kernel}{spread} does not fit in {{size}} {params.size} "
            f"with {{padding}} {params.padding}"
        )
    if params.layer == "conv" and math.gcd(params.in_channels, params.out_channels) % params.groups:
        raise ParameterError(
            f"{{groups}} {params.groups} must divide both {{in_channels}} and {{out_channels}}"
        )


def check(params: Params) -> None:
    check_geometry(params)
    require_fits(params.batch * values_per_sample(params), *_sizes(params))
    require_fits(math.prod(input_shapes(params, 1)[1]), "in_channels", "out_channels")


def check_steps(params: Params) -> None:
    values, work = values_per_sample(params), multiply_adds_per_sample(params)
    require_short_call(
        params.batch * values, params.batch * work, *_sizes(params), limits=WHOLE_BATCH
    )


def _sizes(params: Params) -> tuple[str, ...]:
    names = "batch", params.extent, "in_channels", "out_channels", "depth"
    return tuple(name for name in names if name in USES[params.layer])
