"""The five answers to "is this rounding or a bug?"."""

from typing import Literal, get_args

# From the mildest to the gravest.
Verdict = Literal["identical", "fp32-rounding", "reduced-precision", "not-rounding", "non-finite"]
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)
# The coarsest format that either side computed in, if the user knows it.
Precision = Literal["fp64", "fp32", "tf32", "fp16", "bf16"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)


def severity(verdict: Verdict) -> int:
    return VERDICTS.index(verdict)


def beyond_fp32(verdict: Verdict) -> bool:
    return severity(verdict) > severity("fp32-rounding")
