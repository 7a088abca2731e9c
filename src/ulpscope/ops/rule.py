"""A call of one of PyTorch's own kernels, which are launched by rules that hold for any shape."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ulpscope.arithmetic.formats import FORMATS, Floats
from ulpscope.ops.tensors import DTYPE_NAMES, Shape, shape_text, to_array
from ulpscope.traces.calls import Call, KnownGpu, Match, Operands, Outputs, Planned


@dataclass(frozen=True)
class RuleCall(Call):
    name: str
    shape: Shape  # of the first operand
    dtype: str
    rule: str  # what the GPU does, as a phrase
    is_proved: bool

    def __str__(self) -> str:
        return f"{self.name} of {shape_text(self.shape) or 'a number'}, {FORMATS[self.dtype].label}"

    def plan_on(self, gpu: KnownGpu) -> Planned:
        return Planned(self.rule, self.is_proved and gpu.follows_known_rules)


def by_rule(
    name: str, rule: str, operands: Operands, emulated: Callable[[], Any],
    *, is_proved: bool = True, dtype: torch.dtype | None = None,
    run: Callable[[Any], Outputs] | None = None,
) -> Match:  # fmt: skip
    """`emulated` computes what PyTorch's operation returns. For `run`, see `Match`."""

    def replay(_plan: str) -> Any:
        with np.errstate(all="ignore"):
            return emulated()

    first: Any = operands[0]
    call = RuleCall(name, tuple(first.shape), DTYPE_NAMES[dtype or first.dtype], rule, is_proved)
    return Match(call, operands, replay, run)


def filled(tensor: Tensor, values: Floats) -> Tensor:
    """Write values into a new tensor, rounded once to its dtype."""
    values = np.asarray(values).reshape(tensor.shape)
    if tensor.dtype == torch.float32 and tensor.is_cpu:
        # A copy by torch would leave its threads spinning on the emulator's cores.
        to_array(tensor)[...] = values
        return tensor
    return tensor.copy_(torch.from_numpy(np.require(values, np.float32, "W")))


def rounded(values: Any, dtype: torch.dtype) -> Floats:
    """The values rounded to this dtype, and held as float32."""
    if dtype == torch.float32:
        return np.asarray(values, np.float32)
    return to_array(torch.from_numpy(np.array(values, np.float32)).to(dtype))
