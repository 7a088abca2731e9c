"""What `compare` returns."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal

from ulpscope.analysis import lessons
from ulpscope.analysis.by_floor import TURN_TF32_OFF
from ulpscope.analysis.report import Answer, Bullets, Chart, Code, Report, Section, Table, facts
from ulpscope.analysis.verdicts import gravity, is_fault
from ulpscope.fixes import TF32_OFF
from ulpscope.storage import Count, Size, StoredFormat
from ulpscope.text import number

Closer = Literal["a", "b", "neither"]
_PRINTED_TESTS = 4  # lines


@dataclass(frozen=True)
class Element:
    index: tuple[int, ...]
    a: float
    b: float


@dataclass(frozen=True)
class Step:
    """One step of a run, or one of its tensors. Both sizes are root mean squares."""

    name: str
    gap: Size
    allowed: Size


@dataclass(frozen=True, repr=False)
class Comparison(Answer):
    """A verdict with its evidence. For many tensors, those of the worst, which `name` names."""

    FORMAT: ClassVar = StoredFormat("comparison", 2, "ulpscope.compare(a, b).save(path)")

    evidence: tuple[str, ...] = ()
    caveats: tuple[str, ...] = ()  # what the outputs alone cannot settle; the next step is first
    notes: tuple[str, ...] = ()  # what the readers of files skipped or assumed
    bits: float | None = None  # of agreement in a typical element; None if that shows no gap
    max_abs: float = 0.0  # the largest gap where both sides are finite
    worst: tuple[Element, ...] = ()
    argmax_flips: int | None = None
    closer: Closer | None = None  # to the reference, if one was given
    rtol: float | None = None  # these three are None unless the gap is surely rounding
    atol: float | None = None
    assert_close: str | None = None
    name: str | None = None
    parts: dict[str, "Comparison"] = field(default_factory=dict)
    first: str | None = None  # the first tensor, or step, that rounding can't explain
    band: tuple[Step, ...] = ()  # against a noise floor
    gap_sizes: tuple[tuple[Size, Count], ...] = ()  # a histogram: each bin's start, and its count
    is_half: bool = False  # whether FP16 or BF16 is known to be in play
    environment: dict[str, str] = field(default_factory=dict)
    flags: dict[str, str] = field(default_factory=dict)

    @property
    def gravity(self) -> tuple[Any, ...]:
        return *gravity(self.verdict, self.certain), -(self.bits or float("inf"))

    @property
    def has_half_precision(self) -> bool:
        return self.is_half

    @property
    def lesson(self) -> str:
        """The path of the app's page that teaches this cause, or else this verdict."""
        return lessons.path_of(self.lesson_page)

    def to_dict(self) -> dict[str, Any]:
        parts = {name: part.to_dict() for name, part in self.parts.items()}
        return Report.to_dict(replace(self, parts={})) | {"parts": parts, "lesson": self.lesson}

    def answer(self) -> Iterator[str | Code]:
        yield self.headline
        if TURN_TF32_OFF in self.caveats:
            yield Code(TF32_OFF)
        if self.certain and is_fault(self.verdict):  # a doubt names its own next step
            yield from self.caveats[:1]
        if self.closer:
            yield from (each for each in self.evidence[:1] if each not in self.summary)
        yield from self.notes
        if self.assert_close and self.assert_close.count("\n") < _PRINTED_TESTS:
            yield Code(self.assert_close)
        elif self.assert_close:
            yield "A test for each tensor is in assert_close, and in the saved report."

    def sections(self) -> Iterator[Section]:
        yield Section("", self.headline, *self.notes)
        yield Section("", self.chart)
        ranked = sorted(self.parts.items(), key=lambda item: item[1].gravity, reverse=True)
        rows = [(name, x.title, x.cause or "", number(x.max_abs)) for name, x in ranked]
        table = Table(("tensor", "verdict", "cause", "largest finite gap"), rows)
        yield Section("Each tensor, the worst first", table)
        yield Section("Evidence", Bullets(self.evidence))
        unsaid = [each for each in self.caveats if each not in self.summary]
        yield Section("What these outputs cannot settle", Bullets(unsaid))
        if self.assert_close:
            room = "It leaves room, since other inputs give other gaps." if self.atol else None
            yield Section("A test that fits", Code(self.assert_close), room)
        yield Section(
            "The run", f"{facts('Compared with', self.environment)} {facts('Flags', self.flags)}"
        )
        yield Section("", f"To learn more, run ulpscope and open {self.lesson}")

    @property
    def chart(self) -> Chart:
        if self.band:
            names, gaps, allowed = zip(
                *((x.name, x.gap, x.allowed) for x in self.band), strict=True
            )
            return Chart("Step or tensor", "Gap (smaller is better)", names, {"Gap": gaps}, allowed)
        places = [number(start) for start, _ in self.gap_sizes]
        counts = [count for _, count in self.gap_sizes]
        return Chart("Gap between A and B", "Elements", places, {"Elements with that gap": counts})
