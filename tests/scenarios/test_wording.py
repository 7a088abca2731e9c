import math

import pytest

from ulpscope.text import counted, duration, listed, number, percent


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (0, "0"),
        (0.00112, "1.1e-3"),
        (0.00999, "0.010"),
        (0.612, "0.61"),
        (-53.2, "-53"),
        (1234, "1,200"),
        (999_999, "1.0e6"),
        (math.inf, "inf"),
        (math.nan, "NaN"),
    ],
)
def test_number(value, text):
    assert number(value) == text


def test_percent_never_rounds_to_all_or_nothing():
    shares = (0, 1e-5, 0.0123, 0.5, 0.996, 0.99999, 1)
    expected = ["0%", "under 0.1%", "1.2%", "50%", "99.6%", "over 99.9%", "100%"]
    assert [percent(share) for share in shares] == expected


def test_counts_lists_and_durations():
    assert [counted(1, "trial"), counted(6000, "trial")] == ["1 trial", "6,000 trials"]
    assert [listed(list("abc"[:n])) for n in range(4)] == ["", "a", "a and b", "a, b and c"]
    assert [duration(s) for s in (2, 0.0123, 4.5e-5)] == ["2.00 s", "12.3 ms", "45.0 µs"]
