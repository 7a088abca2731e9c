"""What is noted as a forward pass goes through a model's layers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ulpscope.analysis.limits import MASK
from ulpscope.analysis.runs.padding import real_tokens_in
from ulpscope.nested import named_tensors
from ulpscope.ops.dot.call import DotCall
from ulpscope.torch_internals import in_functional_transform, unseen_by_functions, unseen_by_modes
from ulpscope.traces.events import Boundary, Event, ModuleCall, Trace
from ulpscope.traces.modules import Keeper
from ulpscope.traces.values import copied, is_narrow

MOST_SAMPLED = 4096  # of each layer's outputs
_LARGEST_BESIDE_A_MASK = 1000  # beside larger values, a low one may be an ordinary output


@dataclass
class Watcher(Keeper):
    looks_for_draws: bool = False
    keeps_output: bool = False
    events: dict[ModuleCall, list[Event]] = field(default_factory=dict)  # of each layer's own code
    sampled: dict[ModuleCall, Tensor] = field(default_factory=dict)  # in the order that they end
    random_layers: list[str] = field(default_factory=list)
    names: list[str] = field(default_factory=list)  # of the tensors that the model returned
    output: Any = None
    real_tokens: Tensor | None = None  # by sample and position, if the input has padding
    _seen: int = 0

    @property
    def asks_for_draws(self) -> bool:  # type: ignore[override]
        return self.looks_for_draws and not in_functional_transform()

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
        if not boundary.leaving or in_functional_transform():  # vmap's tensors can't be kept
            return
        with unseen_by_functions(), unseen_by_modes():
            tensors = {name: x for name, x in named_tensors(value).items() if not x.is_nested}
            if (name := main_output(tensors)) is not None:
                values = self.without_padding(tensors[name].detach())
                places = _places(values.numel()).to(values.device)
                self.sampled[layer] = with_masks_infinite(values.take(places).cpu())
            if not layer.name:
                self.names = [*tensors]
                self.output = copied(value, _for_a_metric) if self.keeps_output else None

    def without_padding(self, values: Tensor) -> Tensor:
        """Nobody reads a padded position, and some hold values that have no right digit."""
        is_by_token = values.ndim > 2  # a matrix may have as many columns as tokens by chance
        if (
            self.real_tokens is None
            or not is_by_token
            or values.shape[:2] != self.real_tokens.shape
        ):
            return values
        return values[self.real_tokens.to(values.device)]


def real_tokens(model: nn.Module, keywords: Mapping[str, Any]) -> Tensor | None:
    """Those of the output. In a model with a decoder, they are the decoder's."""
    configs = (getattr(part, "config", None) for part in model.modules())
    has_decoder = any(getattr(each, "is_encoder_decoder", False) for each in configs)
    has_decoder |= any(name.startswith("decoder_") for name in keywords)
    mask = keywords.get("decoder_attention_mask" if has_decoder else "attention_mask")
    return real_tokens_in({"attention_mask": mask})


def with_masks_infinite(values: Tensor) -> Tensor:
    """A score that is ruled out by a number such as -1e9 must not count as a typical size."""
    is_low = values <= MASK
    if is_low.any() and not is_low.all() and values[~is_low].abs().max() < _LARGEST_BESIDE_A_MASK:
        return values.masked_fill(is_low, -math.inf)
    return values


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
