"""Where rounding grows, and which weights' updates it loses.

A plain run keeps a few values of each operation's result, and a disturbed run compares its own with
them. The gap grew in an operation if its result's gap is larger than its operands'.
"""

import inspect
import os
from collections import defaultdict
from dataclasses import replace
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn

from ulpscope.analysis.allowance import rounding_gap
from ulpscope.analysis.limits import LOST_SHARE, STEP
from ulpscope.analysis.measures import relative_l2
from ulpscope.analysis.noise import operations
from ulpscope.analysis.noise.disturbing import widened
from ulpscope.analysis.past import Growth, Pasts
from ulpscope.analysis.sides import Doubles
from ulpscope.torch_internals import in_backward_pass, tree_map_only, viewed_tensor
from ulpscope.traces.calls import all_tensors
from ulpscope.traces.writes import has_plain_storage

_KEPT = 32  # values of each result
_MOST_RESULTS = 200_000
_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
_NOT_THE_USERS = (
    os.path.dirname(torch.__file__),
    *(
        os.path.join(_PACKAGE, part)
        for part in ("analysis", "traces", "devices", "torch_internals")
    ),
)


class PlainRun:
    """Keeps a sample of each result, and weighs the updates to half-precision weights."""

    def __init__(self) -> None:
        self.samples: list[tuple[Any, Doubles]] = []
        self._weights: dict[int, tuple[Tensor, str]] = {}  # with their names, by their memory
        self._asked, self._lost = defaultdict[str, float](float), defaultdict[str, float](float)
        self._update: list[tuple[str, Tensor, Tensor, Tensor]] = []

    def before(self, operation: Any, args: Any, kwargs: Any) -> None:
        for each in filter(_is_half, all_tensors(args)):
            weight = viewed_tensor(each)
            if weight.requires_grad and weight.is_leaf and _memory(weight) not in self._weights:
                self._weights[_memory(weight)] = weight, _name_of(weight)
        targets = all_tensors(args[:1])
        names = [self._weights.get(_memory(x), (x, ""))[1] if _is_half(x) else "" for x in targets]
        is_arithmetic = operations.kind_of(operation) != "exact"
        if any(names) and is_arithmetic and operation.overloadpacket.__name__.endswith("_"):
            wide = tree_map_only(Tensor, widened, args)
            operation(*wide, **kwargs)
            wanted = zip(names, targets, all_tensors(wide[:1]), strict=True)
            self._update = [(name, x, x.clone(), exact) for name, x, exact in wanted if name]

    def after(self, operation: Any, results: list[Tensor]) -> None:
        while self._update:
            name, weight, before, exact = self._update.pop()
            asked = (exact - before).abs()
            self._asked[name] += asked.sum().item()
            self._lost[name] += asked[weight == before].sum().item()
        if len(self.samples) < _MOST_RESULTS:
            self.samples += ((operation, _sample(x)) for x in results if _is_sampled(x))

    @property
    def lost_updates(self) -> tuple[str, ...]:
        """The weights for which most of what the updates asked for changed nothing."""
        return tuple(x for x, asked in self._asked.items() if self._lost[x] > LOST_SHARE * asked)


class DisturbedRun:
    """Sets each result against the plain run's, and notes in its past where the gap grew."""

    def __init__(self, plain: PlainRun, pasts: Pasts) -> None:
        self._samples, self._pasts = iter(plain.samples), pasts

    def before(self, operation: Any, args: Any, kwargs: Any) -> None:
        pass

    def after(self, operation: Any, results: list[Tensor]) -> None:
        for result in filter(_is_sampled, results):
            known, plain = next(self._samples, (None, None))
            own, past = _sample(result), self._pasts.of(result)
            if known is not operation or plain is None or plain.shape != own.shape:
                self._samples = iter(())  # the two runs took other branches
                return
            gap, step = min(relative_l2(own, plain), 1.0), STEP[past.precision]
            # An operand's gap is taken to be one step at least, since a sample may show none.
            factor = gap / max(past.growth.gap, step)
            if gap <= rounding_gap(step):
                growth = Growth(gap)
            elif factor > past.growth.factor:
                name = operations.name_of(operation).strip("_")
                growth = Growth(gap, factor, name, _place(name))
            else:
                growth = replace(past.growth, gap=gap)
            self._pasts.put(result, replace(past, growth=growth))


def _is_sampled(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.numel() > 0 and has_plain_storage(tensor)


def _is_half(tensor: Tensor) -> bool:
    return tensor.element_size() == 2 and _is_sampled(tensor)


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _sample(tensor: Tensor) -> Doubles:
    flat = tensor.detach().reshape(-1)[:: tensor.numel() // _KEPT | 1]
    return flat.to("cpu", copy=True).double().numpy()


def _callers() -> list[Any]:
    """The frames of the user's function, from the innermost."""
    frames, frame = [], inspect.currentframe()
    while frame:
        frames.append(frame)
        frame = frame.f_back
    return list(takewhile(lambda x: x.f_code.co_name != "call_users_function", frames))


def _modules(frames: list[Any]) -> list[nn.Module]:
    found = (frame.f_locals.get("self") for frame in frames if frame.f_code.co_name == "forward")
    return [each for each in found if isinstance(each, nn.Module)]


def _place(operation: str) -> str:
    frames = _callers()
    words = [operation]
    if in_backward_pass():
        words.append("in the backward pass")
    elif modules := _modules(frames):
        name = next((x for x, part in modules[-1].named_modules() if part is modules[0]), "")
        words.append(f"in {type(modules[0]).__name__}")
        if name:
            words.append(f"'{name}'")
    if own := next(
        (x for x in frames if not x.f_code.co_filename.startswith(_NOT_THE_USERS)), None
    ):
        words.append(f"({os.path.basename(own.f_code.co_filename)}, line {own.f_lineno})")
    return " ".join(words)


def _name_of(weight: Tensor) -> str:
    named = (pair for model in _modules(_callers())[-1:] for pair in model.named_parameters())
    return next((name for name, x in named if x is weight), f"a weight of shape {[*weight.shape]}")
