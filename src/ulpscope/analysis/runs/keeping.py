"""What `trace` keeps at each module's boundary: its tensors, and later their gradients."""

from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.func import debug_unwrap

from ulpscope.analysis.align.names import Named, separated
from ulpscope.analysis.runs.contents import Crossing
from ulpscope.analysis.runs.files import MOST_CALLS
from ulpscope.analysis.runs.sampling import Store
from ulpscope.errors import InputError
from ulpscope.nested import is_list_of_numbers, leaves, named_tensors, tensors_in
from ulpscope.torch_internals import (
    COMPILED_PART,
    holds_own_values,
    unseen_by_functions,
    unseen_by_modes,
)
from ulpscope.traces.events import Boundary, ModuleCall, Trace
from ulpscope.traces.modules import Arguments, Keeper, own_work


def stored_name(name: str) -> str:
    """A module's name, as it would be without torch.compile."""
    return ".".join(part for part in name.split(".") if part != COMPILED_PART)


def boundary_tensors(value: object) -> dict[str, Tensor]:
    """The tensors in `value`. Those in a cache count only if there are no others."""
    if isinstance(value, Tensor):
        return {"": value}
    return named_tensors(value, in_objects=False) or named_tensors(value)


def tensors_at(boundary: Boundary, value: Any) -> dict[str, Tensor]:
    """A module's output, or its arguments by position and by name. The model's are all kept."""
    if not boundary.leaving:
        value = dict(enumerate(value[0])) | value[1]
    is_input = not (boundary.leaving or boundary.module.name)
    found = named_tensors(value) if is_input else boundary_tensors(value)
    if _is_inside_func_grad():
        return {}
    # Inside vmap, a tensor may only stand in for others, and then can't be read.
    return {path: x for path, x in found.items() if debug_unwrap(x, recurse=False) is x}


def _is_inside_func_grad() -> bool:
    """In `torch.func.grad`, `jvp` and their like, even a new tensor can't be read."""
    with unseen_by_functions(), unseen_by_modes():
        return not holds_own_values(torch.empty(0))


def _numbers_in(output: object) -> dict[str, Tensor]:
    """A plain number among a model's outputs, such as `loss.item()`, is an output too."""
    found = leaves(
        output, is_leaf=lambda x: is_list_of_numbers(x) and not tensors_in(x), in_objects=False
    )
    arrays = {
        str(path): np.asarray(x)
        for path, x in separated([Named(dict(found))])[0].tensors.items()
        if isinstance(x, int | float | list | tuple | np.ndarray | np.number)
    }
    return {path: torch.tensor(x) for path, x in arrays.items() if x.dtype.kind in "bif"}


@dataclass(frozen=True)
class _Pending:
    """A tensor whose gradient is yet to come."""

    crossing: Crossing
    path: str
    tensor: Tensor
    made_by: object  # its node in the graph, which changes if the tensor is written to in place
    # For a module's input, the key of its gradient summed over all the modules that use it.
    total: dict[str, str] = field(default_factory=dict)


class StoringKeeper(Keeper):
    """Puts each module's inputs and outputs, and their gradients, into a store."""

    def __init__(self, store: Store, trace: Trace, backward: bool) -> None:
        self.crossings: dict[Boundary, Crossing] = {}
        self.operations: Counter[ModuleCall] = Counter()  # run by each call's own code
        self.making_quantised: set[str] = set()  # the modules that returned a quantised tensor
        self._events_counted = 0
        self._store, self._trace, self._backward = store, trace, backward
        self._pending: list[_Pending] = []
        self._hooks = ExitStack()

    @property
    def asks_for_draws(self) -> bool:  # type: ignore[override]
        return not _is_inside_func_grad()

    def keep(self, boundary: Boundary, value: Any, drew_random: bool) -> None:
        if len(self.crossings) >= 2 * MOST_CALLS:
            raise InputError(f"the run has more than the limit of {MOST_CALLS:,} module calls")
        events = len(self._trace.events)
        if running := self._trace.open_modules:
            self.operations[running[-1]] += events - self._events_counted
        self._events_counted = events
        is_input = not self.crossings
        is_innermost = not is_input and not next(reversed(self.crossings)).leaving
        tensors = tensors_at(boundary, value)
        if boundary == Boundary(ModuleCall(""), leaving=True):
            tensors |= _numbers_in(value)
        keys = {path: self._store.add(x, is_input=is_input) for path, x in tensors.items()}
        name, number = boundary.module
        crossing = Crossing(stored_name(name), number, boundary.leaving, keys, drew_random)
        self.crossings[boundary] = crossing
        if boundary.leaving and is_innermost and any(x.is_quantized for x in tensors.values()):
            self.making_quantised.add(crossing.module)
        if self._backward:
            crossing.tracked = [path for path, x in tensors.items() if x.requires_grad]
            for path in crossing.tracked if boundary.leaving else ():
                self._expect_gradient(crossing, path, tensors[path])

    def passed_on(self, boundary: Boundary, arguments: Arguments) -> Arguments:
        """Pass views of the inputs, whose gradients come through this module and no other."""
        if not (self._backward and torch.is_grad_enabled()) or _is_inside_func_grad():
            return arguments
        crossing, views = self.crossings[boundary], dict[int, Tensor]()

        def view(path: object, item: Any) -> Any:
            if not isinstance(item, Tensor) or not item.requires_grad or not is_dense(item):
                return item
            if id(item) not in views:
                views[id(item)] = item.view_as(item)
                self._expect_gradient(crossing, str(path), views[id(item)])
                # A module that works in place takes the view out of the graph. It is then the
                # tensor's only user, so the tensor's own gradient serves.
                self._hook(item, self._pending[-1].total, str(path))
            return views[id(item)]

        args, kwargs = arguments
        return (
            tuple(view(*each) for each in enumerate(args)),
            {name: view(name, item) for name, item in kwargs.items()},
        )

    def close(self) -> None:
        """Take the hooks off, and free the graph."""
        self._hooks.close()
        # Freeing a node frees the nodes before it recursively, which overflows the C stack in a
        # deep graph. Going from the last tensor to the first frees a few nodes at a time.
        while self._pending:
            self._pending.pop()

    def fill_in_gradients(self) -> None:
        """After the backward pass, for the tensors whose hooks were never called."""
        for pending in self._pending:
            gradients, path = pending.crossing.gradients, pending.path
            if path in gradients:
                continue
            if pending.tensor.grad_fn is pending.made_by:  # then nothing depended on it
                gradients[path] = self._store.add(torch.zeros_like(pending.tensor))
            else:
                gradients.update(pending.total)

    def _expect_gradient(self, crossing: Crossing, path: str, tensor: Tensor) -> None:
        if is_dense(tensor):
            self._pending.append(_Pending(crossing, path, tensor, tensor.grad_fn))
            self._hook(tensor, crossing.gradients, path)

    def _hook(self, tensor: Any, keys: dict[str, str], path: str) -> None:
        def note(gradient: Tensor | None) -> None:
            if gradient is not None:
                with own_work(self._trace):
                    keys[path] = self._store.add(gradient)

        self._hooks.callback(tensor.register_hook(note).remove)


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested
