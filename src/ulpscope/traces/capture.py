"""Step in between PyTorch and its kernels, and write what happens into a trace.

Most operations are caught below autograd, where linear, matmul and einsum have all become a few
low-level ones, and where the strides are those that a GPU library would see. By then the CPU has
chosen its own route for some, such as attention, so those are caught as whole functions.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ulpscope import torch_internals
from ulpscope.traces.calls import Match
from ulpscope.traces.events import Event, TensorLayout, Trace
from ulpscope.traces.provenance import Source

# Takes an operation's arguments. None leaves them to PyTorch, which also reports invalid ones.
Reader = Callable[..., Match | None]
# Given a match and a way to let PyTorch compute it, returns the output and how it was made.
Performer = Callable[[Match, Callable[[], Any]], tuple[Any, Event]]

# These make or move values, and round nothing.
_PLUMBING = (
    *("empty", "zeros", "ones", "full", "new_", "clone", "copy_", "fill_", "zero_", "cat"),
    *("stack", "_unsafe_view", "constant_pad_nd", "unsafe_split", "lift_fresh"),
)


@dataclass(frozen=True)
class Table:
    """The operations that are recognised."""

    # By low-level operation, such as `aten.mm.default`, or by whole function, such as `rms_norm`.
    readers: Mapping[Any, Reader]
    # Whole functions that the CPU fuses, each with a block inside which it runs in parts.
    openers: Mapping[Any, Callable[[], AbstractContextManager[object]]]

    def match(self, operation: Any, args: Any, kwargs: Any) -> Match | None:
        reader = self.readers.get(operation)
        return reader(*args, **kwargs) if reader else None


@contextmanager
def capturing(trace: Trace, table: Table, perform: Performer) -> Iterator[None]:
    """In this thread, hand each call in the table to `perform`, and note every event."""
    capture = _Capture(trace, table, perform)
    # Any function mode turns off the fast path of transformer layers, so a real device gets none.
    with _Functions(capture) if trace.is_emulated else nullcontext(), _Operations(capture):
        yield


@dataclass(frozen=True)
class _Capture:
    trace: Trace
    table: Table
    perform: Performer

    def make(self, name: str, match: Match, args: Any, natively: Callable[[], Any]) -> Any:
        with self.trace.paused():
            output, event = self.perform(match, natively)
            if self.trace.admits(match.call):
                if self.trace.keeps_tensors:  # copies, since later operations may work in place
                    event.operands = tuple(x if x is None else _copy(x) for x in match.operands)
                    event.results = tuple(map(_copy, _tensors(output)))
                self._add(event, name, args, output)
        return output

    def note_other(self, operation: Any, args: Any, output: Any) -> None:
        first = output[0] if isinstance(output, tuple | list) and output else output
        if not (isinstance(first, Tensor) and first.is_floating_point()) or operation.is_view:
            return
        name = operation.overloadpacket.__name__
        if not name.startswith(_PLUMBING) and self.trace.admits(name):
            source = Source.ESTIMATED if self.trace.is_emulated else Source.MEASURED
            self._add(Event(source), name, args, output)

    def _add(self, event: Event, name: str, args: Any, output: Any) -> None:
        event.name, event.backward = name, torch_internals.in_backward_pass()
        event.inputs, event.outputs = _layouts(args), _layouts(output)
        event.module = self.trace.open_modules[-1].name if self.trace.open_modules else None
        self.trace.events.append(event)


class _Operations(torch_internals.DispatchMode):
    def __init__(self, capture: _Capture) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._capture = capture

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        capture, kwargs = self._capture, kwargs or {}
        if capture.trace.is_paused:
            return func(*args, **kwargs)
        if match := capture.table.match(func, args, kwargs):
            name = func.overloadpacket.__name__
            return capture.make(name, match, args, lambda: func(*args, **kwargs))
        # Under inference_mode, linear and conv2d arrive whole.
        if torch.is_inference_mode_enabled() and torch_internals.is_composite(func):
            with self:
                return torch_internals.run_in_parts(func, *args, **kwargs)
        output = func(*args, **kwargs)
        capture.note_other(func, args, output)
        return output


class _Functions(TorchFunctionMode):
    def __init__(self, capture: _Capture) -> None:
        super().__init__()
        self._capture = capture

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        capture, kwargs = self._capture, kwargs or {}
        if capture.trace.is_paused:
            return func(*args, **kwargs)
        if opener := capture.table.openers.get(func):
            with opener():
                return func(*args, **kwargs)
        # A low-level operation that is called by name passes through here on its way down.
        is_whole = not hasattr(func, "overloadpacket")
        if not (is_whole and (match := capture.table.match(func, args, kwargs))):
            return func(*args, **kwargs)
        output = capture.make(func.__name__, match, args, lambda: func(*args, **kwargs))
        if not (torch.is_grad_enabled() and any(x.requires_grad for x in _tensors(match.operands))):
            return output
        # Autograd never saw the call. So let PyTorch make it too, and swap the values in.
        with capture.trace.paused():
            native = func(*args, **kwargs)
            for tracked, values in zip(_tensors(native), _tensors(output), strict=True):
                tracked.data.copy_(values)
        return native


def _tensors(value: Any) -> list[Tensor]:
    items = value if isinstance(value, tuple | list) else [value]
    return [item for item in items if isinstance(item, Tensor)]


def _layouts(value: Any) -> tuple[TensorLayout, ...]:
    return tuple(
        TensorLayout(tuple(x.shape), x.stride() if x.layout == torch.strided else (), x.dtype)
        for x in _tensors(value)
        if not x.is_nested
    )


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()
