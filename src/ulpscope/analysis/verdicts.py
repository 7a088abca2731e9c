"""The five answers to "is this rounding or a bug?"."""

from typing import Literal, get_args

# From the mildest to the gravest.
Verdict = Literal["identical", "fp32-rounding", "reduced-precision", "not-rounding", "non-finite"]
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)


def severity(verdict: Verdict) -> int:
    return VERDICTS.index(verdict)


def beyond_fp32(verdict: Verdict) -> bool:
    return severity(verdict) > severity("fp32-rounding")
