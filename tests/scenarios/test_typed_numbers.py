import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ulpscope.errors import InputError
from ulpscope.lab.typed_numbers import read_number, shortest


@pytest.mark.parametrize(
    ("text", "value"),
    [
        (" 0.1 ", Fraction(1, 10)),
        ("−1E8", -(10**8)),
        ("+.5", 0.5),
        ("-100,000,000", -(10**8)),
        ("1,024.5", 1024.5),
        ("1 / 3", Fraction(1, 3)),
        ("2^24", 2**24),
        ("-2**-3", -0.125),
        ("0x3F800000", 1),
        ("-pi", -math.pi),
        ("Inf", math.inf),
    ],
)
def test_numbers_are_read_exactly(text, value):
    assert read_number("a", text) == value


def test_zero_keeps_its_sign():
    assert math.copysign(1, read_number("a", "-0.0")) == -1


@pytest.mark.parametrize(
    "text", ["1,5", "0,125", "1,0000", "1/0", "1e999", "1e-999", "1e999999999", "--1", "0x1", "-"]
)
def test_anything_else_names_the_parameter(text):
    with pytest.raises(InputError, match=r"^a "):
        read_number("a", text)


@given(st.floats(width=32, allow_nan=False))
def test_the_shortest_text_reads_back_as_the_same_float32(value):
    text = shortest(np.float32(value))
    assert np.float32(float(read_number("a", text))) == value


def test_whole_numbers_are_not_padded_with_false_zeros():
    assert shortest(np.float32(123456789)) == "123,456,792"
