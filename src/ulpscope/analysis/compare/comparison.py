"""`compare`, and the result that it returns."""

import math
import numbers
import textwrap
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

import numpy as np

from ulpscope.analysis.compare import evidence, wording
from ulpscope.analysis.compare.evidence import Element
from ulpscope.analysis.compare.gaps import Gaps
from ulpscope.analysis.compare.judgement import Cause, Judgement
from ulpscope.analysis.compare.named import named_tensors
from ulpscope.analysis.compare.rules import judge
from ulpscope.analysis.compare.tolerance import tolerance_for
from ulpscope.analysis.compare.yardsticks import Yardsticks
from ulpscope.analysis.measures import doubles, relative_l2
from ulpscope.analysis.sides import Side, as_side, check_comparable
from ulpscope.analysis.verdicts import PRECISIONS, Precision, Verdict, severity
from ulpscope.errors import InputError
from ulpscope.storage import json_data
from ulpscope.text import counted, number

FORMAT_VERSION = 1
Closer = Literal["a", "b", "neither"]
# Two draws of the same kind of rounding noise differ by about this factor.
_CLEARLY_CLOSER = 1.25
_LISTED = 20  # names, in a printout or a message
_NO_TOLERANCE = "No tolerance is offered: one that passed this gap would pass unrelated values too."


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
    rtol: float | None  # these three are None unless the gap is surely rounding
    atol: float | None
    assert_close: str | None
    certain: bool = True  # if not, the verdict is a best guess
    cause: Cause | None = None
    # For many tensors, the fields above are those of the worst, which has this name.
    name: str | None = None
    parts: dict[str, "Comparison"] = field(default_factory=dict)

    @property
    def title(self) -> str:
        if not self.certain:
            return wording.CANT_TELL
        is_double = self.cause == "float64-rounding"
        return "Float64 rounding" if is_double else wording.TITLES[self.verdict]

    @property
    def headline(self) -> str:
        return f"{self.title}. {self.summary}" if self.certain else self.summary

    @property
    def lesson_page(self) -> str:
        return self._lesson[0]

    @property
    def lesson_preset(self) -> str | None:
        return self._lesson[1]

    @property
    def _lesson(self) -> tuple[str, str | None]:
        preset = "planted-bug" if self.verdict == "not-rounding" else None
        return wording.CAUSE_LESSONS.get(self.cause, (wording.LESSONS[self.verdict], preset))

    @property
    def lesson(self) -> str:
        """The path of the app's page that teaches this cause, or else this verdict."""
        query = f"?preset={self.lesson_preset}" if self.cause in wording.CAUSE_LESSONS else ""
        return "/" + self.lesson_page.replace("-", "_") + query

    def to_dict(self) -> dict[str, Any]:
        """Strict JSON data: a number that is not finite becomes "nan", "inf" or "-inf"."""
        own = json_data(asdict(replace(self, parts={})))
        parts = {name: part.to_dict() for name, part in self.parts.items()}
        return {"version": FORMAT_VERSION, **own, "parts": parts, "lesson": self.lesson}

    def __repr__(self) -> str:
        opening = f"{self.verdict}: {self.summary}"
        if not self.certain:
            opening = f"{self.summary} Best guess: {self.verdict}."
        lines = [textwrap.fill(opening, 100)]
        lines += section("Each tensor, the worst first", self._part_lines())
        lines += section("Evidence", self.evidence)
        lines += section("What these outputs cannot settle", self.caveats)
        if self.assert_close:
            subject = f" {self.name!r}" if self.parts else ""
            lines += ["", f"A test that fits{subject}", f"  {self.assert_close}"]
        return "\n".join([*lines, "", f"To learn more, run `ulpscope` and open {self.lesson}"])

    def _part_lines(self) -> tuple[str, ...]:
        ranked = sorted(self.parts.items(), key=lambda item: _gravity(item[1]), reverse=True)
        lines = [
            f"{name!r}: {part.title}{f' ({part.cause})' if part.cause else ''}"
            for name, part in ranked[:_LISTED]
        ]
        return (*lines, *([f"and {len(ranked) - _LISTED:,} more"] if ranked[_LISTED:] else []))


def section(title: str, sentences: tuple[str, ...]) -> list[str]:
    """A titled list for the terminal, or nothing if it is empty."""
    items = [
        textwrap.fill(each, 100, initial_indent="  - ", subsequent_indent="    ")
        for each in sentences
    ]
    return ["", title, *items] if items else []


def compare(
    a: Any,
    b: Any,
    reference: Any = None,
    *,
    precision: Precision | None = None,
    scale: float | None = None,
) -> Comparison:
    """Judge whether two outputs differ by rounding.

    `a` and `b` are tensors or arrays of one shape, on any device, or like dicts, tuples or model
    outputs of them. Their order does not affect the verdict. Given a `reference`, such as a
    float64 run, the result also says which side is closer to it. `precision` is the coarsest
    format that either side computed in. `scale` is the size of the terms that were summed, for
    results that cancel to near zero. Raises `InputError` if the sides cannot be compared.
    """
    return compare_with_gaps(a, b, reference, precision=precision, scale=scale)[0]


def compare_with_gaps(
    a: Any,
    b: Any,
    reference: Any = None,
    *,
    precision: Precision | None = None,
    scale: float | None = None,
) -> tuple[Comparison, Gaps]:
    """The comparison, and the gaps of the tensor that decided it."""
    if precision is not None and precision not in PRECISIONS:
        raise InputError(f"precision must be one of {', '.join(PRECISIONS)}, not {precision!r}")
    scale = _checked_scale(scale)
    firsts, seconds = named_tensors(a, "a"), named_tensors(b, "b")
    if firsts is None and seconds is None:
        return _compare_one(a, b, reference, precision, scale)
    if firsts is None or seconds is None:
        raise InputError("one of a and b is a single tensor and the other is not: choose a tensor")
    references = {} if reference is None else named_tensors(reference, "reference")
    if references is None:
        raise InputError("the reference must hold tensors of the same names as a and b")
    return _compare_many(firsts, seconds, references, precision, scale)


def _checked_scale(scale: Any) -> float | None:
    if scale is None:
        return None
    value = scale.item() if getattr(scale, "ndim", None) == 0 else scale
    if not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise InputError(f"scale must be a positive number, not {scale!r}")
    return float(value)


def _compare_many(
    firsts: dict[str, Any],
    seconds: dict[str, Any],
    references: dict[str, Any],
    precision: Precision | None,
    scale: float | None,
) -> tuple[Comparison, Gaps]:
    parts: dict[str, Comparison] = {}
    worst: tuple[str, Gaps] | None = None
    for name in (each for each in firsts if each in seconds):
        try:
            a, b = as_side(firsts[name], "a"), as_side(seconds[name], "b")
            if a.shape == b.shape and not a.values.size:
                continue
            parts[name], gaps = _compare_one(a, b, references.get(name), precision, scale)
        except InputError as error:
            raise InputError(f"in {name!r}: {error}") from None
        if worst is None or _gravity(parts[name]) > _gravity(parts[worst[0]]):
            worst = name, gaps
    if worst is None:
        raise InputError(
            f"a and b have no name in common that holds numbers: a has {_names(list(firsts))}, "
            f"and b has {_names(list(seconds))}"
        )
    name, gaps = worst
    unmatched = [
        f"Only {side} has {_names(names)}, which could not be compared."
        for side, own, other in (("A", firsts, seconds), ("B", seconds, firsts))
        if (names := [each for each in own if each not in other])
    ]
    chosen = parts[name]
    which = f"That is {name!r}, the worst of {counted(len(parts), 'tensor')}."
    if chosen.verdict == "identical" and chosen.certain:
        which = f"That is {name!r}, and every tensor that both sides have is identical."
    summary = " ".join([chosen.summary, which, *unmatched])
    return replace(chosen, summary=summary, name=name, parts=parts), gaps


def _gravity(comparison: Comparison) -> tuple[int, int, float]:
    """A sure fault comes first, then anything undecided, then what is surely rounding."""
    is_fault = severity(comparison.verdict) >= severity("not-rounding")
    rank = 1 if not comparison.certain else 2 if is_fault else 0
    return rank, severity(comparison.verdict), -(comparison.bits or math.inf)


def _names(names: list[str]) -> str:
    return ", ".join(map(repr, names[:_LISTED])) + (", ..." if names[_LISTED:] else "")


@np.errstate(over="ignore", invalid="ignore", divide="ignore")
def _compare_one(
    a: Any, b: Any, reference: Any, precision: Precision | None, scale: float | None
) -> tuple[Comparison, Gaps]:
    first, second = as_side(a, "a"), as_side(b, "b")
    check_comparable(first, second, ("a", "b"))
    closer, against_reference = None, []
    if reference is not None:
        closer, sentence = _closer(first, second, as_side(reference, "reference"))
        against_reference = [sentence]

    gaps = Gaps(first, second)
    judgement = judge(gaps, precision, scale)
    bits = _bits(gaps, judgement)
    worst, flips = evidence.worst_elements(gaps), evidence.argmax_flips(gaps)
    tolerance = tolerance_for(Yardsticks(gaps, scale or 0.0), judgement)
    caveats = list(wording.caveats(gaps, judgement, precision))
    is_rounding = severity(judgement.verdict) < severity("not-rounding")
    if is_rounding and judgement.certain and not tolerance and not first.cuts:
        caveats.append(_NO_TOLERANCE)
    comparison = Comparison(
        verdict=judgement.verdict,
        summary=wording.summary(gaps, judgement, bits, precision),
        evidence=(*against_reference, *wording.evidence(gaps, judgement, worst, flips)),
        caveats=tuple(caveats),
        bits=bits,
        max_abs=float(gaps.gap.max()),
        worst=worst,
        argmax_flips=flips.count if flips else None,
        closer=closer,
        rtol=tolerance.rtol if tolerance else None,
        atol=tolerance.atol if tolerance else None,
        assert_close=tolerance.call if tolerance else None,
        certain=judgement.certain,
        cause=judgement.cause,
    )
    return comparison, gaps


def _bits(gaps: Gaps, judgement: Judgement) -> float | None:
    if not judgement.to_size:
        return None
    return min(max(0.0, -math.log2(judgement.to_size)), *(each.bits for each in gaps.storage))


def _closer(first: Side, second: Side, reference: Side) -> tuple[Closer, str]:
    check_comparable(first, reference, ("a", "reference"))
    truth = reference.values
    if not np.isfinite(truth).any():
        return "neither", "The reference has no finite value, so it cannot say which is closer."
    values = first.values, second.values
    measure = "relative L2 error"
    a, b = (relative_l2(each, truth) for each in values)
    if not truth.any():
        measure = "largest error"
        a, b = (float(np.nan_to_num(np.abs(doubles(each)), nan=np.inf).max()) for each in values)
    errors = f"the {measure} is {number(a)} for A and {number(b)} for B"
    if a * _CLEARLY_CLOSER < b:
        return "a", f"A is closer to the reference: {errors}."
    if b * _CLEARLY_CLOSER < a:
        return "b", f"B is closer to the reference: {errors}."
    return "neither", f"Neither side is clearly closer to the reference: {errors}."
