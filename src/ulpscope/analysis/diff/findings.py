"""What `diff` found, as plain data."""

from dataclasses import dataclass
from typing import Literal

from ulpscope.analysis.diff.gaps import Spread, own_rounding
from ulpscope.analysis.verdicts import Precision, Verdict


@dataclass(frozen=True)
class Difference:
    """Something that differs before any arithmetic."""

    name: Literal["inputs", "weights", "mode", "settings", "dtype", "flags", "device", "versions"]
    text: str


@dataclass(frozen=True)
class LayerGap:
    """One call of one module, forward or backward. Gaps are relative L2 gaps between the runs."""

    name: str  # from A's named_modules(): "" is the model itself
    name_in_b: str
    kind: str
    call: int  # from 1: a reused module has a row for each call
    backward: bool
    verdict: Verdict
    gap: float  # in what its own code made: where that is furthest above `allowed`
    inherited: float  # the largest gap before it
    allowed: float  # by that gap and its precision
    precision: Precision
    spread: Spread

    @property
    def label(self) -> str:
        number = f" #{self.call}" * (self.call > 1)
        return f"{self.name or '(model)'}{number}{' (backward)' * self.backward}"

    @property
    def outcome(self) -> str:
        """The verdict, or what explains a gap that is too large for the layer's own rounding."""
        is_rounding = self.verdict in ("fp32-rounding", "reduced-precision")
        if not is_rounding or self.gap <= own_rounding(self.precision):
            return self.verdict
        return "inherited" if self.gap <= self.allowed else "no fault: see the notes"

    @property
    def title(self) -> str:
        number = f" #{self.call}" * (self.call > 1)
        what = f"{self.kind} '{self.name}{number}'" if self.name else f"{self.kind}'s own code"
        return f"the backward pass of {what}" if self.backward else what


@dataclass(frozen=True)
class Run:
    model: str
    device: str
    source: Literal["measured", "emulated", "recorded", "estimated"]
    environment: dict[str, str]


@dataclass(frozen=True, repr=False)
class Findings:
    verdict: Verdict
    certain: bool
    cause: str | None
    summary: str
    first_layer: str | None  # the first whose gap goes beyond float32 rounding
    culprit: str | None  # the first whose gap its inputs and its precision can't explain
    gap: float | None  # between the outputs; None if they have no tensor of the same shape
    differences: tuple[Difference, ...]
    layers: tuple[LayerGap, ...]
    only_in_a: tuple[str, ...]  # modules that have no match
    only_in_b: tuple[str, ...]
    sampled: bool
    notes: tuple[str, ...]
    a: Run
    b: Run
