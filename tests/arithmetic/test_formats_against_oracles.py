import math

import gfloat
import ml_dtypes
import numpy as np
import pytest
from gfloat.formats import format_info_bfloat16, format_info_binary16, format_info_binary32
from hypothesis import given
from hypothesis import strategies as st

from ulpscope.arithmetic.formats import BF16, FORMATS, FP16, FP32, TF32, round_to, ulp
from ulpscope.scenarios.mantissa.one_number import fields_of

ORACLES = {
    FP32: format_info_binary32,
    TF32: gfloat.FormatInfo(
        "tf32",
        k=19,
        precision=11,
        bias=127,
        is_signed=True,
        domain=gfloat.Domain.Extended,
        has_nz=True,
        num_high_nans=2**10 - 1,
        has_subnormals=True,
        is_twos_complement=False,
    ),
    FP16: format_info_binary16,
    BF16: format_info_bfloat16,
}
MODES = {
    "even": gfloat.RoundMode.TiesToEven,
    "away": gfloat.RoundMode.TiesToAway,
    "truncate": gfloat.RoundMode.TowardZero,
}
each_format = pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
each_rounding = pytest.mark.parametrize("rounding", MODES)


def hard_values(format):
    """Ties, and the doubles on either side of them, from the subnormals to past overflow."""
    rng = np.random.default_rng(0)
    whole = rng.integers(0, 2 ** (format.fraction_bits + 1), 600)
    whole[:6] = [0, 0, 1, *[2 ** (format.fraction_bits + 1) - 1] * 3]
    exponents = rng.integers(format.min_exponent - 1, format.max_exponent + 2, 600)
    exponents[:6] = [format.min_exponent] * 4 + [format.max_exponent] * 2
    ties = np.ldexp(whole + 0.5, exponents - format.fraction_bits) * rng.choice([-1, 1], 600)
    special = [0.0, -0.0, math.inf, -math.inf, math.nan, format.largest, 5e-324, -1e300]
    return np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties), special])


def bits(values):
    values = np.asarray(values, np.float64)
    return np.where(np.isnan(values), np.nan, values).view(np.uint64).tolist()


@each_format
@each_rounding
def test_hard_cases_round_as_gfloat_rounds_them(format, rounding):
    values = hard_values(format)
    # gfloat 0.5 takes the last double below half the least subnormal for a tie.
    under_half = np.abs(values) == np.nextafter(ulp(0, format) / 2, 0)
    assert round_to(values[under_half], format, rounding).max() == 0
    values = values[~under_half]
    wanted = [gfloat.round_float(ORACLES[format], x, MODES[rounding]) for x in values.tolist()]
    assert bits(round_to(values, format, rounding)) == bits(wanted)


@given(st.floats() | st.floats(width=32), st.sampled_from(list(ORACLES)), st.sampled_from([*MODES]))
def test_any_number_rounds_as_gfloat_rounds_it(value, format, rounding):
    wanted = gfloat.round_float(ORACLES[format], value, MODES[rounding])
    assert bits(round_to(value, format, rounding)) == bits(wanted)


@pytest.mark.parametrize(("format", "dtype"), [(FP16, np.float16), (BF16, ml_dtypes.bfloat16)])
def test_random_bit_patterns_round_as_a_cast_does(format, dtype):
    values = np.random.default_rng(1).integers(0, 2**32, 200_000, np.uint32).view(np.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        assert bits(round_to(values, format)) == bits(values.astype(dtype).astype(np.float32))


@given(st.floats(0, 2.0**127, width=32))
def test_an_ulp_is_the_gap_to_the_next_float32(value):
    assert ulp(value) == float(np.nextafter(np.float32(value), np.float32(np.inf))) - value


@each_format
def test_the_bits_on_the_page_decode_to_the_number(format):
    values = round_to(hard_values(format)[-500:], format).tolist()
    patterns = [int("".join(fields_of(value, format)), 2) for value in values]
    assert bits([gfloat.decode_float(ORACLES[format], each).fval for each in patterns]) == bits(
        values
    )
