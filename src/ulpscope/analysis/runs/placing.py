"""Giving a run's tensors another device or dtype, in place, until a snapshot is restored."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ulpscope.analysis.runs.snapshots import Snapshot
from ulpscope.errors import InputError, one_line
from ulpscope.nested import tensors_in
from ulpscope.torch_internals import as_subclass, version_of
from ulpscope.traces.values import moved, with_tensors
from ulpscope.traces.writes import has_plain_storage


@dataclass(frozen=True)
class Placement:
    """Tensors move to `device`, and floats become `dtype`. None leaves them as they are."""

    device: torch.device | None = None
    dtype: torch.dtype | None = None
    for_function: "Placement | None" = None  # if it is not that of the inputs
    widens: bool = False  # every operation also runs in float64, whatever its operands' dtype

    def apply(
        self, snapshot: Snapshot, inputs: list[Any], changes: Callable[[], object]
    ) -> list[Tensor]:
        """Gives the tensors that the run will use. `changes` runs before any of them moves."""
        tensors = snapshot.all_of(Tensor)
        placements = {id(each): self.for_function or self for each in tensors}
        placements |= {id(each): self for each in tensors_in(inputs)}
        if self.device and self.device.type != "cpu":
            for key in _staying_on_the_cpu(snapshot, inputs):
                placements[key] = Placement(dtype=self.dtype)
        if self.widens:  # a converted copy would miss what is written through another view
            placements |= dict.fromkeys(map(id, _sharing_memory(snapshot)), Placement(self.device))
        stand_ins = {
            id(x): placements[id(x)].copy_of(x) for x in tensors if self._needs_stand_in(x)
        }
        if stand_ins:
            snapshot.replace(stand_ins)
            inputs[:] = with_tensors(inputs, stand_ins)
        changes()
        for tensor in (x for x in tensors if id(x) not in stand_ins):
            if (values := placements[id(tensor)].values_of(tensor)) is not tensor:
                tensor.data = values
        for tensor in (x for x in tensors if stand_ins and x.is_leaf and x.grad is not None):
            used: Any = stand_ins.get(id(tensor), tensor)
            used.grad = stand_ins.get(id(tensor.grad), tensor.grad).to(used.device, used.dtype)
        for layer in snapshot.all_of(nn.RNNBase) if self.device or self.dtype else ():
            if len({weight.untyped_storage() for weight in layer.parameters()}) > 1:
                layer.flatten_parameters()  # as `Module.to` does, since cuDNN needs one block
        return [stand_ins.get(id(each), each) for each in tensors]

    def _needs_stand_in(self, tensor: Tensor) -> bool:
        """Whether a run must use a copy, as the tensor could not be written to or be put back."""
        # Moving a weight in place would drop the hook with which distributed training syncs it.
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        is_synced = is_distributed and tensor.requires_grad and self != Placement()
        is_from_inference = version_of(tensor) is None
        return (
            is_synced or is_from_inference or not tensor.is_leaf or tensor.layout != torch.strided
        )

    def values_of(self, tensor: Tensor) -> Tensor:
        """The tensor itself, if it needs no change."""
        if nn.parameter.is_lazy(tensor):
            raise InputError("model has lazy layers with no weights yet: run it once first")
        device, dtype = self.device or tensor.device, self.dtype
        has_floats = tensor.is_floating_point() or tensor.is_complex()
        if is_same_place(device, tensor.device) and not (
            has_floats and dtype not in (None, tensor.dtype)
        ):
            return tensor
        try:
            return moved(tensor.detach(), device, dtype)
        except (RuntimeError, TypeError) as error:
            raise InputError(
                f"a tensor could not be moved to {device}: {one_line(error)}"
            ) from error

    def copy_of(self, tensor: Tensor) -> Tensor:
        """A new tensor outside the user's graph. It shares their memory, if it needs no change."""
        values = self.values_of(tensor)
        if (
            values is tensor
            and has_plain_storage(tensor)
            and not (tensor.is_conj() or tensor.is_neg())
        ):
            values = torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(
                tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
            )
        elif values is tensor:
            values = tensor.detach().clone()
        if type(values) is not type(tensor):
            values = as_subclass(values, type(tensor))
        vars(values).update(vars(tensor) | vars(values))
        values.requires_grad_(tensor.requires_grad)
        with torch.enable_grad():  # unlike a leaf, the copy of a result may be written to in place
            return values if tensor.is_leaf else values.clone()


def _sharing_memory(snapshot: Snapshot) -> Iterator[Tensor]:
    """The tensors whose memory is also another tensor's, or an array's."""
    tensors = [x for x in snapshot.all_of(Tensor) if has_plain_storage(x)]
    users = Counter(x.untyped_storage() for x in tensors)
    arrays = [(x.ctypes.data, x.ctypes.data + x.nbytes) for x in snapshot.all_of(np.ndarray)]
    for tensor in tensors:
        storage = tensor.untyped_storage()
        start, end = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
        if users[storage] > 1 or any(low < end and start < high for low, high in arrays):
            yield tensor


def _staying_on_the_cpu(snapshot: Snapshot, inputs: object) -> set[int]:
    """As with `Module.to`, integers that are plain attributes, such as lengths, don't move."""
    attributes = (x for module in snapshot.all_of(nn.Module) for x in vars(module).values())
    tensors = (x for x in attributes if issubclass(type(x), Tensor))
    staying = [x for x in tensors if not (x.is_floating_point() or x.is_complex())]
    staying += [each.batch_sizes for each in snapshot.all_of(PackedSequence)]
    given = [x for x in tensors_in(inputs) if not isinstance(x, nn.Parameter)]
    if not all(each.is_cpu for each in given):  # the caller left the others there on purpose
        staying += given
    return {id(each) for each in staying if each.is_cpu}


def is_same_place(a: torch.device, b: torch.device) -> bool:
    return (a.type, a.index or 0) == (b.type, b.index or 0)
