"""What `diff` returns."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, ClassVar, Literal

from msgspec import Meta

from ulpscope.analysis.allowance import rounding_gap
from ulpscope.analysis.gaps import Gaps
from ulpscope.analysis.limits import AMPLIFICATION, STEP
from ulpscope.analysis.measures import BINS_PER_DECADE, bin_counts
from ulpscope.analysis.report import Answer, Bullets, Chart, Section, Table, facts
from ulpscope.analysis.report.blocks import layer_to_mark
from ulpscope.analysis.verdicts import Precision, Verdict, is_fault
from ulpscope.analysis.walk import layer_label, layer_title
from ulpscope.storage import Count, StoredFormat
from ulpscope.text import listed_layers, number

LAYERS_NOTE = (
    "A layer's gap is how far apart the two runs are there, over the size of the values: 1e-4 "
    "means that about four digits agree. A few far-off elements raise it. Storing a result in a "
    "16-bit dtype does not. The inherited gap is the largest that earlier layers handed on, "
    f"averaged over the elements and counting that storing. Rounding allows up to {AMPLIFICATION} "
    "times that, plus the layer's own rounding, so only a jump is a fault."
)
_MOST_PRINTED = 2  # of the things that differ before any arithmetic
_FARTHEST_BIN = 20 * BINS_PER_DECADE


@dataclass(frozen=True)
class Difference:
    """Something that differs before any arithmetic."""

    name: Literal["inputs", "weights", "mode", "settings", "dtype", "flags", "device", "versions"]
    text: str


@dataclass(frozen=True)
class Spread:
    """A histogram of the elements' gaps, as shares of the tensor's typical size."""

    # The first bin starts at 10 ** (lowest / BINS_PER_DECADE).
    lowest: Annotated[int, Meta(ge=-_FARTHEST_BIN, le=_FARTHEST_BIN)] = 0
    counts: Annotated[tuple[Count, ...], Meta(max_length=2 * _FARTHEST_BIN + 1)] = ()
    equal: Count = 0
    non_finite: Count = 0

    @classmethod
    def of(cls, gaps: Gaps) -> "Spread":
        equal, counts = gaps.gap.size - gaps.differing - len(gaps.clashes), {}
        if gaps.differing and not gaps.is_whole and 0 < gaps.size < math.inf:
            counts = bin_counts((gaps.gap[gaps.gap > 0] / gaps.size).clip(1e-19, 1e19))
        return cls(min(counts, default=0), tuple(counts.values()), equal, len(gaps.clashes))


@dataclass(frozen=True)
class LayerGap:
    """One call of one module, forward or backward."""

    name: str  # from A's named_modules(): "" is the model itself
    name_in_b: str
    kind: str
    call: int  # from 1: a reused module has a row for each call
    backward: bool
    verdict: Verdict
    gap: float  # in what its own code made: where that is furthest above `allowed`
    inherited: float  # the largest overall gap handed on so far, with a narrow dtype's rounding
    allowed: float  # by what it inherited and by its precision
    precision: Precision
    spread: Spread

    @property
    def label(self) -> str:
        return layer_label(self.name, self.call) + (" (backward)" if self.backward else "")

    @property
    def title(self) -> str:
        return layer_title(self.kind, self.name, self.call, backward=self.backward)

    @property
    def outcome(self) -> str:
        """The verdict, or what explains a gap that is too large for the layer's own rounding."""
        if is_fault(self.verdict) or self.gap <= rounding_gap(STEP[self.precision]):
            return self.verdict
        return "inherited" if self.gap <= self.allowed else "see the notes"


@dataclass(frozen=True)
class Run:
    model: str
    device: str
    source: Literal["measured", "emulated", "recorded", "estimated"]
    environment: dict[str, str]
    flags: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, repr=False, kw_only=True)
class DiffReport(Answer):
    FORMAT: ClassVar = StoredFormat("diff", 2, "ulpscope.diff(a, b).save(path)")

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

    @property
    def has_half_precision(self) -> bool:
        return any(x.precision in ("fp16", "bf16") for x in self.layers)

    @property
    def difference_lines(self) -> list[str]:
        same = "No difference was found in inputs, weights, mode, dtype, flags or versions."
        return [each.text for each in self.differences] or [same]

    @property
    def chart(self) -> Chart:
        series = {
            "Explained": [None if is_fault(x.verdict) else x.gap for x in self.layers],
            "At fault": [x.gap if is_fault(x.verdict) else None for x in self.layers],
        }
        labels, allowed = [x.label for x in self.layers], [x.allowed for x in self.layers]
        marked = layer_to_mark(self.layers, self.culprit, self.first_layer)
        return Chart("Layers, in order", "Gap (smaller is better)", labels, series, allowed, marked)

    def answer(self) -> Iterator[str]:
        yield self.headline
        if self.cause != "inputs":
            yield " ".join(each.text for each in self.differences[:_MOST_PRINTED])
        yield f"A: {self.a.device} ({self.a.source}). B: {self.b.device} ({self.b.source})."

    def sections(self) -> Iterator[Section]:
        yield Section("", self.headline)
        yield Section("", self.chart)
        yield Section("Before any arithmetic", Bullets(self.difference_lines))
        unmatched = {"A": self.only_in_a, "B": self.only_in_b}
        alone = [f"Only in {side}: {listed_layers(x)}." for side, x in unmatched.items() if x]
        yield Section("What was and was not compared", Bullets([*alone, *self.notes]))
        rows = [
            (x.label, x.kind, number(x.inherited), number(x.gap), number(x.allowed), x.outcome)
            for x in self.layers
        ]
        table = Table(("layer", "type", "inherited", "gap", "allowed", "verdict"), rows)
        yield Section("Layers", table, LAYERS_NOTE)
        runs = [
            f"{side}: {run.model} on {run.device} ({run.source}). "
            f"{facts('Versions', run.environment)} {facts('Flags', run.flags)}"
            for side, run in (("A", self.a), ("B", self.b))
        ]
        yield Section("The two runs", Bullets(runs))
