"""Copy LANES lines of an operand into a panel, where each term is one vector.

Slot 0 of a panel is the padding, and slot t + 1 is term t.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ulpscope.arithmetic import vectors as v
from ulpscope.arithmetic.formats import Floats
from ulpscope.arithmetic.jit import inner_loop
from ulpscope.arithmetic.scalar import AWAY, EVEN, EXPONENT_MASK, KEEP, Unit
from ulpscope.arithmetic.schedule import Indices
from ulpscope.arithmetic.vectors import LANES

Shorts = NDArray[np.int16]

NO_EXPONENT = -512  # stands for a zero's, and keeps any product's far below all others
_MAGNITUDE = 0x7FFFFFFF
_CACHE_LINE = 64  # bytes


class Operand(NamedTuple):
    """Term t of line i in group g is `values[groups[g] + lines[i] + terms[t]]`.

    Offsets stand in for a copy, which for a convolution would be `taps` times larger. For the
    same reason a half-precision weight comes as it is stored, in `halves`, with no `values`.
    """

    values: Floats
    groups: Indices
    lines: Indices
    terms: Indices
    halves: Shorts = np.zeros(0, np.int16)
    is_bfloat16: bool = False


class Panel(NamedTuple):
    values: Floats  # rounded as the unit rounds its inputs
    exponents: Shorts  # as float32 stores them; only for a tensor core


@inner_loop
def pack(operand: Operand, group: int, first: int, unit: Unit, panel: Panel) -> tuple[int, int]:
    """Fill the terms' slots from line `first` on. Returns the least and greatest exponent.

    If too few lines are left, the spare lanes get other values of the operand.
    """
    starts, count = v.scratch(np.int64)[:LANES], min(LANES, len(operand.lines) - first)
    for j in range(LANES):
        starts[j] = operand.groups[group] + operand.lines[first + min(j, count - 1)]
    end = (len(operand.terms) + 1) * LANES
    if len(operand.halves):
        _gather(operand.halves, starts, count, operand.terms, panel.exponents)
        if operand.is_bfloat16:
            return _unpack_bfloat16(panel, unit, end)
        _widen_float16(panel.exponents, panel.values, end)
    else:
        _gather(operand.values, starts, count, operand.terms, panel.values)
    if unit.rounding != KEEP:
        _round_to_tf32(panel.values, unit.rounding, end)
    return _find_exponents(panel, unit, end) if unit.kept_bits else (0, 0)


@inner_loop
def _gather(
    source: NDArray[Any], starts: Indices, count: int, terms: Indices, target: NDArray[Any]
) -> None:
    """Quick where the terms lie together in memory, or the lines do in a few runs."""
    runs, breaks, last = 1, 0, terms[0]
    run_starts = v.scratch(np.int64)
    run_starts[0] = 0
    for j in range(1, LANES):
        run_starts[runs] = j
        runs += j < count and starts[j] != starts[j - 1] + 1
    for t in range(1, len(terms)):
        breaks += terms[t] != terms[t - 1] + 1
        last = max(last, terms[t])

    done = 0
    if not breaks:
        n = 16 // source.itemsize
        done, ahead = len(terms) - len(terms) % n, LANES * (starts[1] - starts[0])
        for line in range(0, LANES, 2 * n):
            for t in range(0, done, n):
                v.transpose(source, starts, line, terms[0] + t, target, (t + 1) * LANES + line)
                # Those 2n lines have had 16 bytes each, so fetch as much of the next panel.
                for j in range(n // 2):
                    v.prefetch(source, starts[line] + ahead + 2 * n * t + 4 * n * j)
    elif runs <= 8 and max(starts) + last + LANES <= len(source):
        # A whole vector is copied for each run, and the next run overwrites what is too much.
        done = len(terms)
        for t in range(done):
            for run in range(runs):
                j = run_starts[run]
                v.store(target, (t + 1) * LANES + j, v.load(source, starts[j] + terms[t]))
            soon = starts[0] + terms[min(t + 24, done - 1)]
            for byte in range(0, LANES * source.itemsize + 1, _CACHE_LINE):
                v.prefetch(source, soon + byte // source.itemsize)
    for t in range(done, len(terms)):
        for j in range(LANES):
            target[np.uint64((t + 1) * LANES + j)] = source[np.uint64(starts[j] + terms[t])]


@inner_loop
def _unpack_bfloat16(panel: Panel, unit: Unit, end: int) -> tuple[int, int]:
    """As `_find_exponents`, but from the stored bits, of which a register holds twice as many."""
    values, exponents = panel
    subnormal = 127 + int(np.log2(unit.least_input_power))
    greatest, negated_least = v.filled(np.int16(0)), v.filled(np.int16(-256))
    for at in range(LANES, end, LANES):
        bits = v.load(exponents, at)
        v.store(values, at, v.as_floats(v.to_int32(bits) << 16))
        size = bits & 0x7FFF
        found = v.where_less(size, 1, NO_EXPONENT, v.larger(size >> 7, subnormal))
        v.store(exponents, at, found)
        greatest = v.larger(greatest, found)
        negated_least = v.larger(negated_least, (found & 0x7FFF) * -1)
    return -int(v.largest_lane(negated_least)), int(v.largest_lane(greatest))


@inner_loop
def _widen_float16(halves: Shorts, values: Floats, end: int) -> None:
    for at in range(LANES, end, LANES):
        bits = v.to_int32(v.load(halves, at))
        size = bits & 0x7FFF
        normal = (size << 13) + ((127 - 15) << 23)
        subnormal = v.as_bits(v.rounded_to_floats(size) * 2.0**-24)
        wide = v.where_less(size, 0x7C00, normal, normal | EXPONENT_MASK)
        wide = v.where_less(size, 0x0400, subnormal, wide)
        v.store(values, at, v.as_floats(wide | (bits ^ size) << 16))


@inner_loop
def _round_to_tf32(values: Floats, rounding: int, end: int) -> None:
    """As `scalar.round_input`."""
    half = 0xFFF if rounding == EVEN else 0x1000 if rounding == AWAY else 0
    for at in range(LANES, end, LANES):
        bits = v.as_bits(v.load(values, at))
        rounded = (bits + half + (bits >> 13 & int(rounding == EVEN))) & ~0x1FFF
        kept = v.where_less(bits & _MAGNITUDE, EXPONENT_MASK, rounded, bits)
        v.store(values, at, v.as_floats(kept))


@inner_loop
def _find_exponents(panel: Panel, unit: Unit, end: int) -> tuple[int, int]:
    values, exponents = panel
    subnormal = 127 + int(np.log2(unit.least_input_power))
    greatest, negated_least = v.filled(np.int16(0)), v.filled(np.int16(-256))
    for at in range(LANES, end, LANES):
        size = v.as_bits(v.load(values, at)) & _MAGNITUDE
        found = v.to_int16(v.where_less(size, 1, NO_EXPONENT, v.larger(size >> 23, subnormal)))
        v.store(exponents, at, found)
        greatest = v.larger(greatest, found)
        # Without its sign bit, NO_EXPONENT is too large to be the least.
        negated_least = v.larger(negated_least, (found & 0x7FFF) * -1)
    return -int(v.largest_lane(negated_least)), int(v.largest_lane(greatest))
