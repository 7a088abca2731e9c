"""What `trace` keeps at each module's boundary: its tensors, and later their gradients."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ulpscope.analysis.runs.contents import Crossing
from ulpscope.analysis.runs.files import MOST_CALLS
from ulpscope.analysis.runs.sampling import Store
from ulpscope.errors import InputError
from ulpscope.nested import named_tensors
from ulpscope.torch_internals import COMPILED_PART
from ulpscope.traces.events import Boundary, Trace
from ulpscope.traces.modules import Arguments, Keeper

Loss = Callable[[Any], Tensor]


def stored_name(name: str) -> str:
    """A module's name, as it would be without torch.compile."""
    return ".".join(part for part in name.split(".") if part != COMPILED_PART)


def boundary_tensors(value: object) -> dict[str, Tensor]:
    """A cache that is handed to every layer is left out, unless there is nothing else."""
    return named_tensors(value, in_objects=False) or named_tensors(value)


@dataclass(frozen=True)
class _Awaited:
    """A tensor whose gradient is yet to come."""

    crossing: Crossing
    path: str
    tensor: Tensor
    made_by: object  # its node in the graph. Writing to the tensor in place gives it another.
    total: dict[str, str] = field(default_factory=dict)  # over all its uses, if it is an input


class StoringKeeper(Keeper):
    def __init__(self, store: Store, trace: Trace, backward: bool) -> None:
        self.crossings: dict[Boundary, Crossing] = {}
        self._store, self._trace, self._backward = store, trace, backward
        self._awaited: list[_Awaited] = []
        self._hooks = ExitStack()

    def keep(self, boundary: Boundary, value: Any) -> list[Tensor]:
        if len(self.crossings) >= 2 * MOST_CALLS:
            raise InputError(f"the run has more than the limit of {MOST_CALLS:,} module calls")
        is_input = not self.crossings
        if not boundary.leaving:
            value = dict(enumerate(value[0])) | value[1]
        tensors = named_tensors(value) if is_input else boundary_tensors(value)
        keys = {path: self._store.add(x, is_input=is_input) for path, x in tensors.items()}
        name, number = boundary.module
        crossing = Crossing(stored_name(name), number, boundary.leaving, keys)
        self.crossings[boundary] = crossing
        if self._backward:
            crossing.tracked = [path for path, x in tensors.items() if x.requires_grad]
            for path in crossing.tracked if boundary.leaving else ():
                self._await(crossing, path, tensors[path])
        return []

    def passed_on(self, boundary: Boundary, arguments: Arguments) -> Arguments:
        """A tensor's gradient sums over all its uses. A view of it gets this module's part."""
        if not (self._backward and torch.is_grad_enabled()):
            return arguments
        crossing, views = self.crossings[boundary], dict[int, Tensor]()

        def view(path: object, item: Any) -> Any:
            if not isinstance(item, Tensor) or not item.requires_grad or not _is_dense(item):
                return item
            if id(item) not in views:
                views[id(item)] = item.view_as(item)
                self._await(crossing, str(path), views[id(item)])
                # If the module works in place, the view is bypassed, and no other use is left.
                self._hook(item, self._awaited[-1].total, str(path))
            return views[id(item)]

        args, kwargs = arguments
        return (
            tuple(view(*each) for each in enumerate(args)),
            {name: view(name, item) for name, item in kwargs.items()},
        )

    def finish(self) -> None:
        """Take the hooks off, and fill in the gradients that never came."""
        self._hooks.close()
        for awaited in self._awaited:
            gradients, path = awaited.crossing.gradients, awaited.path
            if path in gradients:
                continue
            if awaited.tensor.grad_fn is awaited.made_by:  # then nothing depended on it
                gradients[path] = self._store.add(torch.zeros_like(awaited.tensor))
            else:
                gradients.update(awaited.total)

    def _await(self, crossing: Crossing, path: str, tensor: Tensor) -> None:
        if _is_dense(tensor):
            self._awaited.append(_Awaited(crossing, path, tensor, tensor.grad_fn))
            self._hook(tensor, crossing.gradients, path)

    def _hook(self, tensor: Any, keys: dict[str, str], path: str) -> None:
        def note(gradient: Tensor | None) -> None:
            if gradient is not None:
                with self._trace.paused():
                    keys[path] = self._store.add(gradient)

        self._hooks.callback(tensor.register_hook(note).remove)


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def starting_gradients(
    output: Any, backward: bool | Loss, real_tokens: Tensor | None
) -> tuple[list[Tensor], list[Tensor], str]:
    """The tensors that the backward pass starts from, their gradients, and that loss in words."""
    if callable(backward):
        loss = backward(output)
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
            raise InputError("backward must return one number that depends on the model's weights")
        return [loss], [torch.ones_like(loss)], "a given function"
    tracked = [x for x in boundary_tensors(output).values() if x.requires_grad and _is_dense(x)]
    if not tracked:
        raise InputError("backward=True needs an output that depends on a trainable weight")
    if losses := [x for x in tracked if x.ndim == 0]:
        return losses[:1], [torch.ones_like(losses[0])], "the model's own loss"
    shapes = ", ".join(str(list(x.shape)) for x in tracked)
    factors = [_fixed_factors(x, real_tokens) for x in tracked]
    return tracked, factors, f"a weighted sum of outputs of shape {shapes}"


def _fixed_factors(output: Tensor, real_tokens: Tensor | None) -> Tensor:
    """A plain sum would not do: that of a softmax is constant, so all its gradients are zero."""
    # These are the same on any machine, and exact in every format down to BF16.
    drawn = np.random.default_rng(0).integers(-64, 65, output.shape, np.int8)
    factors = torch.from_numpy(drawn) / 64
    if real_tokens is not None and output.shape[:2] == real_tokens.shape:
        factors[~real_tokens] = 0
    return factors.to(output.dtype).to(output.device)
