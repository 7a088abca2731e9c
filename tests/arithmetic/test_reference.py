"""The readable definition, against exact fractions and cases worked out by hand."""

import math
from fractions import Fraction

import gfloat
import numpy as np
import pytest
from gfloat.formats import format_info_binary32
from hypothesis import given
from hypothesis import strategies as st

from ulpscope.arithmetic.architectures import GPUS, architecture_of_capability, find_core
from ulpscope.arithmetic.formats import BF16, FP16, TF32
from ulpscope.arithmetic.reference import fused_multiply_add, trace_step

floats = st.floats(-(2.0**60), 2.0**60, width=32)


def step(gpu, format, a, b, c):
    return trace_step(a, b, c, find_core(GPUS[gpu], format)).result


@given(floats, floats, floats)
def test_no_float32_is_nearer_than_a_fused_multiply_add(a, b, c):
    exact, found = Fraction(a) * Fraction(b) + Fraction(c), fused_multiply_add(a, b, c)
    assert gfloat.round_float(format_info_binary32, found) == found
    for toward in np.float32([-np.inf, np.inf]):
        neighbour = float(np.nextafter(np.float32(found), toward))
        assert abs(Fraction(found) - exact) <= abs(Fraction(neighbour) - exact)


def test_a_fused_multiply_add_rounds_once_where_float64_would_round_twice():
    a, b, c = 1 + 2**-23, (1 - 2**-23) * 2**-24, 1 + 2**-23  # just under a tie
    assert fused_multiply_add(a, b, c) == 1 + 2**-23
    assert float(np.float32(a * b + c)) == 1 + 2**-22


@pytest.mark.parametrize(
    ("gpu", "kept_bits"), [("v100", 23), ("t4", 24), ("a100", 24), ("h100", 25)]
)
def test_alignment_keeps_the_architectures_bits(gpu, kept_bits):
    def survivor(power):
        return step(gpu, FP16, [1, 2**-12], [1, 2.0 ** (12 - power)], -1)

    assert (survivor(kept_bits), survivor(kept_bits + 1)) == (2.0**-kept_bits, 0)


def test_a_product_is_not_normalised():
    # 1.5 × 1.5 has the exponent 0, so a bit survives that 2.25 × 1 pushes out.
    assert step("h100", TF32, [1.5, 1.5, 2**-25], [1.5, -1.5, 1], 0) == 2**-25
    assert step("h100", TF32, [2.25, 2.25, 2**-25], [1, -1, 1], 0) == 0


@pytest.mark.parametrize("sign", [1, -1])
def test_the_sum_is_cut_toward_zero(sign):
    assert step("h100", TF32, [sign * 3 * 2**-25], [1], sign) == sign


def test_overflow_zero_and_nan():
    assert step("a100", BF16, [2.0**100], [-(2.0**100)], 0) == -math.inf
    assert math.copysign(1, step("a100", BF16, [-0.0], [1], -0.0)) == 1
    assert math.isnan(step("a100", BF16, [math.inf], [0], 1))


def test_compute_capabilities_name_their_row():
    capabilities = [(6, 1), (7, 0), (7, 5), (8, 0), (8, 9), (9, 0), (10, 0)]
    rows = [None, "volta", "turing", "ampere", "ada", "hopper", "hopper"]
    assert [architecture_of_capability(*each) for each in capabilities] == rows
