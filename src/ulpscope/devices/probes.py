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


def revealing_operands(call: Call, generator: np.random.Generator) -> Operands:
    """Random operands, many of them halfway between two TF32 numbers.

    Only one ordinary value in 8,192 is such a tie, too few to show how a kernel breaks them.
    """

    def draw(shape: Shape) -> torch.Tensor:
        values: Floats = generator.standard_normal(shape, np.float32)
        if call.tf32:
            ties = generator.random(shape, np.float32) < _TIE_SHARE
            bits = values.view(np.int32)
            np.copyto(bits, bits & ~0x1FFF | 0x1000, where=ties)
        return torch.from_numpy(values)

    shape = call.geometry
    weight = torch.ones(shape.weight_shape) if shape.op == "sum" else draw(shape.weight_shape)
    bias = draw((shape.output_shape[1],)) if call.bias else None
    return call.place(Operands(draw(shape.input_shape), weight, bias), torch.device("cpu"))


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
