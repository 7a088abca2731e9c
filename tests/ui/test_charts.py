"""What the shared charts write on themselves, read from their pictures."""

import re

import pandas as pd
import pytest

pytest.importorskip("vl_convert")

from ulpscope.ui.charts.errors import error_x, error_y, layered, marked_lines
from ulpscope.ui.charts.labels import kept_apart
from ulpscope.ui.charts.specs import render, to_spec


def test_error_axes_read_in_digits_and_each_line_is_named_beside_it():
    table = pd.DataFrame({"series": ["CPU", "GPU"], "across": 1e-2, "up": [1e-4, 1e-3]})
    x = error_x("across", "Gap", (1e-2, 1), relative=False)
    y = error_y("up", "Error", (1e-4, 1))
    picture = render(to_spec(layered(*marked_lines(table, ["CPU", "GPU"], x, y))), "svg").decode()
    written = set(re.findall(r">([^<>]+)</t", picture))
    assert {"4 digits · 1e-4", "1 digit · 0.1", "(lower is better)", "CPU", "GPU"} <= written
    assert {"2 decimals", "1 decimal", "Gap: further left is better"} <= written
    assert "role-legend" not in picture


@pytest.mark.parametrize(
    ("wanted", "places"),
    [([0.2, 0.7], [0.2, 0.7]), ([0.5, 0.5], [0.5, 0.6]), ([0.95, 1, 1], [0.8, 0.9, 1]), ([], [])],
)
def test_labels_move_only_as_far_as_they_must(wanted, places):
    assert kept_apart(wanted, [0.1] * len(wanted)) == pytest.approx(places)
