"""Pairs of runs that are traced on the spot, on the CPU: a small network, and a changed copy."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ulpscope.analysis.diff import diff
from ulpscope.analysis.diff.result import DiffReport
from ulpscope.analysis.runs.running import Inputs
from ulpscope.analysis.runs.tracing import trace_on
from ulpscope.lab import cpu_device
from ulpscope.scenarios.your_model.examples import with_random_values
from ulpscope.steps import Progress, Steps
from ulpscope.traces.flags import DEFAULT_FLAGS, applied

_WIDTH, _DEPTH, _ROWS = 64, 4, 48


class Block(nn.Module):
    """The feed-forward half of a transformer's block."""

    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(_WIDTH)
        self.up = nn.Linear(_WIDTH, 4 * _WIDTH, bias=False)
        self.act = nn.GELU()
        self.down = nn.Linear(4 * _WIDTH, _WIDTH, bias=False)

    def forward(self, x: Tensor) -> Any:
        return x + self.down(self.act(self.up(self.norm(x))))


class PortedNorm(nn.Module):
    """A layer norm written out, which rounds differently from PyTorch's own."""

    def __init__(self, norm: nn.LayerNorm, *, detaches: bool = False) -> None:
        super().__init__()
        self.weight, self.bias, self.eps, self.detaches = norm.weight, norm.bias, norm.eps, detaches

    def forward(self, x: Tensor) -> Tensor:
        centred = x - x.mean(-1, keepdim=True)
        variance = centred.square().mean(-1, keepdim=True)
        variance = variance.detach() if self.detaches else variance
        return centred / (variance + self.eps).sqrt() * self.weight + self.bias


def _port(blocks: Any) -> None:
    for block in blocks:
        block.norm = PortedNorm(block.norm)


def _another_gelu(blocks: Any) -> None:
    _port(blocks)
    blocks[2].act = nn.GELU("tanh")


def _wrong_gradient(blocks: Any) -> None:
    _port(blocks)
    blocks[1].norm.detaches = True


@dataclass(frozen=True)
class Pair:
    label: str
    story: str
    change: Callable[[nn.Module], object]
    backward: bool = False


PAIRS = {
    "port": Pair(
        "A port with another GELU",
        "B is a port of A. It writes out each norm, and one block has GELU's tanh formula.",
        _another_gelu,
    ),
    "bf16": Pair("BF16 against float32", "B is A in BF16.", nn.Module.bfloat16),
    "gradient": Pair(
        "A wrong gradient",
        "B is a port of A. One of its norms gives the right output, but detaches its variance.",
        _wrong_gradient,
        backward=True,
    ),
}


def diff_of_pair(name: str) -> Steps[DiffReport]:
    pair = PAIRS[name]
    with torch.random.fork_rng(devices=[]):  # building a layer draws from the global generator
        blocks = nn.Sequential(*(Block() for _ in range(_DEPTH)))
    model, x = with_random_values(blocks, _ROWS, _WIDTH)
    other = copy.deepcopy(model)
    pair.change(other)
    traces = []
    for each in (model, other.eval()):
        inputs = Inputs((x.to(next(each.parameters()).dtype),), {})
        with applied(DEFAULT_FLAGS):
            traces.append(trace_on(cpu_device(), each, inputs, pair.backward))
        yield Progress(len(traces) / 3, "Tracing")
    return diff(*traces)
