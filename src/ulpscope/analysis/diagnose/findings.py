"""What `diagnose` found, as plain data."""

from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

from ulpscope.analysis.verdicts import Verdict

Size = Annotated[float, Meta(ge=0)]  # an error or a time. It may be infinite, but not NaN.


@dataclass(frozen=True)
class Check:
    """One of the causes that are not rounding."""

    name: str  # "training-mode", "random-numbers", "repeatable", "independent-samples", "fast-path"
    passed: bool
    text: str


@dataclass(frozen=True)
class LayerErrors:
    """One call of one module. Errors are relative L2 errors against float64."""

    name: str  # from named_modules(): "" is the model itself
    kind: str
    call: int  # from 1: a reused module has a row for each call
    verdict: Verdict  # on `added`
    added: Size  # by its own code on the device, from identical inputs
    cpu_added: Size  # the same, on the CPU
    inherited: Size  # in its inputs on the device
    total: Size  # in its outputs on the device
    narrow: bool  # it gave tensors with fewer bits than float32
    drew_random: bool
    certain: bool = True  # of `verdict`
    cause: str | None = None  # the pattern in `added`, as `compare` names it

    @property
    def label(self) -> str:
        return (self.name or "(model)") + (f" #{self.call}" if self.call > 1 else "")

    @property
    def title(self) -> str:
        return f"{self.kind} '{self.label}'" if self.name else f"{self.kind}'s own forward code"


@dataclass(frozen=True)
class Trial:
    """One run on the device with settings changed."""

    changes: tuple[str, ...]
    label: str
    verdict: Verdict | None = None  # against the CPU
    gap: Size | None = None  # relative L2
    closes: bool = False
    source: str | None = None
    skipped: str | None = None  # why it was not run


@dataclass(frozen=True, repr=False)
class Findings:
    """All that a report holds."""

    verdict: Verdict
    summary: str
    first_layer: str | None  # the first whose own error goes beyond float32 rounding
    culprit: str | None  # the first whose own error is not rounding at all
    fix: str | None  # code
    seconds: Size | None  # for one forward pass, on a real GPU
    seconds_with_fix: Size | None
    gap: Size  # the output on the device against the CPU's, relative L2
    cpu_error: Size  # the outputs against float64
    device_error: Size
    checks: tuple[Check, ...]
    layers: tuple[LayerErrors, ...]
    trials: tuple[Trial, ...]
    notes: tuple[str, ...]
    model: str
    source: Literal["measured", "emulated", "recorded", "estimated"]
    device: str
    environment: dict[str, str]
    certain: bool = True
    cause: str | None = None
