"""What a saved trace says about a run, beside the tensors themselves."""

from dataclasses import dataclass, field
from typing import Literal

from ulpscope.analysis.runs.sampling import Whole
from ulpscope.analysis.verdicts import Precision
from ulpscope.storage import Count, Positive
from ulpscope.traces.events import ModuleCall


@dataclass(frozen=True)
class Weight:
    """A parameter or a buffer. Its values are not kept."""

    shape: tuple[Count, ...]
    dtype: str
    checksum: Count
    # Checksums of a sample that was rounded to each dtype, to recognise a narrower copy.
    rounded: dict[str, Count]
    trainable: bool
    gradient: str | None = None  # a key


@dataclass(frozen=True)
class ModuleFacts:
    kind: str
    settings: str  # as it prints them, such as "(768,), eps=1e-05"
    training: bool
    precision: Precision  # the coarsest format that its own code may have computed in
    weights: dict[str, Weight]
    hidden_layers: Count  # inside it, if it is compiled or scripted


@dataclass
class Crossing:
    """A module is entered or left. Each dict goes from a tensor's path to its key."""

    module: str
    call: Positive
    leaving: bool
    tensors: dict[str, str]
    drew_random: bool = False  # since the crossing before
    tracked: list[str] = field(default_factory=list)  # the paths that autograd followed
    # On the way in, only the part of the gradient that came back through this module.
    gradients: dict[str, str] = field(default_factory=dict)

    @property
    def of(self) -> ModuleCall:
        return ModuleCall(self.module, self.call)


@dataclass(frozen=True)
class Contents:
    source: Literal["measured", "emulated", "recorded", "estimated"]
    device: str
    environment: dict[str, str]
    flags: dict[str, str]
    options: dict[str, str]  # the keyword inputs that are plain numbers or words
    modules: dict[str, ModuleFacts]
    crossings: list[Crossing]
    wholes: dict[str, Whole]
    real_tokens: str | None  # the key of a mask that is false on padding
    loss: str | None  # what the gradients are of, if there are any
    guessed: tuple[str, ...]  # on an emulated GPU, the operations that may lack its bits

    @property
    def model(self) -> str:
        return self.modules[""].kind
