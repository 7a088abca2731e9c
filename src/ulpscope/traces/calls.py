"""A call is everything that a GPU library looks at to choose a kernel. Values play no part.

Each operation in `ops/` is a frozen dataclass that extends `Call`, so equal calls share a plan.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ulpscope.arithmetic.architectures import MOST_THREADS

# A call's tensors, in an order that its operation defines. They may differ in dtype.
Operands = tuple[Tensor | None, ...]
Outputs = tuple[Tensor, ...]
_SEQUENCES = list, tuple
_NUMBERS = {int, float, bool, type(None)}  # ruled out first, since `isinstance` of a Tensor is slow


@dataclass(frozen=True)
class Entry:
    """What a real GPU was seen to do for one call."""

    kernels: tuple[str, ...]
    plan: Any  # the closest, if it is not exact
    uses_tf32: bool  # judged from the numbers, so it holds even where no plan is exact
    matched: int  # outputs that the plan reproduced bit for bit
    checked: int

    @property
    def exact(self) -> bool:
        return self.matched == self.checked


@dataclass(frozen=True, eq=False)
class KnownGpu:
    """What is known of a GPU that is to be emulated."""

    architecture: str | None
    recorded: Mapping["Call", Entry]  # recorded on this GPU, or else on a similar one
    # Whether it is the GPU, with the release of PyTorch, on which the launch rules were tested.
    follows_known_rules: bool = False
    most_threads: int = MOST_THREADS["h100"]


class Clues(NamedTuple):
    """What narrows the search for a real device's plan, besides its outputs."""

    architecture: str | None
    kernels: tuple[str, ...]
    likely: Sequence[Any] = ()  # the plans that these kernels had in other calls, the latest first


class Planned(NamedTuple):
    plan: Any  # prints as a phrase in plain words
    is_proved: bool  # by a rule that was checked on this GPU, and holds for any shape
    uses_tf32: bool = False


class Fit(NamedTuple):
    """The best plan for some real outputs, and how many of them it reproduces."""

    plan: Any
    matched: int


class Call(ABC):
    @abstractmethod
    def __str__(self) -> str:
        """The operation, its shapes and its dtype, for people."""

    @abstractmethod
    def plan_on(self, gpu: KnownGpu) -> Planned:
        """The plan when no recording holds an exact one: by a rule, or else an estimate."""

    def rounds_to_tf32(self, device: torch.device) -> bool:
        """Whether a real device's kernel does so, judged from its numbers and not from flags."""
        return False

    def fit_plan(self, operands: Operands, outputs: Outputs, clues: Clues) -> Fit | None:
        """The plan behind a real device's outputs. None if the operation has none to try."""
        return None


class RecordedCall(Call):
    """A call whose plan a recording can hold. It can be made again from its operands alone."""

    @abstractmethod
    def replay(self, plan: Any, operands: Operands) -> Outputs:
        """The outputs by `plan`, computed on the CPU."""

    @abstractmethod
    def run(self, operands: Operands) -> Outputs:
        """Make the call with PyTorch, under the flags that it names."""

    @property
    @abstractmethod
    def is_recordable(self) -> bool:
        """Whether the call says all that chose its kernel, and is quick enough to replay."""

    @abstractmethod
    def revealing_operands(self, generator: np.random.Generator, device: torch.device) -> Operands:
        """Random operands on which different plans give different bits."""

    @abstractmethod
    def record(self, device: torch.device, clues: Clues) -> Entry:
        """Make the call on a real device, and find its plan."""


class Match(NamedTuple):
    """One of PyTorch's operations, recognised as a call."""

    call: Call
    operands: Operands
    # Takes a plan for the call, and computes on the CPU what PyTorch's operation would return.
    replay: Callable[[Any], Any]
    # Makes the call with PyTorch, on other operands. It is needed only where the operation itself
    # would not do, with those operands in place of its tensors. It must hold no tensor.
    run: Callable[[Operands], Outputs] | None = None


def tensors_among(value: Any) -> list[Tensor]:
    """The tensors among an operation's arguments or results. It does not look into inner lists."""
    items = value if isinstance(value, tuple | list) else [value]
    return [item for item in items if isinstance(item, Tensor)]


def all_tensors(values: Iterable[Any]) -> list[Tensor]:
    """As `tensors_among`, with those in inner lists."""
    found = []
    for value in values:
        if isinstance(value, _SEQUENCES):
            found += [x for x in value if type(x) not in _NUMBERS and isinstance(x, Tensor)]
        elif type(value) not in _NUMBERS and isinstance(value, Tensor):
            found.append(value)
    return found


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested
