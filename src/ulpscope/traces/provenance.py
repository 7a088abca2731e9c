"""Where a figure came from."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Generic, TypeVar

T = TypeVar("T")


class Source(StrEnum):
    """From the most direct evidence to the weakest."""

    MEASURED = "measured"
    EMULATED = "emulated"
    RECORDED = "recorded"
    ESTIMATED = "estimated"


_MEANINGS = {
    Source.MEASURED: "It ran on this machine's {}.",
    Source.EMULATED: (
        "It ran on the CPU, copying arithmetic that was checked in every bit on a real {}."
    ),
    Source.RECORDED: "These figures were taken earlier on a real {}.",
    Source.ESTIMATED: (
        "It ran on the CPU, copying the {}'s arithmetic, but some of that GPU's routines, or their "
        "order of adding, are assumed."
    ),
}


@dataclass(frozen=True)
class Provenance:
    source: Source
    device_name: str

    @property
    def meaning(self) -> str:
        return _MEANINGS[self.source].format(self.device_name)

    def __str__(self) -> str:
        return f"{self.source}: {self.device_name}"


@dataclass(frozen=True)
class Labelled(Generic[T]):
    """A value, and where it came from."""

    value: T
    provenance: Provenance

    def if_estimated(self, note: str) -> tuple[str, ...]:
        return (note,) if self.provenance.source is Source.ESTIMATED else ()


def weakest(*provenances: Provenance) -> Provenance:
    """The label for a result that was put together from several."""
    return max(provenances, key=lambda provenance: list(Source).index(provenance.source))
