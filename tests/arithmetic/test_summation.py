from fractions import Fraction
from functools import partial

import gfloat
import numpy as np
import pytest
from gfloat.formats import format_info_binary32
from hypothesis import given
from hypothesis import strategies as st

from ulpscope.arithmetic import summation
from ulpscope.arithmetic.trees import reveal

numbers = st.lists(st.floats(-(2.0**60), 2.0**60, width=32), min_size=1, max_size=24)
UNIT_ROUNDOFF = Fraction(1, 2**24)


def add(a, b):
    """float64 has over twice float32's bits, so rounding its sum again is still correct."""
    return gfloat.round_float(format_info_binary32, a + b)


def orders(terms, parts):
    """Each order with its tree. The last test below pins the trees' shapes."""
    totals = [
        summation.sum_in_sequence,
        summation.sum_pairwise,
        partial(summation.sum_in_lanes, lanes=parts),
        partial(summation.sum_in_slices, slices=parts),
    ]
    return [(total, tree_of(total, terms)) for total in totals]


def tree_of(total, terms):
    return reveal(lambda rows: total(rows.T), terms)


@given(numbers, st.integers(1, 30))
def test_each_order_gives_what_its_tree_gives_in_an_oracles_arithmetic(values, parts):
    for total, tree in orders(len(values), parts):
        assert total(np.float32(values)) == tree.evaluate(values, lambda pair: add(*pair))[-1]


@given(numbers, st.integers(1, 30))
def test_the_error_is_within_the_bound_that_the_depth_sets(values, parts):
    exact, size = sum(map(Fraction, values)), sum(Fraction(abs(value)) for value in values)
    for total, tree in orders(len(values), parts):
        error = abs(Fraction(float(total(np.float32(values)))) - exact)
        assert error <= ((1 + UNIT_ROUNDOFF) ** tree.depth - 1) * size


@given(numbers)
def test_compensation_is_kahans(values):
    total = excess = 0.0
    for value in values:
        corrected = add(value, -excess)
        previous, total = total, add(total, corrected)
        excess = add(add(total, -previous), -corrected)
    assert summation.sum_compensated(np.float32(values)) == total


@given(numbers, st.floats(-1e20, 1e20))
def test_the_error_of_a_sum_is_exact_until_its_last_rounding(values, total):
    wanted = Fraction(total) - sum(map(Fraction, values))
    assert summation.error_of_sum(total, values) == float(wanted)


def test_columns_are_summed_apart():
    columns = np.random.default_rng(0).standard_normal((37, 5), np.float32)
    for total in [summation.sum_compensated, *(each for each, _ in orders(37, 4))]:
        assert total(columns).tolist() == [total(column).item() for column in columns.T]


@pytest.mark.parametrize(
    ("tree", "text"),
    [
        (tree_of(summation.sum_in_sequence, 4), "0 1 + 2 + 3 +"),
        (tree_of(summation.sum_pairwise, 5), "0 1 + 2 3 + + 4 +"),
        (tree_of(partial(summation.sum_in_lanes, lanes=2), 6), "0 2 + 4 + 1 3 + 5 + +"),
        (tree_of(partial(summation.sum_in_slices, slices=3), 7), "0 1 + 2 + 3 4 + 5 + + 6 +"),
    ],
)
def test_the_trees_have_the_shapes_that_their_names_promise(tree, text):
    assert tree.encode() == text
