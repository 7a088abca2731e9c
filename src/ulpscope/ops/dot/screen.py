"""Try thousands of plans on a few outputs, in compiled code."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from ulpscope.arithmetic.formats import Floats
from ulpscope.arithmetic.jit import bits_of, compiled
from ulpscope.arithmetic.joining import BIAS_FIRST, Ending, join_chains
from ulpscope.arithmetic.scalar import Unit, chain_sums
from ulpscope.arithmetic.schedule import Indices, deal, split_table, term_order
from ulpscope.ops.dot.family import Arrangement


class Witnesses(NamedTuple):
    """Some outputs, with what each was computed from."""

    inputs: Floats  # (output, term)
    weights: Floats
    biases: Floats
    outputs: Floats


def count_matches(
    arrangements: Sequence[Arrangement],
    unit: Unit,
    endings: Sequence[Ending],
    taps: int,
    witnesses: Witnesses,
    misses_allowed: int,
) -> Indices:
    """For each arrangement and ending, the witnesses matched before one miss too many."""
    choices = np.array([(ending.stored, ending.bias) for ending in endings])
    channels = witnesses.inputs.shape[1] // taps
    matches = [np.zeros((0, len(endings)), np.int64)]
    for (tile, interleave), alike in groupby(arrangements, lambda each: each[:2]):
        rows = list(alike)
        terms = term_order(channels, taps, tile, interleave, unit.block)
        splits = np.array([split_table(each.splits) for each in rows])
        shorts = np.array([each.short_tile_first for each in rows])
        matches.append(
            _count(terms, splits, shorts, unit, choices, endings[0], witnesses, misses_allowed)
        )
    return np.concatenate(matches)


@compiled
def _count(
    terms: Indices, splits: Indices, shorts: Indices, unit: Unit, choices: Indices,
    format: Ending, witnesses: Witnesses, misses_allowed: int,
) -> Indices:  # fmt: skip
    inputs, weights, biases, outputs = witnesses
    matches = np.zeros((len(splits), len(choices)), np.int64)
    for row in range(len(splits)):
        order, bounds, joins = deal(terms, splits[row], unit.block, shorts[row])
        for i in range(len(outputs)):
            if i - matches[row].max() > misses_allowed:
                break
            from_zero = chain_sums(inputs[i], weights[i], np.float32(0), unit, order, bounds)
            for column in range(len(choices)):
                if i - matches[row, column] > misses_allowed:
                    continue
                ending = Ending(choices[column, 0], choices[column, 1], *format[2:])
                sums = from_zero.copy()
                if ending.bias == BIAS_FIRST:
                    first = order[: bounds[1]], bounds[:2]
                    sums[0] = chain_sums(inputs[i], weights[i], biases[i], unit, *first)[0]
                join_chains(sums.reshape(-1, 1), biases[i : i + 1], joins, ending)
                both_nan = np.isnan(sums[0]) and np.isnan(outputs[i])
                matches[row, column] += both_nan or bits_of(sums[0]) == bits_of(outputs[i])
    return matches
