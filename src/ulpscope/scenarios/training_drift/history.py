"""What is kept of a pair of twins, live or in a recording."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch

from ulpscope.scenarios.training_drift.problem import distance
from ulpscope.scenarios.training_drift.twins import MAP_SIDE, Checkpoint

CURVES = ("epoch", "distance", "first_loss", "second_loss", "first_error", "second_error")
MAPS = ("first_solution", "difference")
STORED_DIGITS = 4


@dataclass
class History:
    """Curves with one value for each checkpoint, and maps from the last checkpoint."""

    seed: int
    curves: dict[str, list[float]] = field(default_factory=lambda: {name: [] for name in CURVES})
    maps: dict[str, list[float]] = field(default_factory=dict)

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
        # Keep the difference, not the second solution, so that it survives the stored digits.
        maps = (first.solution, second.solution - first.solution)
        self.maps = {name: values.tolist() for name, values in zip(MAPS, maps, strict=True)}

    def last(self, curve: str) -> float:
        return self.curves[curve][-1]

    def to_json(self, with_maps: bool) -> dict[str, Any]:
        columns = {**self.curves, **(self.maps if with_maps else {})}
        return {name: [_stored(value) for value in column] for name, column in columns.items()}

    @classmethod
    def from_json(cls, seed: int, stored: Any, with_maps: bool) -> "History":
        """Raises KeyError, TypeError, ValueError or OverflowError if `stored` is damaged."""
        curves = {name: _loaded(stored[name], len(stored["epoch"])) for name in CURVES}
        if len(curves["epoch"]) < 2 or not all(map(math.isfinite, curves["epoch"])):
            raise ValueError("a history needs a start and an end")
        maps = {name: _loaded(stored[name], MAP_SIDE**2) for name in MAPS if with_maps}
        return cls(seed, curves, maps)


def _stored(value: float) -> float | None:
    if isinstance(value, int):
        return value
    return float(f"{value:.{STORED_DIGITS}g}") if math.isfinite(value) else None


def _loaded(column: Any, length: int) -> list[float]:
    if len(column) != length:
        raise ValueError("a column has the wrong length")
    return [math.nan if value is None else float(value) for value in column]
