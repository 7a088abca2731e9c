"""The fast emulator: tiles of outputs, with loops that the compiler turns into vector code.

A tile is ROWS lines of one operand against WIDTH lines of the other. Both are packed in the
schedule's order, so that a step reads memory that lies together.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from ulpscope.arithmetic.formats import Floats
from ulpscope.arithmetic.jit import add32, bits_of, compiled, float_of, fma, max32
from ulpscope.arithmetic.joining import BIAS_FIRST, Ending, join_chains
from ulpscope.arithmetic.scalar import EXPONENT_MASK, Unit, power_of, round_input, step
from ulpscope.arithmetic.schedule import PADDING, Indices, Schedule

ROWS = 64
WIDTH = 64
CHAIN_BLOCK = 4

# While every product and total lies between these, a step can stay in 32-bit lanes: products
# are exact in float32, and no result is subnormal or overflows.
_SMALL, _LARGE = 2.0**-100, 2.0**100
_SMALL_BITS = int(np.float32(_SMALL).view(np.int32))
_ONE_BITS = int(np.float32(1).view(np.int32))


class Operand(NamedTuple):
    """Term t of line i in group g is `values[groups[g] + lines[i] + terms[t]]`.

    Offsets stand in for an unfolded copy, which for a convolution is `taps` times larger.
    """

    values: Floats
    groups: Indices
    lines: Indices
    terms: Indices


TileKernel = Callable[[Operand, Operand, Floats, Unit, Schedule, Ending, int, int], None]


def count_tiles(output: Floats) -> int:
    groups, rows, columns = output.shape
    return int(groups * -(-rows // ROWS) * -(-columns // WIDTH))


@compiled
def _pack(
    operand: Operand, group: int, first: int, count: int, order: Indices, unit: Unit,
    padding: float, values: Floats, powers: Floats,
) -> tuple[float, float]:  # fmt: skip
    """Gather `count` lines as (term, line). Returns their least and greatest nonzero power."""
    lines = operand.lines[first : first + count]
    for i in range(len(order)):
        if order[i] == PADDING:
            values[i * WIDTH : i * WIDTH + count] = padding
            continue
        source = operand.values[operand.groups[group] + operand.terms[order[i]] :]
        target = values[i * WIDTH :]
        for j in range(count):
            target[j] = source[np.uint64(lines[j])]
    if not unit.kept_bits:
        return 1.0, 1.0

    # Positive floats order as their bits do, and an integer maximum vectorises.
    greatest, negated_least = np.int32(0), np.int32(-EXPONENT_MASK)
    for i in range(len(order)):
        row, row_powers = values[i * WIDTH :], powers[i * WIDTH :]
        for j in range(count):
            row[j] = round_input(row[j], unit.rounding)
            row_powers[j] = power_of(row[j], unit.least_input_power)
            bits = bits_of(row_powers[j])
            greatest = max32(greatest, bits)
            negated_least = max32(negated_least, -bits if bits else -EXPONENT_MASK)
    return float(float_of(-negated_least)), float(float_of(greatest))


@compiled
def _ordinary(totals: Floats) -> bool:
    unusual = 0
    for total in totals:
        unusual += total != 0 and not _SMALL <= abs(total) <= _LARGE
    return unusual == 0


@compiled
def _careful_steps(a: Floats, b: Floats, totals: Floats, rows: int, count: int, unit: Unit) -> None:
    x, y = np.empty(unit.block, np.float32), np.empty(unit.block, np.float32)
    for row in range(rows):
        for j in range(count):
            for t in range(unit.block):
                x[t], y[t] = a[t * WIDTH + row], b[t * WIDTH + j]
            totals[row * WIDTH + j] = step(x, y, totals[row * WIDTH + j], unit)


@cache
def tile_kernel(block: int, tensor: bool) -> TileKernel:
    """A kernel with `block` fixed at compile time, so that a step unrolls."""
    half = block // 2

    def run_tiles(
        left: Operand, right: Operand, output: Floats, unit: Unit, schedule: Schedule,
        ending: Ending, first_tile: int, end_tile: int,
    ) -> None:  # fmt: skip
        """Fill tiles of `output`, which is (group, left line, right line) and holds the biases."""
        order, bounds, joins = schedule
        size = len(order) * WIDTH
        a, a_powers = np.zeros(size, np.float32), np.zeros(size, np.float32)
        b, b_powers = np.zeros(size, np.float32), np.zeros(size, np.float32)
        height = min(ROWS, output.shape[1])
        partial = np.zeros((len(bounds) - 1, height * WIDTH), np.float32)
        biases = np.zeros(height * WIDTH, np.float32)
        down, across = -(-output.shape[1] // ROWS), -(-output.shape[2] // WIDTH)
        a_range = b_range = (1.0, 1.0)
        packed_a = packed_b = -1
        unit_scale = _ONE_BITS + (unit.kept_bits << 23)

        for tile in range(first_tile, end_tile):
            group = tile // (down * across)
            top_row, first = tile % down * ROWS, tile // down % across * WIDTH
            rows = min(ROWS, output.shape[1] - top_row)
            count = min(WIDTH, output.shape[2] - first)
            if packed_a != group * down + tile % down:
                packed_a = group * down + tile % down
                a_range = _pack(left, group, top_row, rows, order, unit, -0.0, a, a_powers)
            if packed_b != tile // down:
                packed_b = tile // down
                b_range = _pack(right, group, first, count, order, unit, 0.0, b, b_powers)

            partial[:] = 0
            for row in range(rows):
                line, target = output[group, top_row + row, first:], biases[row * WIDTH :]
                for j in range(count):
                    target[j] = line[j]
            if ending.bias == BIAS_FIRST:
                partial[0] = biases
            fast = not tensor or (
                a_range[0] * b_range[0] >= _SMALL
                and a_range[1] * b_range[1] <= _LARGE
                and _ordinary(partial[0])
            )

            for chain in range(len(bounds) - 1):
                for at in range(bounds[chain] * WIDTH, bounds[chain + 1] * WIDTH, block * WIDTH):
                    if not fast:
                        _careful_steps(a[at:], b[at:], partial[chain], rows, count, unit)
                        continue
                    y, y_powers = b[at:], b_powers[at:]
                    for row in range(rows):
                        x, x_powers = a[at + row :], a_powers[at + row :]
                        totals = partial[chain, row * WIDTH :]
                        for j in range(WIDTH):
                            c = totals[j]
                            if not tensor:
                                for t in range(block):
                                    c = fma(x[t * WIDTH], y[t * WIDTH + j], c)
                                totals[j] = c
                                continue
                            top = max32(bits_of(c) & EXPONENT_MASK, _SMALL_BITS)
                            for t in range(block):
                                power = x_powers[t * WIDTH] * y_powers[t * WIDTH + j]
                                top = max32(top, bits_of(power))
                            scale = float_of(add32(unit_scale, _ONE_BITS - top))
                            # Sixteen products could overflow one 32-bit sum.
                            low, high = np.int32(c * scale), np.int32(0)
                            for t in range(half):
                                u = (t + half) * WIDTH
                                low = add32(low, np.int32(x[t * WIDTH] * y[t * WIDTH + j] * scale))
                                high = add32(high, np.int32(x[u] * y[u + j] * scale))
                            if block > 8:
                                wide = np.float64(low) + np.float64(high)
                                nearest = np.float32(wide)
                                too_far = abs(np.float64(nearest)) > abs(wide)
                            else:
                                quanta = add32(low, high)
                                nearest = np.float32(quanta)
                                too_far = abs(np.int32(nearest)) > abs(quanta)
                            cut = float_of(add32(bits_of(nearest), -1 if too_far else 0))
                            cut = float_of(bits_of(cut) & unit.result_mask)
                            totals[j] = cut * float_of(add32(top, _ONE_BITS - unit_scale))

            join_chains(partial, biases, joins, ending)
            for row in range(rows):
                line, source = output[group, top_row + row, first:], partial[0, row * WIDTH :]
                for j in range(count):
                    line[j] = source[j]

    return compiled(run_tiles)
