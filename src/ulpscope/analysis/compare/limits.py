"""How large a gap each format's rounding can leave, set against how much the values vary."""

from dataclasses import dataclass, replace

from ulpscope.analysis.compare.gaps import Gaps
from ulpscope.analysis.measures import FP32_LIMIT
from ulpscope.analysis.verdicts import Precision


@dataclass(frozen=True)
class Limits:
    step: float  # of the format, between 1 and the next number up
    usual: float  # a typical gap up to this is rounding
    line: float  # up to this, rounding is still the better guess
    bug: float  # beyond this, it is not rounding
    element: float  # up to this, no single element stands out


def _of_wide(step: float) -> Limits:
    """A sum rounds at each addition, so its error grows to many steps."""
    line = FP32_LIMIT / 2.0**-23 * step
    # One TF32 input that falls on the other side of a tie moves a few outputs by about 4 lines.
    return Limits(step, usual=line / 4, line=line, bug=2 * line, element=4 * line)


def _of_narrow(step: float) -> Limits:
    """Only inputs and outputs are rounded to a narrow format. The sums stay in float32."""
    return Limits(step, usual=2 * step, line=4 * step, bug=8 * step, element=8 * step)


LIMITS: dict[Precision, Limits] = {
    "fp64": replace(
        _of_wide(2.0**-52), usual=2.0**-42, line=2.0**-36, bug=2.0**-30, element=2.0**-30
    ),
    "fp32": _of_wide(2.0**-23),
    "tf32": _of_narrow(2.0**-10),
    "fp16": _of_narrow(2.0**-10),
    "bf16": _of_narrow(2.0**-7),
}


def limits_for(gaps: Gaps, precision: Precision | None) -> Limits:
    step = max(storage.step for storage in gaps.storage)
    if precision == "fp64" and step >= LIMITS["fp32"].step:
        return LIMITS["fp32"]  # storing the result as float32 rounded it
    if precision:
        return LIMITS[precision]
    if step >= LIMITS["bf16"].step:
        return _of_narrow(step)
    # Any format may have been used. TF32 and FP16 need no sign in the outputs, as a GPU uses them
    # unasked. BF16 is only a guess unless a side is stored in it.
    element = LIMITS["fp16" if step >= LIMITS["fp16"].step else "fp32"].element
    bf16 = LIMITS["bf16"]
    return replace(bf16, usual=LIMITS["tf32"].usual, line=bf16.usual, element=element)
