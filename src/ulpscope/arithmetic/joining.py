"""From the chains' sums to the output: joining them, adding the bias, rounding to the dtype."""

import math
from functools import cache
from typing import NamedTuple, get_args

import numpy as np

from ulpscope.arithmetic.formats import FP32, Floats, Format
from ulpscope.arithmetic.jit import inner_loop
from ulpscope.arithmetic.plans import BiasPlace, Stored
from ulpscope.arithmetic.scalar import power_of
from ulpscope.arithmetic.schedule import Indices

_PLACES, _STORED = (None, *get_args(BiasPlace)), (None, *get_args(Stored))
NO_BIAS = _PLACES.index(None)
BIAS_FIRST, _SLICE, _LAST, _ROUNDED = map(_PLACES.index, ("first", "slice", "last", "rounded"))
_SLICES, _TOTAL = map(_STORED.index, ("slices", "total"))
_FULL_PRECISION = FP32.fraction_bits


class Ending(NamedTuple):
    """A plan's last choices and the output's format, as numbers for compiled code."""

    stored: int
    bias: int
    fraction_bits: int
    least_normal: float
    largest: float


@cache
def ending_of(stored: Stored | None, bias: BiasPlace | None, dtype: Format) -> Ending:
    format = dtype.fraction_bits, 2.0**dtype.min_exponent, dtype.largest
    return Ending(_STORED.index(stored), _PLACES.index(bias), *format)


@inner_loop
def join_chains(sums: Floats, biases: Floats, joins: Indices, ending: Ending) -> None:
    """Leave the outputs in the first row of `sums`, which is (chain, output)."""
    total = sums[0]
    if ending.bias == _SLICE:
        _add(total, biases)
    if ending.stored == _SLICES:
        for chain in range(len(sums)):
            _narrow(sums[chain], ending)
    for i in range(len(joins)):
        if ending.stored == _TOTAL:
            _narrow(sums[joins[i, 0]], ending)
        _add(sums[joins[i, 0]], sums[joins[i, 1]])
    if ending.bias == _ROUNDED:
        _narrow(total, ending)
    if ending.bias in (_LAST, _ROUNDED):
        _add(total, biases)
    _narrow(total, ending)


@inner_loop
def _add(into: Floats, other: Floats) -> None:
    for j in range(len(into)):
        into[j] += other[j]


@inner_loop
def _narrow(values: Floats, ending: Ending) -> None:
    if ending.fraction_bits == _FULL_PRECISION:
        return
    for j in range(len(values)):
        if values[j] != 0 and math.isfinite(values[j]):
            gap = np.float64(power_of(values[j], ending.least_normal)) / (1 << ending.fraction_bits)
            rounded = np.rint(values[j] / gap) * gap
            values[j] = rounded if abs(rounded) <= ending.largest else rounded * np.inf
