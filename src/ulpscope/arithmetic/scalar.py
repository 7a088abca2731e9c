"""Compiled arithmetic for one output at a time, right for every float32 value."""

import math
from functools import cache
from typing import NamedTuple, get_args

import numpy as np

from ulpscope.arithmetic.architectures import TensorCore
from ulpscope.arithmetic.formats import FP32, TF32, Floats, Rounding
from ulpscope.arithmetic.jit import bits_of, compiled, float_of, fma
from ulpscope.arithmetic.schedule import PADDING, Indices

EXPONENT_MASK = 0x7F800000
KEEP = -1
_ROUNDINGS = get_args(Rounding)
EVEN, AWAY = _ROUNDINGS.index("even"), _ROUNDINGS.index("away")
_LEAST_NORMAL = 2.0**FP32.min_exponent


class Unit(NamedTuple):
    """A tensor core or a multiply-add chain, as numbers for compiled code."""

    block: int
    kept_bits: int  # 0 for a chain
    rounding: int  # to TF32, or KEEP
    least_input_power: float
    least_top_power: float
    result_mask: int = -1  # the bits of a step's float32 result that are kept


@cache
def unit_of(core: TensorCore | None, rounding: Rounding) -> Unit:
    if core is None:
        return Unit(1, 0, KEEP, _LEAST_NORMAL, _LEAST_NORMAL)
    return Unit(
        core.block,
        core.kept_bits,
        _ROUNDINGS.index(rounding) if core.format == TF32 else KEEP,
        2.0**core.format.min_exponent,
        2.0**core.lowest_exponent,
        -1 << (FP32.fraction_bits - core.result_bits),
    )


@compiled
def round_input(value: np.float32, rounding: int) -> np.float32:
    if rounding == KEEP or value != value:
        return value
    bits = bits_of(value)
    if rounding == EVEN:
        bits += 0xFFF + (bits >> 13 & 1)
    elif rounding == AWAY:
        bits += 0x1000
    return np.float32(float_of(bits & ~0x1FFF))


@compiled
def power_of(value: np.float32, least: float) -> np.float32:
    """Two to the value's stored exponent, or 0 for zero."""
    power = max(float_of(bits_of(value) & EXPONENT_MASK), np.float32(least))
    return np.float32(power if value != 0 else np.float32(0))


@compiled
def step(a: Floats, b: Floats, c: np.float32, unit: Unit) -> np.float32:
    """One tensor-core step on inputs that are already rounded: see `reference.trace_step`."""
    plain_sum = np.float64(c)
    top = max(np.float64(power_of(c, _LEAST_NORMAL)), unit.least_top_power)
    for t in range(len(a)):
        plain_sum += np.float64(a[t]) * b[t]
        power = np.float64(power_of(a[t], unit.least_input_power))
        top = max(top, power * power_of(b[t], unit.least_input_power))
    if not math.isfinite(plain_sum):
        return np.float32(plain_sum)

    scale = (1 << unit.kept_bits) / top
    quanta = int(c * scale)
    for t in range(len(a)):
        quanta += int(np.float64(a[t]) * b[t] * scale)
    total = quanta / scale
    nearest = np.float32(total)
    if abs(nearest) > abs(total) and abs(total) < 2.0**128:
        nearest = float_of(bits_of(nearest) - 1)
    nearest = float_of(bits_of(nearest) & unit.result_mask)
    return nearest if nearest != 0 else np.float32(0)


@compiled
def chain_sums(
    a: Floats, b: Floats, start: np.float32, unit: Unit, order: Indices, bounds: Indices
) -> Floats:
    """Each chain's share of `a · b`. The first begins at `start`."""
    x, y = np.zeros(len(order), np.float32), np.zeros(len(order), np.float32)
    for i, term in enumerate(order):
        # A product of -0 leaves every total as it is, -0 too.
        x[i] = np.float32(-0.0) if term == PADDING else round_input(a[term], unit.rounding)
        y[i] = np.float32(0.0) if term == PADDING else round_input(b[term], unit.rounding)
    totals = np.zeros(len(bounds) - 1, np.float32)
    totals[0] = start
    for chain in range(len(totals)):
        total = totals[chain]
        if unit.kept_bits:
            for i in range(bounds[chain], bounds[chain + 1], unit.block):
                total = step(x[i : i + unit.block], y[i : i + unit.block], total, unit)
        else:
            for i in range(bounds[chain], bounds[chain + 1]):
                total = fma(x[i], y[i], total)
        totals[chain] = total
    return totals
