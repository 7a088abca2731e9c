"""What `diff` and `diagnose` gather about two runs, for the table of causes to read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from ulpscope.analysis.verdicts import Conclusion, Doubt, Verdict, beyond_fp32, is_fault
from ulpscope.analysis.walk import Step, first
from ulpscope.traces.events import ModuleCall


@dataclass(frozen=True)
class LayerFacts:
    """What is known of a module's own code. Each text is a sentence, or empty."""

    kind: str
    drew_random: bool = False
    is_quantised: bool = False
    training: str = ""  # if training mode changes what it computes
    weights: str = ""  # if they differ between the runs
    settings: str = ""  # likewise
    remark: str = ""  # whatever else helps to understand a fault in it
    doubt: Doubt | None = None  # why a gap in it may be no fault at all


@dataclass(frozen=True)
class Origin:
    """The operation that first turned finite values into others."""

    words: str  # such as "mul overflows float16"
    is_overflow: bool


@dataclass(frozen=True)
class Evidence:
    steps: Sequence[Step]
    facts: Callable[[ModuleCall], LayerFacts]
    # What could hide a fault, should the answer be this kind of rounding.
    blind_spot: Callable[[Verdict], Doubt | None]
    gap: float | None  # between the outputs, relative L2
    output: Verdict  # how far apart the runs end up
    error: Verdict = "identical"  # how far the output is from float64's, if that is known
    other_inputs: str = ""  # a sentence on how the inputs differ
    nan: str = ""  # a sentence on which results have NaN
    origin_in: Callable[[Step], Origin | None] = lambda _: None
    other_fault: Conclusion | None = None  # one that no single tensor shows
    failed_check: Conclusion | None = None
    # Whether more precision was seen to close the gap: turning autocast off, or any other kind.
    closed_by: Literal["precision", "autocast"] | None = None

    @cached_property
    def own_steps(self) -> list[Step]:
        return [step for step in self.steps if not step.is_given]

    @cached_property
    def fault(self) -> Step | None:
        """The first step that is past its allowance, if that reaches the result."""
        step = first(self.own_steps, "not-rounding")
        if not step or not (beyond_fp32(self.output) or beyond_fp32(self.error)):
            return None
        # A cut graph or a missing output explains a wrong gradient better than its numbers do.
        return None if step.backward and self.other_fault else step

    @property
    def first_coarse(self) -> Step | None:
        """The first step whose gap goes beyond float32 rounding, and beyond storing its result."""
        coarse = [step for step in self.own_steps if beyond_fp32(step.verdict)]
        return next((step for step in coarse if step.judgement.gap), coarse[0] if coarse else None)

    @property
    def start_of_nan(self) -> Step | None:
        return next((step for step in self.steps if step.has_nan), None)

    @property
    def overflow(self) -> Step | None:
        """The step in which an overflow spoils the result, whether or not that stays finite."""
        step = self.start_of_nan if self.nan else None
        if not self.nan and beyond_fp32(self.error):
            far_off = (
                x
                for x in self.own_steps
                if is_fault(x.verdict) or x.leaves_float64 or x.amplified_in is not None
            )
            step = next(far_off, None)
        origin = self.origin_in(step) if step and not step.is_given else None
        return step if origin and origin.is_overflow else None

    @property
    def amplifier(self) -> Step | None:
        """The step that amplifies its own rounding the most."""
        found = (step for step in self.own_steps if step.amplified_in is not None)
        return max(found, key=lambda step: step.judgement.gap, default=None)

    @property
    def lost_to_half_precision(self) -> Step | None:
        """A step that half precision fails on both devices, so badly that the output shows it."""
        step = self.amplifier
        is_half = step and step.precision in ("fp16", "bf16")
        return step if is_half and is_fault(self.error) else None
