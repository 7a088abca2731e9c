"""Running a model in float64 without holding its weights in float64."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ulpscope.torch_internals import shares_memory, tree_map_only, version_of
from ulpscope.traces.calls import all_tensors
from ulpscope.traces.events import Trace
from ulpscope.traces.writes import has_plain_storage

_CASTS = (Tensor.float, Tensor.half, Tensor.bfloat16)
# These compute nothing. They need the tensor itself, for its shape, its memory or its gradient.
_NEED_NO_COPY = {"__get__", "__set__", "size", "dim", "numpy", "__array__", "untyped_storage"}
_NEED_NO_COPY |= {"backward", "grad", "register_hook"}
# In float64 this would pick another point of its grid at each tie, and so be no more exact.
_ONLY_IN_FLOAT32 = "quantize"
_WRITES_TO_LISTS = re.compile("_(foreach|fused|amp)_")


class InFloat64(TorchFunctionMode):
    """Widens each operation's weights as it needs them, and every dtype that the model names."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self._trace = trace

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if self._trace.is_paused:
            return func(*args, **kwargs)
        if name in _NEED_NO_COPY:
            result = func(*args, **kwargs)
            return _widened(result) if isinstance(result, torch.dtype) else result
        if name == "embedding":  # it only picks rows, so the whole table need not be widened
            return _widened(func(*args, **kwargs))
        if func is torch.conv2d and args and args[0].ndim == 4:
            func = _conv2d_by_sample
        if _ONLY_IN_FLOAT32 not in str(func):
            with suppress(RuntimeError):  # not every kernel has a float64 form
                return _called_on_copies(_widened, func, name, args, kwargs)
        self._trace.note_guess(name)
        return _called_on_copies(_in_float32, func, name, args, kwargs)


def _conv2d_by_sample(batch: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """In float64, PyTorch unfolds a whole batch at once. That is slower, and takes much memory."""
    return torch.cat([torch.conv2d(sample, *args, **kwargs) for sample in torch.split(batch, 1)])


def _called_on_copies(
    cast: Callable[[Any], Any], func: Any, name: str, args: Any, kwargs: Any
) -> Any:
    """A write must reach the model's own tensor, be it now or later through a view."""
    copies: list[tuple[Tensor, Tensor]] = []

    def copy_of(item: Any) -> Any:
        if (copy := cast(item)) is not item and isinstance(item, Tensor):
            copies.append((item, copy))
        return copy

    cast_args, cast_kwargs = tree_map_only((Tensor, torch.dtype), copy_of, (args, kwargs))
    result = (Tensor.double if func in _CASTS else func)(*cast_args, **cast_kwargs)
    if written := [(own, copy) for own, copy in copies if _was_written(own, copy, name)]:
        for own, copy in written:
            own.detach().copy_(copy)
        return next((own for own, copy in written if copy is result), result)
    for own, copy in copies:
        if _is_view_of(copy, result) and _is_view_of(own, view := func(*args, **kwargs)):
            return view
    return _widened(result)


def _was_written(own: Tensor, copy: Tensor, name: str) -> bool:
    """Comparing values is slow, so it is kept for the writes that PyTorch may not count.

    Those are writes in inference mode, to a list of tensors, and to a norm's vectors of statistics.
    """
    writes = version_of(copy)
    may_be_uncounted = writes is None or bool(_WRITES_TO_LISTS.match(name)) or own.ndim < 2
    return bool(writes) or (may_be_uncounted and has_plain_storage(own) and not own.equal(copy))


def _is_view_of(tensor: Tensor, result: Any) -> bool:
    found = [x for x in all_tensors([result]) if has_plain_storage(x)]
    return result is tensor or (has_plain_storage(tensor) and shares_memory(tensor, found))


def _in_float32(item: Any) -> Any:
    return item.float() if isinstance(item, Tensor) and item.is_floating_point() else item


def _widened(item: Any) -> Any:
    if isinstance(item, torch.dtype):
        return torch.float64 if item.is_floating_point else item
    if isinstance(item, Tensor) and item.is_floating_point():
        return item.double()
    return item.to(torch.complex128) if isinstance(item, Tensor) and item.is_complex() else item
