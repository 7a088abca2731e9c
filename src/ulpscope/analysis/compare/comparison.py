"""`compare`, and the result that it returns."""

import math
import textwrap
from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np

from ulpscope.analysis.compare import evidence, wording
from ulpscope.analysis.compare.evidence import Element
from ulpscope.analysis.compare.gaps import Gaps
from ulpscope.analysis.compare.rules import Judgement, judge
from ulpscope.analysis.compare.sides import Side, as_side, check_comparable
from ulpscope.analysis.measures import relative_l2
from ulpscope.analysis.verdicts import Verdict
from ulpscope.storage import json_data
from ulpscope.text import number

FORMAT_VERSION = 1
Closer = Literal["a", "b", "neither"]
# Two draws of the same kind of rounding noise differ by about this factor.
_CLEARLY_CLOSER = 1.25


@dataclass(frozen=True, repr=False)
class Comparison:
    """A verdict with its evidence. `str()` gives all of it in plain words."""

    verdict: Verdict
    summary: str
    evidence: tuple[str, ...]
    caveats: tuple[str, ...]  # what the outputs alone cannot settle
    bits: float | None  # of agreement in a typical element; None if that shows no gap
    max_abs: float  # the largest gap where both sides are finite
    worst: tuple[Element, ...]
    argmax_flips: int | None
    closer: Closer | None  # to the reference, if one was given
    rtol: float | None  # these three are None unless the gap is rounding
    atol: float | None
    assert_close: str | None

    @property
    def lesson(self) -> str:
        """The path of the app's page that teaches this verdict."""
        return "/" + wording.LESSONS[self.verdict].replace("-", "_")

    def to_dict(self) -> dict[str, Any]:
        """Strict JSON data: a number that is not finite becomes "nan", "inf" or "-inf"."""
        return {"version": FORMAT_VERSION, **json_data(asdict(self)), "lesson": self.lesson}

    def __repr__(self) -> str:
        lines = [textwrap.fill(f"{self.verdict}: {self.summary}", 100)]
        lines += section("Evidence", self.evidence)
        lines += section("What these outputs cannot settle", self.caveats)
        if self.assert_close:
            lines += ["", "A test that fits", f"  {self.assert_close}"]
        return "\n".join([*lines, "", f"To learn more, run `ulpscope` and open {self.lesson}"])


def section(title: str, sentences: tuple[str, ...]) -> list[str]:
    """A titled list for the terminal, or nothing if it is empty."""
    items = [
        textwrap.fill(each, 100, initial_indent="  - ", subsequent_indent="    ")
        for each in sentences
    ]
    return ["", title, *items] if items else []


def compare(a: Any, b: Any, reference: Any = None) -> Comparison:
    """Judge whether two outputs differ by rounding.

    `a` and `b` are tensors or arrays of one shape, on any device. Neither their order nor their
    scale affects the verdict. Given a `reference`, such as a float64 run, the result also says
    which side is closer to it. Raises `InputError` if they cannot be compared.
    """
    return compare_with_gaps(a, b, reference)[0]


@np.errstate(over="ignore", invalid="ignore")
def compare_with_gaps(a: Any, b: Any, reference: Any = None) -> tuple[Comparison, Gaps]:
    first, second = as_side(a, "a"), as_side(b, "b")
    check_comparable(first, second, ("a", "b"))
    closer, against_reference = None, []
    if reference is not None:
        closer, sentence = _closer(first, second, as_side(reference, "reference"))
        against_reference = [sentence]

    gaps = Gaps(first, second)
    judgement = judge(gaps)
    bits = max(0.0, -math.log2(judgement.to_size)) if judgement.to_size else None
    worst, flips = evidence.worst_elements(gaps), evidence.argmax_flips(gaps)
    rtol, atol, assert_close = _test_that_fits(gaps, judgement)
    comparison = Comparison(
        verdict=judgement.verdict,
        summary=wording.summary(gaps, judgement, bits),
        evidence=(*against_reference, *wording.evidence(gaps, judgement, worst, flips)),
        caveats=tuple(wording.caveats(gaps, judgement)),
        bits=bits,
        max_abs=float(gaps.gap.max()),
        worst=worst,
        argmax_flips=flips.count if flips else None,
        closer=closer,
        rtol=rtol,
        atol=atol,
        assert_close=assert_close,
    )
    return comparison, gaps


def _closer(first: Side, second: Side, reference: Side) -> tuple[Closer, str]:
    check_comparable(first, reference, ("a", "reference"))
    truth = np.asarray(reference.values, np.float64)
    if not np.isfinite(truth).any():
        return "neither", "The reference has no finite value, so it cannot say which is closer."
    values = [np.asarray(side.values, np.float64) for side in (first, second)]
    measure = "relative L2 error"
    a, b = (relative_l2(each, truth) for each in values)
    if not truth.any():
        measure = "largest error"
        a, b = (float(np.nan_to_num(np.abs(each), nan=np.inf).max()) for each in values)
    errors = f"the {measure} is {number(a)} for A and {number(b)} for B"
    if a * _CLEARLY_CLOSER < b:
        return "a", f"A is closer to the reference: {errors}."
    if b * _CLEARLY_CLOSER < a:
        return "b", f"B is closer to the reference: {errors}."
    return "neither", f"Neither side is clearly closer to the reference: {errors}."


def _test_that_fits(
    gaps: Gaps, judgement: Judgement
) -> tuple[float, float, str] | tuple[None, None, None]:
    # These are the relative tolerances that assert_close has for float32, float16 and bfloat16.
    if judgement.verdict == "identical":
        rtol = 0.0
    elif judgement.verdict == "fp32-rounding":
        rtol = 1.3e-6
    elif judgement.verdict == "reduced-precision":
        coarse = judgement.to_size > 2**-11 or any(each.step > 2**-10 for each in gaps.storage)
        rtol = 1.6e-2 if coarse else 1e-3
    else:
        return None, None, None
    atol = evidence.fitting_atol(gaps, rtol)
    options = [f"rtol={rtol:g}", f"atol={atol:g}", "check_device=False"]
    first, second = gaps.sides
    if first.dtype != second.dtype:
        options.append("check_dtype=False")
    if not gaps.finite.all() and np.isnan(first.values).any():
        options.append("equal_nan=True")
    return rtol, atol, f"torch.testing.assert_close(a, b, {', '.join(options)})"
