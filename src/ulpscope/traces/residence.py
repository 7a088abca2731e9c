"""Which tensors stand on the GPU.

Every tensor is really on the CPU. A weak set of storages says which count as the GPU's, so views
and `param.data = ...` follow by themselves. On a virtual GPU, the program says what goes there.

In `emulate`, every tensor counts. But a real program may keep a tensor of one number on the CPU,
and a GPU then multiplies by its reciprocal instead of dividing by it. So such a tensor is surely
on the GPU only if it was computed from a larger one.
"""

from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

from torch import Tensor, UntypedStorage

from ulpscope.torch_internals import Storages
from ulpscope.traces.calls import all_tensors, tensors_among
from ulpscope.traces.events import Trace
from ulpscope.traces.writes import has_plain_storage

_COMPUTED: WeakSet[UntypedStorage] = WeakSet()


@dataclass
class Card:
    """What the threads and the inner blocks of one virtual GPU share."""

    generator: Any
    storages: Storages = field(default_factory=Storages)
    pinned: Storages = field(default_factory=Storages)
    is_open: bool = True


@dataclass
class Placement:
    """One thread's view of a virtual GPU."""

    card: Card
    trace: Trace
    properties: Any  # what `torch.cuda.get_device_properties` gives
    generator: Any  # the card's, unless the running call names another
    # Whether the running Python call is on the GPU. None between calls, and in a backward pass.
    call_is_on_gpu: bool | None = None
    function_mode: Any = None
    dispatch_mode: Any = None

    def __post_init__(self) -> None:
        self.holds = self.card.storages.holds

    def put(self, value: Any, on_gpu: bool = True) -> None:
        """Say where the tensors among these stand."""
        for tensor in all_tensors([value]):
            self.card.storages.put(tensor, on_gpu)


PLACEMENT: ContextVar[Placement | None] = ContextVar("placement", default=None)


def virtual() -> Placement | None:
    """This thread's virtual GPU, if it is inside one."""
    placement = PLACEMENT.get()
    return placement if placement and placement.card.is_open else None


def is_on_gpu(value: Any) -> bool:
    if not isinstance(value, Tensor):
        return False
    if placement := virtual():
        return placement.holds(value)
    if value.ndim or not has_plain_storage(value):
        return value.ndim > 0
    storage = value.untyped_storage()
    return storage.nbytes() > value.itemsize or storage in _COMPUTED


def note_results(args: Iterable[Any], output: Any) -> None:
    for each in tensors_among(output):
        if not each.ndim and has_plain_storage(each) and any(map(is_on_gpu, args)):
            _COMPUTED.add(each.untyped_storage())
