"""A run as a list of steps, and the first step whose gap is past its allowance.

A tensor is judged each time that a module is entered or left. Between two such moments only one
module's own code runs, so the first gap that is too large names the innermost module at fault.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

from ulpscope.analysis.judgement import Judgement
from ulpscope.analysis.measures import ratio
from ulpscope.analysis.verdicts import Precision, Verdict, beyond_fp32, severity
from ulpscope.traces.events import ModuleCall


@dataclass(frozen=True, kw_only=True)
class Step:
    """One tensor, and how it was judged."""

    author: ModuleCall  # whose own code made it
    judgement: Judgement
    precision: Precision  # the coarsest format that this code computed in
    backward: bool = False
    is_given: bool = False  # it came from outside: an input, or the gradient of the loss
    has_nan: bool = False
    integers: int = 0  # how many differ, if the tensor holds integers
    # If the gap is more than its format usually leaves, but within its measured noise floor: the
    # operation in which rounding grew, or "" if that is not known.
    amplified_in: str | None = None
    # The two runs agree, though both are further from float64 than rounding explains.
    leaves_float64: bool = False

    @property
    def verdict(self) -> Verdict:
        return self.judgement.verdict


AnyStep = TypeVar("AnyStep", bound=Step)


def first(steps: Iterable[AnyStep], least: Verdict) -> AnyStep | None:
    """The first with this verdict or a graver one. No later step is asked for."""
    return next((step for step in steps if severity(step.verdict) >= severity(least)), None)


def by_call(steps: Iterable[AnyStep]) -> list[tuple[AnyStep, list[AnyStep]]]:
    """For each call and direction, the step that speaks for it, and all its steps.

    Calls come in the order that they finish. But a parent's own gap comes where it arose, before
    those of the children that the parent then calls.
    """
    own: dict[tuple[ModuleCall, bool], dict[int, AnyStep]] = {}
    for time, step in enumerate(steps):
        own.setdefault((step.author, step.backward), {})[time] = step
    rows = {}
    for timed in own.values():
        gravest = first(timed.values(), "not-rounding") or max(timed.values(), key=_nearness)
        arose = next(time for time, step in timed.items() if step is gravest)
        rows[arose if beyond_fp32(gravest.verdict) else max(timed)] = gravest, [*timed.values()]
    return [rows[time] for time in sorted(rows)]


def _nearness(step: Step) -> tuple[int, float]:
    return severity(step.verdict), ratio(step.judgement.gap, step.judgement.allowed)


def layer_label(name: str, call: int) -> str:
    """A reused module has a number for each call after the first."""
    label = name or "(model)"
    return f"{label} #{call}" if call > 1 else label


def layer_title(kind: str, name: str, call: int, *, backward: bool = False) -> str:
    title = f"{kind} '{layer_label(name, call)}'" if name else f"{kind}'s own code"
    return f"the backward pass of {title}" if backward else title
