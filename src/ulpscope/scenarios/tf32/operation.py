"""One matmul or conv: its parameters, its inputs, and the formats that it can run in."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

from ulpscope.lab import Measured, ParameterError, Run
from ulpscope.lab.parameters import choice, integer, random_seed, switch
from ulpscope.lab.sizes import require_fits, require_short_call
from ulpscope.ops.dot.geometry import Conv2d, Geometry, Linear

MATMUL_SIZES = ("m", "k", "n")
CONV_SIZES = ("channels", "out_channels", "batch", "size", "kernel")

_POWERS = tuple(2**power for power in range(15))


@dataclass(frozen=True)
class Params:
    operation: str = choice(
        "matmul", {"matmul": "Matmul", "conv": "Conv"}, "Operation", "What to compute."
    )
    m: int = integer(128, 1, 4096, "Rows (M)", "Rows of the matmul's output.", _POWERS[:13])
    k: int = integer(512, 1, 16384, "Products in each output", "The inner size, K.", _POWERS)
    n: int = integer(128, 1, 4096, "Columns (N)", "Columns of the matmul's output.", _POWERS[:13])
    channels: int = integer(64, 1, 1024, "Input channels", "Of the conv.", _POWERS[:11])
    out_channels: int = integer(64, 1, 1024, "Output channels", "Of the conv.", _POWERS[:11])
    batch: int = integer(2, 1, 256, "Batch size", "Samples in the conv's input.", _POWERS[:9])
    size: int = integer(16, 1, 224, "Input size", "The conv input's height and width.")
    kernel: int = integer(3, 1, 7, "Filter size", "The conv filter's height and width.")
    distribution: str = choice(
        "normal",
        {
            "normal": "Normal",
            "positive": "Uniform, 0 to 1",
            "wide": "Tiny to large, mixed",
            "large": "Normal × 50",
            "tiny": "Normal × 1e-5",
            "integers": "Integers, −8 to 8",
        },
        "Inputs",
        "What the input and the weight are drawn from.",
    )
    allow_tf32: bool = switch(True, "Allow TF32", "The flag for this operation.")
    seed: int = random_seed()

    @property
    def geometry(self) -> Geometry:
        return (Linear if self.operation == "matmul" else Conv2d)(*operand_shapes(self))

    @property
    def terms(self) -> int:
        return self.geometry.channels * self.geometry.taps


def operand_shapes(params: Params) -> tuple[tuple[int, ...], tuple[int, ...]]:
    if params.operation == "matmul":
        return (params.m, params.k), (params.n, params.k)
    return (
        (params.batch, params.channels, params.size, params.size),
        (params.out_channels, params.channels, params.kernel, params.kernel),
    )


def make_inputs(params: Params) -> tuple[torch.Tensor, ...]:
    rng = np.random.default_rng(params.seed)
    operands = []
    for shape in operand_shapes(params):
        if params.distribution == "positive":
            values = rng.random(shape)
        elif params.distribution == "integers":
            values = rng.integers(-8, 9, shape).astype(float)
        elif params.distribution == "wide":
            values = rng.standard_normal(shape) * 10 ** rng.uniform(-4, 1, shape)
        else:
            scale = {"normal": 1, "large": 50, "tiny": 1e-5}[params.distribution]
            values = rng.standard_normal(shape) * scale
        operands.append(torch.from_numpy(values.astype(np.float32)))
    return tuple(operands)


def in_four_formats(params: Params) -> list[Run]:
    operation = functional.linear if params.operation == "matmul" else functional.conv2d
    inputs = make_inputs(params)
    return [
        Run("float32", operation, inputs, conv_tf32=False, matmul_tf32=False),
        Run("float32, TF32 on", operation, inputs, conv_tf32=True, matmul_tf32=True),
        Run("float16", operation, inputs, dtype=torch.float16),
        Run("bfloat16", operation, inputs, dtype=torch.bfloat16),
    ]


def figures(params: Params, measured: Iterable[Measured]) -> dict[str, float | None]:
    """A format that overflowed gets None: the error of its other outputs would flatter it."""
    errors = {}
    for format, each in zip(("fp32", "tf32", "fp16", "bf16"), measured, strict=True):
        error = (each.output - each.exact).norm() / each.exact.norm().clamp_min(1e-300)
        errors[f"rel_l2_{format}"] = error.item() if error.isfinite() else None
    return errors


def check(params: Params) -> None:
    if params.operation == "matmul":
        require_fits(max(params.m, params.n) * params.k, "m", "k", "n")
        return
    if params.kernel > params.size:
        raise ParameterError(f"{{kernel}} {params.kernel} does not fit in {{size}} {params.size}")
    # The float64 conv unfolds its input, to a row of terms for each output position.
    outputs = math.prod(params.geometry.output_shape)
    unfolded = max(outputs // params.out_channels, params.out_channels) * params.terms
    require_fits(max(outputs, unfolded), "batch", "channels", "out_channels", "size", "kernel")


def check_steps(params: Params) -> None:
    values = max(map(math.prod, (params.geometry.output_shape, *operand_shapes(params))))
    names = MATMUL_SIZES if params.operation == "matmul" else CONV_SIZES
    require_short_call(values, params.geometry.multiply_adds, *names)
