"""What is kept of a pair of twins, live or in a recording."""

import math
from typing import Annotated

import msgspec
import numpy as np
import pandas as pd
import torch

from ulpscope.scenarios.training_drift.problem import distance
from ulpscope.scenarios.training_drift.twins import MAP_SIDE, Checkpoint
from ulpscope.storage import Count, of_length

_CURVES = ("distance", "first_loss", "second_loss", "first_error", "second_error")
STORED_DIGITS = 4

_Column = list[float | None]  # a recording has None for a value that is not finite
_Map = Annotated[_Column, of_length(MAP_SIDE**2)]


class FirstWeight(msgspec.Struct):
    """The first of u's weights to differ between the twins."""

    index: Count  # among all of them, flattened
    epoch: Count
    values: tuple[float, float]  # in each twin, at that epoch
    differing: Count  # how many weights differed then
    gaps: _Column  # between its two values, at each checkpoint from then on


class History(msgspec.Struct, omit_defaults=True):
    """Curves with one value for each checkpoint, and maps from the last checkpoint."""

    epoch: Annotated[list[Count], msgspec.Meta(min_length=2)]
    distance: _Column
    first_loss: _Column
    second_loss: _Column
    first_error: _Column
    second_error: _Column
    first_solution: _Map | None = None  # in a recording, only the first seed has maps
    difference: _Map | None = None  # not the second solution, so that it survives the stored digits
    first_weight: FirstWeight | None = None

    def __post_init__(self) -> None:
        if any(len(getattr(self, name)) != len(self.epoch) for name in _CURVES):
            raise ValueError("a curve has the wrong length")
        if self.first_weight and len(self.first_weight.gaps) > len(self.epoch):
            raise ValueError("a weight has more gaps than the run has checkpoints")

    @classmethod
    def empty(cls) -> "History":
        return cls([], [], [], [], [], [])

    def add(self, first: Checkpoint, second: Checkpoint) -> None:
        self.epoch.append(first.epoch)
        self.distance.append(distance(*map(torch.from_numpy, (first.weights, second.weights))))
        self.first_loss.append(first.loss)
        self.second_loss.append(second.loss)
        self.first_error.append(first.printed_error)
        self.second_error.append(second.printed_error)
        self.first_solution = first.solution.tolist()
        self.difference = (second.solution - first.solution).tolist()
        gaps = np.abs(second.weights - first.weights)
        if not self.first_weight and len(differing := np.flatnonzero(gaps > 0)):
            at = int(differing[0])
            values = float(first.weights[at]), float(second.weights[at])
            self.first_weight = FirstWeight(at, first.epoch, values, len(differing), [])
        if self.first_weight:
            self.first_weight.gaps.append(_stored(float(gaps[self.first_weight.index])))

    @property
    def curves(self) -> pd.DataFrame:
        columns = {name: np.array(getattr(self, name), float) for name in _CURVES}
        return pd.DataFrame({"epoch": self.epoch, **columns})

    def last(self, curve: str) -> float:
        value = getattr(self, curve)[-1]
        return math.nan if value is None else float(value)

    def rounded(self, with_maps: bool) -> "History":
        """For a recording."""
        maps = ("first_solution", "difference")
        kept = {name: list(map(_stored, getattr(self, name))) for name in (*_CURVES, *maps)}
        return msgspec.structs.replace(self, **kept | ({} if with_maps else dict.fromkeys(maps)))


def _stored(value: float) -> float | None:
    return float(f"{value:.{STORED_DIGITS}g}") if math.isfinite(value) else None
