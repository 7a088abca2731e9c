"""The one way to run a user's code: on copies, so that the run can't change what it was given.

Python objects and small tensors are copied. Large tensors share the originals' memory, and their
bytes are saved just before a first write and put back after the run. PyTorch's own copy-on-write
tensors won't do, since they refuse memory that is mapped from a file or owned by NumPy.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, UntypedStorage, nn

from ulpscope.analysis.runs.copying import Copier
from ulpscope.errors import InputError
from ulpscope.nested import leaves, tensors_in
from ulpscope.torch_internals import is_compiler_off
from ulpscope.traces.values import moved
from ulpscope.traces.writes import WriteWatcher, has_plain_storage, writes_undone

T = TypeVar("T")

# Smaller tensors cost little to copy, and a copy is safe even from code that writes through a raw
# pointer. Counters, scales and running statistics are all this small.
LEAST_SHARED_BYTES = 2**16


@contextmanager
def isolated(
    function: T,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    device: torch.device | None = None,
    dtype: torch.dtype | None = None,
    moves_function: bool = True,
    is_captured: bool = False,
) -> Iterator[tuple[T, tuple[Any, ...], dict[str, Any]]]:
    """Gives a fresh function, args and kwargs for one run, linked as the originals are.

    Use them only inside the block, and copy there any result that may be a view of a weight.
    Tensors move to `device`, and floats become `dtype`; unless `moves_function`, only the inputs'
    do. `is_captured` promises that the run is inside `capturing`, which reports its writes.
    """
    inputs = tuple(args), dict(kwargs or {})
    tensors = _TensorCopies(device, dtype)
    tensors.note_inputs(inputs)
    if device is not None:
        tensors.note_modules((function if moves_function else None, inputs))
    copier = Copier(tensors.copy)
    if not moves_function:
        tensors.device = tensors.dtype = None
    fresh = _copied(copier, function)
    tensors.device, tensors.dtype = device, dtype
    inputs = _copied(copier, inputs)
    # Watching single operations would turn the compiler off.
    saves_all = copier.met_compiled_code and not is_captured and not is_compiler_off()
    watches = tensors.shared and not (is_captured or saves_all)
    with (
        writes_undone(tensors.shared, saves_all=saves_all),
        WriteWatcher() if watches else nullcontext(),  # type: ignore[no-untyped-call]
    ):
        yield fresh, *inputs


def placed_copy(
    model: T, device: torch.device, dtype: torch.dtype | None = None, *, casts_weights: bool = True
) -> T:
    """A copy to make many `isolated` runs from, so that its weights are moved only once.

    Weights that need no moving share the original's memory, so never run this copy itself.
    """
    tensors = _TensorCopies(device, dtype, casts_weights)
    tensors.note_modules(model)
    return _copied(Copier(tensors.copy), model)


def placed_inputs(inputs: T, device: torch.device, dtype: torch.dtype | None = None) -> T:
    tensors = _TensorCopies(device, dtype)
    tensors.note_inputs(inputs)
    return _copied(Copier(tensors.copy), inputs)


def _copied(copier: Copier, value: T) -> T:
    try:
        return copier.copy(value)
    except InputError:
        raise
    except (RuntimeError, TypeError) as error:
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
        raise InputError(f"ulpscope could not copy the model or its inputs: {cause}") from error


class _TensorCopies:
    """Decides for each tensor whether it is moved, copied or shared."""

    def __init__(
        self, device: torch.device | None, dtype: torch.dtype | None, casts_weights: bool = True
    ) -> None:
        self.device, self.dtype, self._casts_weights = device, dtype, casts_weights
        self.shared: set[UntypedStorage] = set()
        self._small: dict[UntypedStorage, UntypedStorage] = {}
        self._inputs: set[int] = set()
        self._staying: set[int] = set()

    def note_inputs(self, inputs: object) -> None:
        tensors = [x for x in tensors_in(inputs) if not isinstance(x, nn.Parameter)]
        self._inputs.update(map(id, tensors))
        # A caller who put some inputs on a GPU left the others on the CPU on purpose.
        if not all(each.is_cpu for each in tensors):
            self._staying.update(id(each) for each in tensors if each.is_cpu)

    def note_modules(self, value: object) -> None:
        """As with `Module.to`, integers that are plain attributes, such as lengths, don't move."""
        for model in (leaf for _, leaf in leaves(value) if isinstance(leaf, nn.Module)):
            attributes = (x for module in model.modules() for x in vars(module).values())
            for each in (x for x in attributes if isinstance(x, Tensor) and x.is_cpu):
                if not (each.is_floating_point() or each.is_complex()):
                    self._staying.add(id(each))

    def copy(self, tensor: Tensor) -> Tensor:
        if nn.parameter.is_lazy(tensor):
            raise InputError("model has lazy layers with no weights yet: run it once first")
        values = tensor.detach()
        device = (
            values.device if self.device is None or id(tensor) in self._staying else self.device
        )
        keeps_dtype = isinstance(tensor, nn.Parameter) and not self._casts_weights
        dtype = None if keeps_dtype else self.dtype
        is_cast = dtype not in (None, values.dtype) and (
            values.is_floating_point() or values.is_complex()
        )
        if is_cast or not is_same_place(device, values.device):
            return moved(values, device, dtype)
        if not has_plain_storage(values) or values.is_conj() or values.is_neg():
            return values.clone()
        storage = values.untyped_storage()
        if storage.nbytes() < LEAST_SHARED_BYTES:
            # The whole storage is copied, so that views of one tensor remain views of one tensor.
            if storage not in self._small:
                self._small[storage] = storage.clone()  # type: ignore[no-untyped-call]
            storage = self._small[storage]
        elif id(tensor) in self._inputs:
            return moved(values, device)
        else:
            self.shared.add(storage)
        empty = torch.empty(0, dtype=values.dtype, device=values.device)
        return empty.set_(storage, values.storage_offset(), values.shape, values.stride())


def is_same_place(a: torch.device, b: torch.device) -> bool:
    return (a.type, a.index or 0) == (b.type, b.index or 0)
