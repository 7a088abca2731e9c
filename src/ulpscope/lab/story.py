"""What a page tells a newcomer: the problem, and a picture of what is being computed."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Data:
    """A box in the picture: a tensor with its shape, or any value with a few words."""

    label: str
    shape: tuple[int, ...] | str = ""


@dataclass(frozen=True)
class Operation:
    """An arrow in the picture."""

    label: str
    detail: str = ""
    marked: bool = False  # this is where the runs can part


@dataclass(frozen=True)
class Story:
    problem: str  # opens the page: one sentence of Markdown, which holds no user's text
    rows: Sequence[Sequence[Data | Operation]]  # each is read from left to right; plain text
    caption: str = ""  # plain text, which says what the marked operations are
