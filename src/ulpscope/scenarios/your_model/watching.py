"""What is noted as a forward pass goes through a model's layers."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ulpscope.nested import named_tensors
from ulpscope.ops.dot.call import DotCall
from ulpscope.torch_internals import unseen_by_functions, unseen_by_modes
from ulpscope.traces.events import Boundary, Event, ModuleCall, Trace
from ulpscope.traces.modules import Keeper
from ulpscope.traces.values import copied, is_narrow

MOST_SAMPLED = 4096  # of each layer's outputs


@dataclass
class Watcher(Keeper):
    asks_for_draws: bool = False
    keeps_output: bool = False
    events: dict[ModuleCall, list[Event]] = field(default_factory=dict)  # of each layer's own code
    sampled: dict[ModuleCall, Tensor] = field(default_factory=dict)  # in the order that they end
    random_layers: list[str] = field(default_factory=list)
    names: list[str] = field(default_factory=list)  # of the tensors that the model returned
    output: Any = None
    _seen: int = 0

    def start(self, trace: Trace) -> "Watcher":
        """A run that fails in one way may be made again in another."""
        self.trace, self.events, self.sampled, self._seen = trace, {}, {}, 0
        return self

    def keep(self, boundary: Boundary, value: Any, drew_random: bool) -> None:
        if not self.trace.open_modules:
            return
        layer = self.trace.open_modules[-1]
        self.events.setdefault(layer, []).extend(self.trace.events[self._seen :])
        self._seen = len(self.trace.events)
        if drew_random:
            self.random_layers.append(layer.name)
        if not boundary.leaving:
            return
        with unseen_by_functions(), unseen_by_modes():
            tensors = {name: x for name, x in named_tensors(value).items() if not x.is_nested}
            if (name := main_output(tensors)) is not None:
                places = _places(tensors[name].numel()).to(tensors[name].device)
                self.sampled[layer] = tensors[name].detach().take(places).cpu()
            if not layer.name:
                self.names = [*tensors]
                self.output = copied(value, _for_a_metric) if self.keeps_output else None


def main_output(tensors: dict[str, Tensor]) -> str | None:
    """The logits, if they go by that name, and else the first floats that are not one number."""
    floats = [
        name
        for name, x in tensors.items()
        if x.is_floating_point() and x.layout == torch.strided and x.numel()
    ]
    return min(floats, key=lambda name: (name != "logits", not tensors[name].ndim), default=None)


@lru_cache(maxsize=256)
def _places(count: int) -> Tensor:
    chosen = np.random.default_rng(0).choice(count, min(count, MOST_SAMPLED), replace=False)
    return torch.from_numpy(chosen)


def _for_a_metric(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", torch.float32 if is_narrow([tensor]) else tensor.dtype, copy=True)


def largest_product(events: list[Event]) -> Event | None:
    """Of a layer's matmuls and convs."""
    sizes = [x.call.geometry.multiply_adds if isinstance(x.call, DotCall) else 0 for x in events]
    return events[sizes.index(max(sizes))] if any(sizes) else None


class Reached(BaseException):
    """Ends a pass early. It is no `Exception`, so that the model does not catch it."""


@dataclass
class Catcher(Watcher):
    """Keeps the tensors of one layer's calls, and ends the pass when that layer ends."""

    wanted: ModuleCall = field(kw_only=True)

    def keep(self, boundary: Boundary, value: Any, drew_random: bool) -> None:
        super().keep(boundary, value, drew_random)
        if boundary == Boundary(self.wanted, leaving=True):
            raise Reached
        running_next = self.trace.open_modules[-2:-1] if boundary.leaving else [boundary.module]
        self.trace.keeps_tensors = running_next == [self.wanted]
