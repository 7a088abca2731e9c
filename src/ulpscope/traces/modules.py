"""Follow a run through a model's modules, keeping the tensors that go into and out of each."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from ulpscope.torch_internals import is_scripted
from ulpscope.traces import randomness
from ulpscope.traces.events import Boundary, Handover, ModuleCall, Trace
from ulpscope.traces.values import alike, snapshot, tensors_in


@contextmanager
def following(
    model: nn.Module, trace: Trace, device: torch.device, guide: Trace | None = None
) -> Iterator[Callable[..., Any]]:
    """Gives a function that calls `model`, and fills in the trace's handovers and module names.

    With a `guide`, the tensors at each boundary are noted and then overwritten with the guide's.
    So whatever differs between the two traces at a boundary arose since the boundary before.
    """
    counts: Counter[str] = Counter()
    stack = trace.open_modules
    random_state = randomness.fingerprint(device)

    def cross(boundary: Boundary, value: object) -> None:
        nonlocal random_state
        with trace.paused():
            before, random_state = random_state, randomness.fingerprint(device)
            author = stack[-1] if stack else None
            trace.handovers[boundary] = Handover(snapshot(value), author, random_state != before)
            if guide and boundary in guide.handovers:
                _overwrite(tensors_in(value), guide.handovers[boundary].tensors)

    def enter(name: str, _module: object, args: object, kwargs: object) -> None:
        counts[name] += 1
        call = ModuleCall(name, counts[name])
        cross(Boundary(call, leaving=False), (args, kwargs))
        stack.append(call)

    def leave(_module: object, _args: object, output: object) -> None:
        cross(Boundary(stack[-1], leaving=True), output)
        stack.pop()

    def whole(*args: Any, **kwargs: Any) -> Any:
        enter("", model, args, kwargs)
        output = model(*args, **kwargs)
        leave(model, args, output)
        return output

    # A parametrization is part of the layer whose weight it makes.
    lists = [each for each in model.modules() if isinstance(each, ParametrizationList)]
    hidden = {part for each in lists for part in each.modules()}
    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if name and module not in hidden and not is_scripted(module):
                on_entry = module.register_forward_pre_hook(partial(enter, name), with_kwargs=True)
                hooks.callback(on_entry.remove)
                hooks.callback(module.register_forward_hook(leave, always_call=True).remove)
        yield whole


def _overwrite(tensors: list[Tensor], wanted: list[Tensor]) -> None:
    """In place, so that views, skip connections and in-place activations see the same values."""
    if not alike(tensors, wanted):
        return
    for tensor, values in zip(tensors, wanted, strict=True):
        with suppress(RuntimeError):  # sparse tensors may refuse
            # An expanded dimension has one element behind it, and only that can be written.
            own = tuple(slice(None if stride else 1) for stride in tensor.stride())
            tensor[own] = values[own].to(tensor.dtype)
