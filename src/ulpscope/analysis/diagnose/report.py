"""What `diagnose` found."""

import os
from dataclasses import dataclass
from pathlib import Path

from ulpscope.analysis.verdicts import Verdict
from ulpscope.files import write_whole


@dataclass(frozen=True)
class Check:
    """One of the causes that are not rounding."""

    name: str  # "training-mode", "random-numbers" or "repeatable"
    passed: bool
    text: str


@dataclass(frozen=True)
class Layer:
    """One call of one module. Errors are relative L2 errors against float64."""

    name: str  # from named_modules(): "" is the model itself
    kind: str
    call: int  # from 1: a reused module has a row for each call
    verdict: Verdict  # on `added`
    added: float  # by its own code on the device, from identical inputs
    cpu_added: float  # the same, on the CPU
    inherited: float  # in its inputs on the device
    total: float  # in its outputs on the device
    narrow: bool  # it gave tensors with fewer bits than float32
    drew_random: bool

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
    gap: float | None = None  # relative L2
    closes: bool = False
    source: str | None = None
    skipped: str | None = None  # why it was not run


@dataclass(frozen=True, repr=False)
class Report:
    """Print it, show it in a notebook, or `save` it and open the file on the Diagnose page."""

    verdict: Verdict
    summary: str
    first_layer: str | None  # the first whose own error goes beyond float32 rounding
    culprit: str | None  # the first whose own error is not rounding at all
    fix: str | None  # code
    seconds: float | None  # for one forward pass, on a real GPU
    seconds_with_fix: float | None
    gap: float  # the output on the device against the CPU's, relative L2
    cpu_error: float  # the outputs against float64
    device_error: float
    checks: tuple[Check, ...]
    layers: tuple[Layer, ...]
    trials: tuple[Trial, ...]
    notes: tuple[str, ...]
    model: str
    source: str  # "measured", "emulated" or "estimated"
    device: str
    environment: dict[str, str]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write versioned JSON. It holds names and errors, but no weights, inputs or outputs."""
        from ulpscope.analysis.diagnose.storage import report_json

        write_whole(Path(path), report_json(self), "report")

    def __repr__(self) -> str:
        from ulpscope.analysis.diagnose.printing import as_text

        return as_text(self)

    def _repr_html_(self) -> str:
        from ulpscope.analysis.diagnose.printing import as_html

        return as_html(self)
