"""What a saved trace says about a run, beside the tensors themselves."""

from dataclasses import dataclass, field
from typing import Literal

from ulpscope.analysis.runs.sampling import Whole
from ulpscope.analysis.verdicts import Precision
from ulpscope.storage import Count, Positive
from ulpscope.traces.events import ModuleCall


@dataclass(frozen=True)
class Weight:
    """A parameter or a buffer. Only checksums of its values are kept."""

    shape: tuple[Count, ...]
    dtype: str
    checksum: Count
    # Checksums of a sample that was rounded to each dtype, to recognise a narrower copy.
    rounded: dict[str, Count]
    trainable: bool
    gradient: str | None = None  # its key among the trace's tensors


@dataclass(frozen=True)
class ModuleFacts:
    kind: str
    settings: str  # as it prints them, such as "(768,), eps=1e-05"
    training: bool
    precision: Precision  # the coarsest format that its own code may have computed in
    weights: dict[str, Weight]
    hidden_layers: Count  # inside it, if it is compiled or scripted
    # Whether its own code runs on quantised or integer-packed weights, or makes quantised tensors.
    is_quantised: bool = False
    # The most operations that computed values in one forward call of its own code. 0 if unknown.
    operations: Count = 0


@dataclass
class Crossing:
    """A module is entered or left. Each dict goes from a tensor's path to its key."""

    module: str
    call: Positive
    leaving: bool
    tensors: dict[str, str]
    drew_random: bool = False  # since a module was last entered or left
    tracked: list[str] = field(default_factory=list)  # the paths that autograd followed
    # For an input, this is only the part of its gradient that came back through this module.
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
    options: dict[str, str]  # the keyword inputs that are numbers, and hashes of those of text
    modules: dict[str, ModuleFacts]
    crossings: list[Crossing]
    wholes: dict[str, Whole]
    real_tokens: str | None  # the key of a mask that is false on padding
    loss: str | None  # what the gradients are of, if there are any
    guessed: tuple[str, ...]  # on an emulated GPU, the operations that may lack its bits

    @property
    def model(self) -> str:
        return self.modules[""].kind

    def keys_in_use(self) -> set[str]:
        keys = {x.gradient for facts in self.modules.values() for x in facts.weights.values()}
        for crossing in self.crossings:
            keys.update(crossing.tensors.values(), crossing.gradients.values())
        return {key for key in (*keys, self.real_tokens) if key is not None}
