"""Undoing what a run writes to the memory of the user's tensors."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.nn.parameter import is_lazy

from ulpscope.torch_internals import (
    DispatchMode,
    Patch,
    holds_own_values,
    unseen_by_functions,
    unseen_by_modes,
    written_arguments,
)
from ulpscope.traces.calls import all_tensors

Saved = dict[UntypedStorage, UntypedStorage | None]  # None until a storage is written to
# Those of each open block. This is for the whole process, since
# a GPU's backward pass runs in another thread.
_BLOCKS: dict[object, Saved] = {}


@contextmanager
def writes_undone(
    storages: Iterable[UntypedStorage], early: Iterable[UntypedStorage]
) -> Iterator[Saved]:
    """After the block, the storages hold the bytes that they held before it.

    The `early` ones are saved at the start. Each other is saved just before its first write, which
    a dispatch mode must report to `save_before`.
    """
    key, saved = object(), dict.fromkeys(storages) | {x: _bytes_of(x) for x in early}
    _BLOCKS[key] = saved
    try:
        with _SAVING_FOR_NUMPY:
            yield saved
    finally:
        del _BLOCKS[key]
        with unseen_by_modes():
            for storage, found in saved.items():
                if found is not None:
                    _restore(storage, found)


def save_before(operation: Any, args: Any, kwargs: Any) -> None:
    """Report an operation that is about to run."""
    for tensor in written_tensors(operation, args, kwargs) if _BLOCKS else ():
        _save(tensor)


def _save(tensor: Tensor) -> None:
    if has_plain_storage(tensor):
        storage = tensor.untyped_storage()
        for saved in list(_BLOCKS.values()):
            if storage in saved and saved[storage] is None:
                saved[storage] = _bytes_of(storage)


def _saved_first(to_numpy: Callable[..., Any], tensor: Tensor, **options: Any) -> Any:
    """No mode sees a write to an array that shares a tensor's memory."""
    caller = sys._getframe(2).f_globals.get("__name__", "")  # the frame between is the patch's
    if not caller.startswith("ulpscope."):  # the emulator reads every weight so, and writes to none
        with unseen_by_functions():
            _save(tensor)
    return to_numpy(tensor, **options)


_SAVING_FOR_NUMPY = Patch(Tensor, "numpy", _saved_first)


def written_tensors(operation: Any, args: Any, kwargs: Any) -> list[Tensor]:
    places = written_arguments(operation)
    return all_tensors(args[at] if at < len(args) else kwargs.get(name) for at, name in places)


def has_plain_storage(tensor: Tensor) -> bool:
    """Whether a storage, a dtype and strides say all there is to say about its values."""
    is_special = is_lazy(tensor) or tensor.is_nested or tensor.is_quantized or tensor.is_meta
    return tensor.layout == torch.strided and not is_special and holds_own_values(tensor)


class WriteWatcher(DispatchMode):  # type: ignore[no-untyped-call]
    def dispatch(self, operation: Any, args: Any, kwargs: Any, is_compiled: bool) -> Any:
        save_before(operation, args, kwargs)
        return operation(*args, **kwargs)


def _bytes_of(storage: UntypedStorage) -> UntypedStorage:
    """A copy on the CPU, which has more memory to spare than a GPU."""
    with unseen_by_modes():
        return _as_tensor(storage).to("cpu", copy=True).untyped_storage()


def _restore(storage: UntypedStorage, found: UntypedStorage) -> None:
    if storage.nbytes() < found.nbytes():  # it was freed, as sharded training does with weights
        storage.resize_(found.nbytes())
    now, before = _as_tensor(storage)[: found.nbytes()], _as_tensor(found)
    # Writing the same bytes to a mapped file would crash if it was opened for reading only.
    if not (now.is_cpu and torch.equal(now, before)):
        now.copy_(before)


def _as_tensor(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
