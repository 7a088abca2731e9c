"""What a report is made of. Every string is plain text, and whoever shows it must escape it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Bullets:
    items: Sequence[str]

    def __bool__(self) -> bool:
        return bool(self.items)


@dataclass(frozen=True)
class Code:
    text: str


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    def __bool__(self) -> bool:
        return bool(self.rows)


@dataclass(frozen=True)
class Chart:
    """Sizes on a log axis, at evenly spaced places. Text and Markdown leave it out."""

    x_title: str
    y_title: str
    places: Sequence[str]
    series: Mapping[str, Sequence[float]]
    allowed: Sequence[float] = ()  # the top of a band behind the series

    def __bool__(self) -> bool:
        return any(
            0 < x < float("inf") for each in (*self.series.values(), self.allowed) for x in each
        )


Block = str | Bullets | Code | Table | Chart


class Section:
    """Empty blocks are dropped, and so is a section that has none."""

    def __init__(self, title: str, *blocks: Block | None) -> None:
        self.title, self.blocks = title, [block for block in blocks if block]

    def __bool__(self) -> bool:
        return bool(self.blocks)
