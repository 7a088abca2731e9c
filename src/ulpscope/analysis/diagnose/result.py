"""What `diagnose` returns."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal, Self

from ulpscope.analysis.report import Answer, Bullets, Chart, Code, Section, Table, facts
from ulpscope.analysis.report.blocks import layer_to_mark
from ulpscope.analysis.verdicts import Verdict
from ulpscope.analysis.walk import layer_label, layer_title
from ulpscope.storage import Size, StoredFormat
from ulpscope.text import number

LAYERS_NOTE = (
    "An error is how far a result is from float64's, over its size: 1e-4 means about four correct "
    "digits. Added is from identical inputs. Inherited is the error already in the layer's inputs."
)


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
    cause: str | None = None  # the pattern in `added`, as `compare` names it, or "amplified"

    @property
    def label(self) -> str:
        return layer_label(self.name, self.call)

    @property
    def title(self) -> str:
        return layer_title(self.kind, self.name, self.call)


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


@dataclass(frozen=True, repr=False, kw_only=True)
class Diagnosis(Answer):
    FORMAT: ClassVar = StoredFormat("report", 3, "ulpscope.diagnose(...).save(path)")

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
    flags: dict[str, str] = field(default_factory=dict)

    @classmethod
    def parse(cls, data: bytes) -> Self:
        report = super().parse(data)
        # Version 1 had no `certain`, and called outputs identical even where it had only guessed.
        is_guess = report.verdict == "identical" and report.source == "estimated"
        return replace(report, certain=False) if is_guess else report

    @property
    def headline(self) -> str:
        if any(self.summary.startswith(check.text) for check in self.checks if not check.passed):
            return f"A check failed. {self.summary}"
        return super().headline

    @property
    def chart(self) -> Chart:
        series = {
            "Added on the CPU": [x.cpu_added for x in self.layers],
            "Added on the device": [x.added for x in self.layers],
            "Inherited": [x.inherited for x in self.layers],
        }
        labels = [x.label for x in self.layers]
        marked = layer_to_mark(self.layers, self.culprit, self.first_layer)
        return Chart("Layers, in order", "Error (smaller is better)", labels, series, marked=marked)

    def answer(self) -> Iterator[str | Code]:
        yield self.headline
        if self.fix:
            yield Code(self.fix)
        yield self._cost()
        yield f"CPU against {self.device} ({self.source})."

    def sections(self) -> Iterator[Section]:
        overview = (
            f"The output differs from the CPU's by {number(self.gap)} of its size. Against "
            f"float64, the CPU is off by {number(self.cpu_error)} and the device by "
            f"{number(self.device_error)}."
        )
        yield Section("", self.headline, overview)
        yield Section("", self.chart)
        yield Section("The fix", Code(self.fix) if self.fix else None, self._cost())
        checks = [f"{'OK' if each.passed else 'Warning'}: {each.text}" for each in self.checks]
        yield Section("Checks for causes other than rounding", Bullets(checks))
        rows = [
            (x.label, x.kind, number(x.added), number(x.cpu_added), number(x.inherited), x.verdict)
            for x in self.layers
        ]
        table = Table(("layer", "type", "added", "CPU added", "inherited", "verdict"), rows)
        yield Section("Layers", table, LAYERS_NOTE)
        trials = [_trial_row(trial) for trial in self.trials]
        yield Section(
            "The settings that were tried",
            Table(("change", "gap to the CPU", "result", "source"), trials),
        )
        yield Section("Notes", Bullets(self.notes))
        yield Section(
            "The run",
            f"{self.model}: CPU against {self.device} ({self.source}). "
            f"{facts('Versions', self.environment)} {facts('Flags', self.flags)}",
        )

    def _cost(self) -> str:
        before, after = self.seconds, self.seconds_with_fix
        if not before or after is None:
            return ""
        return (
            f"A forward pass took {before * 1e3:.3g} ms without the fix and {after * 1e3:.3g} ms "
            f"with it: {after / before:.2f} times as long."
        )


def _trial_row(trial: Trial) -> tuple[str, ...]:
    if trial.gap is None:
        return trial.label, "", f"not run: {trial.skipped}", ""
    result = "closes the gap" if trial.closes else str(trial.verdict)
    return trial.label, number(trial.gap), result, trial.source or ""
