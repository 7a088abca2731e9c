"""What a scenario may ask of a device, real or emulated."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, cast

import torch
from torch.utils._pytree import tree_map_only

from ulpscope.devices.calls import Call, CallLog
from ulpscope.devices.flags import DEFAULT_FLAGS, Flags
from ulpscope.devices.provenance import Provenance

T = TypeVar("T")


@dataclass(frozen=True)
class Labelled(Generic[T]):
    """A value, and where it came from."""

    value: T
    provenance: Provenance


@dataclass(frozen=True)
class Timing:
    seconds: float  # the median, after warm-up and with synchronisation
    busy: bool  # something else was using the GPU


class Device(ABC):
    key: str  # what `open_device` takes: "cpu", "cuda:0", "h100"
    name: str  # for people: "NVIDIA H100 80GB HBM3"
    torch_device: torch.device  # where its tensors live: the CPU, if emulated
    is_emulated: bool
    is_gpu: bool
    has_tf32: bool
    has_float64: bool
    architecture: str | None  # its row in the table of tensor cores

    @abstractmethod
    def active(self, flags: Flags = DEFAULT_FLAGS) -> AbstractContextManager[CallLog]:
        """Inside the block, torch code on `put` tensors runs as this device with `flags`.

        An emulated device takes over every CPU tensor in the block, so compute the CPU's side
        outside it. Never yield from inside: the flags are process-wide.
        """

    @abstractmethod
    def uses_tf32(self, call: Call) -> Labelled[bool]:
        """Whether the call's kernel rounds to TF32, judged from numbers and not from flags."""

    @abstractmethod
    def observe(self, key: str, measure: Callable[[], T]) -> Labelled[T] | None:
        """A figure that can't be emulated. It must be plain JSON data.

        A real device calls `measure`, and `ulpscope record` keeps the value under `key`. An
        emulated one returns that value, or None if it was never recorded.
        """

    @abstractmethod
    def environment(self) -> dict[str, str]:
        """The device's name and the versions of the libraries that choose its kernels."""

    @abstractmethod
    def time(
        self, key: str, function: Callable[..., Any], *inputs: Any, flags: Flags = DEFAULT_FLAGS
    ) -> Labelled[Timing] | None:
        """Time one call, as `observe` does. `key` must name everything that the time depends on."""

    def put(self, value: T) -> T:
        """Move tensors and modules here, in any nesting. Modules are copied first."""

        def move(item: Any) -> Any:
            is_module = isinstance(item, torch.nn.Module)
            return (copy.deepcopy(item) if is_module else item).to(self.torch_device)

        return cast(T, tree_map_only((torch.Tensor, torch.nn.Module), move, value))

    def run(
        self, function: Callable[..., T], *inputs: Any, flags: Flags = DEFAULT_FLAGS
    ) -> Labelled[T]:
        """Call a function or module here, without gradients, and bring its tensors back."""
        function, inputs = self.put((function, inputs))
        with torch.no_grad(), self.active(flags) as log:
            output = function(*inputs)
        return Labelled(tree_map_only(torch.Tensor, torch.Tensor.cpu, output), log.provenance)

    @property
    def limitations(self) -> tuple[str, ...]:
        """What this device can't do, as sentences for the reader."""
        notes = []
        if not self.has_tf32:
            notes.append(f"The {self.name} has no TF32, so the TF32 switches change nothing.")
        if not self.has_float64:
            notes.append(f"The {self.name} has no float64, so float64 work runs on the CPU.")
        return tuple(notes)
