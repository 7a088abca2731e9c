"""Undoing what a run writes to memory that it shares with the user's tensors."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ulpscope.torch_internals import (
    DispatchMode,
    holds_own_values,
    unseen_by_modes,
    written_arguments,
)

# For each open block, its storages, with the bytes of those that have been written to. This is
# for the whole process, since a GPU's backward pass runs in another thread.
_BLOCKS: dict[object, dict[UntypedStorage, UntypedStorage | None]] = {}


@contextmanager
def writes_undone(storages: Iterable[UntypedStorage], *, saves_all: bool = False) -> Iterator[None]:
    """After the block, the storages hold the bytes that they held before it.

    Each is saved just before its first write, which `WriteWatcher` or `capturing` must report.
    Where neither can be used, `saves_all` saves every storage at the start.
    """
    key, saved = object(), {x: _bytes_of(x) if saves_all else None for x in storages}
    _BLOCKS[key] = saved
    try:
        yield
    finally:
        del _BLOCKS[key]
        with unseen_by_modes():
            for storage, found in saved.items():
                if found is not None:
                    _restore(storage, found)


def save_before(operation: Any, args: Any, kwargs: Any) -> None:
    """Report an operation that is about to run."""
    for position, name in written_arguments(operation) if _BLOCKS else ():
        written = args[position] if position < len(args) else kwargs.get(name)
        for tensor in written if isinstance(written, list | tuple) else [written]:
            if isinstance(tensor, Tensor) and has_plain_storage(tensor):
                storage = tensor.untyped_storage()
                for saved in list(_BLOCKS.values()):
                    if storage in saved and saved[storage] is None:
                        saved[storage] = _bytes_of(storage)


def has_plain_storage(tensor: Tensor) -> bool:
    """Whether a storage, a dtype and strides say all there is to say about its values."""
    is_special = tensor.is_nested or tensor.is_quantized or tensor.is_meta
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
    now, before = _as_tensor(storage)[: found.nbytes()], _as_tensor(found)
    # Writing the same bytes to a mapped file would crash if it was opened for reading only.
    if not (now.is_cpu and torch.equal(now, before)):
        now.copy_(before)


def _as_tensor(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
