"""The answers to "is this rounding or a bug?", and the words for one that is not sure."""

from dataclasses import dataclass
from typing import Literal, get_args

# From the mildest to the gravest.
Verdict = Literal["identical", "fp32-rounding", "reduced-precision", "not-rounding", "non-finite"]
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)
TITLES: dict[Verdict, str] = {
    "identical": "Identical",
    "fp32-rounding": "Float32 rounding",
    "reduced-precision": "Reduced precision",
    "not-rounding": "Not rounding",
    "non-finite": "Not finite",
}
# From the finest format to the coarsest.
Precision = Literal["fp64", "fp32", "tf32", "fp16", "bf16"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)
FORMAT_NAMES: dict[Precision, str] = {
    "fp64": "float64",
    "fp32": "float32",
    "tf32": "TF32",
    "fp16": "FP16",
    "bf16": "BF16",
}


def severity(verdict: Verdict) -> int:
    return VERDICTS.index(verdict)


def beyond_fp32(verdict: Verdict) -> bool:
    return severity(verdict) > severity("fp32-rounding")


def is_fault(verdict: Verdict) -> bool:
    return severity(verdict) >= severity("not-rounding")


def gravity(verdict: Verdict, certain: bool) -> tuple[bool, bool, int]:
    """For finding the worst: a sure fault, a likely one, an open question, then sure rounding."""
    return is_fault(verdict), certain == is_fault(verdict), severity(verdict)


@dataclass(frozen=True)
class Doubt:
    """Why a verdict is not sure."""

    other_reading: str
    step: str  # the one that would settle it
    is_likelier: bool = True  # whether the verdict is more likely than the other reading

    def opening(self, verdict: Verdict) -> str:
        if not self.is_likelier:
            return "Can't tell"
        return "Probably a bug" if is_fault(verdict) else "Probably rounding"


@dataclass(frozen=True)
class Conclusion:
    verdict: Verdict
    finding: str
    culprit: str | None = None
    cause: str | None = None
    doubt: Doubt | None = None
    lead: str = ""  # a failed check, which matters more than the verdict

    @property
    def summary(self) -> str:
        text = self.finding
        if doubt := self.doubt:
            text = sentences(
                f"{doubt.opening(self.verdict)}.", text, doubt.other_reading, doubt.step
            )
        return f"{self.lead} Apart from that: {text}" if self.lead else text


def sentences(*parts: str | None) -> str:
    """Those that are not empty, as one text."""
    return " ".join(filter(None, parts))
