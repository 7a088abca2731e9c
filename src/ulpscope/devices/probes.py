"""Inputs made to show what a kernel does."""

import numpy as np
import torch

from ulpscope.arithmetic.formats import Floats
from ulpscope.arithmetic.geometry import Shape
from ulpscope.devices.calls import Call, Operands
from ulpscope.devices.flags import applied

_TIE_SHARE = 0.25
# Rounding to TF32 turns this into 1. Any float32 algorithm keeps nearly all of the excess.
_EXCESS = 2.0**-12


def revealing_operands(call: Call, generator: np.random.Generator, draws: int = 1) -> Operands:
    """Random operands on which different plans give different bits.

    The input is `draws` inputs, joined along its first dimension.
    """

    def draw(shape: Shape) -> Floats:
        values: Floats = generator.standard_normal(shape, np.float32)
        if call.tf32:
            # Only one ordinary value in 8,192 is a tie, too few to show how ties are broken.
            bits, ties = values.view(np.int32), generator.random(shape, np.float32) < _TIE_SHARE
            np.copyto(bits, bits & ~0x1FFF | 0x1000, where=ties)
        return values

    shape = call.geometry
    input = draw((draws * shape.input_shape[0], *shape.input_shape[1:]))
    weight = (
        np.ones(shape.weight_shape, np.float32) if shape.op == "sum" else draw(shape.weight_shape)
    )
    bias = draw((shape.output_shape[1],))
    if call.dtype != "fp32" and shape.op in ("linear", "conv2d"):
        _make_cancel(input.reshape(len(input), shape.groups, shape.channels, -1), weight, generator)
        bias[::2] = 0
    tensors = torch.from_numpy(input), torch.from_numpy(weight)
    operands = Operands(*tensors, torch.from_numpy(bias) if call.bias else None)
    return call.place(operands, torch.device("cpu"))


def _make_cancel(input: Floats, weight: Floats, generator: np.random.Generator) -> None:
    """Make every other filter's exact sum zero, so that its output is the rounding error alone.

    Otherwise the last rounding, to half precision, would hide nearly all trace of the order.
    """
    channels = generator.permutation(weight.shape[1])
    half = len(channels) // 2
    first, second = channels[:half], channels[half : 2 * half]
    input *= 2.0 ** generator.integers(-3, 5, (len(channels), 1))
    input[:, :, second] = input[:, :, first]
    if half:
        weight[::2, second] = -weight[::2, first]
        weight[::2, channels[2 * half :]] = 0


def rounds_to_tf32(call: Call, device: torch.device) -> bool:
    """Make the call, and see whether a bit that TF32 can't hold survives."""
    if call.dtype != "fp32":
        return False
    shape = call.geometry
    weight = torch.ones(shape.weight_shape, device=device)
    bias = torch.zeros(shape.output_shape[1], device=device) if call.bias else None

    def total(value: float) -> float:
        input = torch.full(shape.input_shape, value, device=device)
        return float(
            call.run(call.place(Operands(input, weight, bias), device)).cpu().double().sum()
        )

    with applied(call.flags):
        plain, marked = total(1.0), total(1 + _EXCESS)
    return marked == plain != 0
