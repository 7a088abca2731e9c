"""What is kept of a pair of twins, live or in a recording."""

import math
from dataclasses import dataclass, field
from typing import Annotated, Any

import msgspec
import numpy as np
import torch

from ulpscope.scenarios.training_drift.problem import distance
from ulpscope.scenarios.training_drift.twins import MAP_SIDE, Checkpoint
from ulpscope.storage import Count, of_length

CURVES = ("epoch", "distance", "first_loss", "second_loss", "first_error", "second_error")
MAPS = ("first_solution", "difference")
STORED_DIGITS = 4

_Column = list[float | None]  # None stands for a value that is not finite
_Map = Annotated[_Column, of_length(MAP_SIDE**2)]


class FirstWeight(msgspec.Struct):
    """The first of u's weights to differ between the twins."""

    index: Count  # among all of them, flattened
    epoch: Count
    values: tuple[float, float]  # in each twin, at that epoch
    differing: Count  # how many weights differed then
    gaps: _Column  # between its two values, at each checkpoint from then on


class StoredHistory(msgspec.Struct, omit_defaults=True):
    epoch: Annotated[list[Count], msgspec.Meta(min_length=2)]
    distance: _Column
    first_loss: _Column
    second_loss: _Column
    first_error: _Column
    second_error: _Column
    first_solution: _Map | None = None  # only the first seed has maps
    difference: _Map | None = None
    first_weight: FirstWeight | None = None

    def __post_init__(self) -> None:
        if any(len(getattr(self, name)) != len(self.epoch) for name in CURVES):
            raise ValueError("a curve has the wrong length")
        if self.first_weight and len(self.first_weight.gaps) > len(self.epoch):
            raise ValueError("a weight has more gaps than the run has checkpoints")


@dataclass
class History:
    """Curves with one value for each checkpoint, and maps from the last checkpoint."""

    seed: int
    curves: dict[str, list[float]] = field(default_factory=lambda: {name: [] for name in CURVES})
    maps: dict[str, list[float]] = field(default_factory=dict)
    first_weight: FirstWeight | None = None

    def add(self, first: Checkpoint, second: Checkpoint) -> None:
        values = (
            first.epoch,
            distance(torch.from_numpy(first.weights), torch.from_numpy(second.weights)),
            first.loss,
            second.loss,
            first.printed_error,
            second.printed_error,
        )
        for name, value in zip(CURVES, values, strict=True):
            self.curves[name].append(value)
        self._follow_first_weight(first, second)
        # Keep the difference, not the second solution, so that it survives the stored digits.
        maps = (first.solution, second.solution - first.solution)
        self.maps = {name: values.tolist() for name, values in zip(MAPS, maps, strict=True)}

    def _follow_first_weight(self, first: Checkpoint, second: Checkpoint) -> None:
        gaps = np.abs(second.weights - first.weights)
        if not self.first_weight and len(differing := np.flatnonzero(gaps > 0)):
            at = int(differing[0])
            values = float(first.weights[at]), float(second.weights[at])
            self.first_weight = FirstWeight(at, first.epoch, values, len(differing), [])
        if self.first_weight:
            self.first_weight.gaps.append(_stored(float(gaps[self.first_weight.index])))

    def last(self, curve: str) -> float:
        return self.curves[curve][-1]

    def to_stored(self, with_maps: bool) -> StoredHistory:
        columns = {**self.curves, **(self.maps if with_maps else {})}
        stored: Any = {name: list(map(_stored, column)) for name, column in columns.items()}
        return StoredHistory(**stored, first_weight=self.first_weight)

    @classmethod
    def from_stored(cls, seed: int, stored: StoredHistory) -> "History":
        curves, maps = (
            {name: _loaded(column) for name in names if (column := getattr(stored, name))}
            for names in (CURVES, MAPS)
        )
        return cls(seed, curves, maps, stored.first_weight)


def _stored(value: float) -> float | None:
    if isinstance(value, int):
        return value
    return float(f"{value:.{STORED_DIGITS}g}") if math.isfinite(value) else None


def _loaded(column: _Column) -> list[float]:
    return [math.nan if value is None else float(value) for value in column]
