"""What every scenario is made of."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import pandas as pd

from ulpscope.devices.base import Device
from ulpscope.errors import InputError
from ulpscope.fixes import TF32_OFF
from ulpscope.lab.parameters import Value, build, values_of
from ulpscope.lab.story import Story
from ulpscope.steps import Steps
from ulpscope.traces.provenance import Provenance

if TYPE_CHECKING:
    from ulpscope.lab.runs import Measured, Run

P = TypeVar("P")


@dataclass(frozen=True)
class Result:
    """What an experiment found. Results are cached and shared, so keep them small and unchanged."""

    finding: str  # one computed sentence of plain text, with at most three figures
    provenance: Provenance
    metrics: Mapping[str, float | int | bool | None] = field(default_factory=dict)
    tables: Mapping[str, pd.DataFrame] = field(default_factory=dict)  # binned, ready to chart
    explanation: tuple[str, ...] = ()  # Markdown paragraphs that use this run's numbers
    notes: tuple[str, ...] = ()  # caveats about this run


def metric(result: Result, name: str) -> float:
    """One of a result's metrics as a number. None becomes NaN, which fails every comparison."""
    value = result.metrics[name]
    return math.nan if value is None else value


Experiment = Callable[[P, Device], Steps[Result]]


@dataclass(frozen=True)
class Preset:
    name: str  # stable: it is used in links and on the command line
    label: str
    values: Mapping[str, Value]
    claim: str  # what it teaches, on an H100
    holds: Callable[[Result], bool]
    show_claim: bool = False  # under the finding, for a claim that says more than the finding does


@dataclass(frozen=True)
class Fix:
    values: Mapping[str, Value]  # the parameters that "apply the fix" sets
    code: str
    cost: str
    summary: str = ""  # a few words, beside the switch
    line: str = ""  # the code beside the switch, if that is not the start of `code`

    @property
    def short_code(self) -> str:
        if self.line:
            return self.line
        if self.code.startswith(TF32_OFF):  # its lines work only together
            return TF32_OFF
        return self.code.strip().splitlines()[0].partition("  #")[0]


@dataclass(frozen=True)
class Scenario(Generic[P]):
    name: str
    question: str
    params_type: type[P]
    experiment: Experiment[P]
    presets: tuple[Preset, ...]
    fix: Fix | None = None
    story: Callable[[P], Story] | None = None
    # Raises ParameterError for an impossible geometry.
    check: Callable[[P], object] | None = None
    # The same for a step so long that it would hold up other visitors. Only the pages ask.
    check_steps: Callable[[P], object] | None = None
    # Multiply-adds in the experiment, which is what the size limit counts.
    work: Callable[[P], int] | None = None
    # What `ulpscope run` runs, if that is more than `experiment`.
    for_command: Experiment[P] | None = None
    # Slower experiments, run after the main chart is up.
    details: Mapping[str, Experiment[P]] = field(default_factory=dict)
    # The computation, in plain PyTorch. The kernels and "Follow one number" are derived from it.
    runs: Callable[[P], Iterable["Run"]] | None = None
    # The metrics that follow from those runs' outputs. The script is these two functions' source.
    figures: Callable[[P, Iterable["Measured"]], Mapping[str, Any]] | None = None
    # The script of a page that has no `figures`.
    script: Callable[[P], str] | None = None
    # Groups of parameters. Every combination of a group's slider stops is recorded.
    recorded_stops: tuple[tuple[str, ...], ...] = ()
    # What `ulpscope record` runs. If None: each preset and those stops, with and without the fix.
    record: Callable[[Device], Steps[None]] | None = None

    def preset(self, name: str) -> Preset:
        for preset in self.presets:
            if preset.name == name:
                return preset
        names = ", ".join(preset.name for preset in self.presets)
        if not names:
            raise InputError(f"preset {name[:40]!r} is unknown: this page has no presets")
        raise InputError(f"preset must be one of {names}, not {name[:40]!r}")

    def preset_showing(self, params: P) -> Preset | None:
        values = values_of(params)
        defaults = values_of(self.params_type())
        return next((each for each in self.presets if {**defaults, **each.values} == values), None)

    def params(self, preset: str | None = None, /, **values: Value) -> P:
        """Checked parameters: the defaults, then the preset, then `values`."""
        params = build(
            self.params_type, {**(self.preset(preset).values if preset else {}), **values}
        )
        if self.check:
            self.check(params)
        return params
