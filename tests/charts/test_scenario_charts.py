"""The first four scenarios' charts are valid, and hide nothing that a log axis would drop."""

import math
import re

import pytest

from ulpscope.analysis.diff.result import Spread
from ulpscope.analysis.measures import log_histogram
from ulpscope.devices.catalog import open_device
from ulpscope.lab.distribution import distribution_tables, error_rows
from ulpscope.registry import load_scenario
from ulpscope.scenarios.batch_size import charts as batch_size
from ulpscope.scenarios.diagnose.charts import gaps_within_layer
from ulpscope.scenarios.fuzzed_conv import charts as fuzzed_conv
from ulpscope.scenarios.language_model.charts import logit_errors
from ulpscope.scenarios.tf32 import charts as tf32
from ulpscope.steps import finish
from ulpscope.ui.charts.distribution import distribution_chart
from ulpscope.ui.charts.errors import decades, layered
from ulpscope.ui.charts.specs import render, to_spec
from ulpscope.ui.shell import load_view


def tables(name, device="h100", detail=None, **values):
    scenario = load_scenario(name)
    experiment = scenario.details[detail] if detail else scenario.experiment
    return finish(experiment(scenario.params(**values), open_device(device))).tables


def layers_of(spec):
    """Each mark's layer, with the data that it inherits."""
    for layer in spec["layer"]:
        own = {"data": spec.get("data"), **layer}
        yield from layers_of(own) if "layer" in own else [own]


def checked(chart):
    """The chart's specification, once every value on a log axis is known to lie within it."""
    chart.to_dict()
    spec = to_spec(chart)
    for layer in layers_of(spec):
        data = spec["datasets"][layer["data"]["name"]]
        for channel in layer.get("encoding", {}).values():
            scale = channel.get("scale") or {} if isinstance(channel, dict) else {}
            if scale.get("type") == "log":
                assert data[channel["field"]].between(*scale["domain"]).all()
    return spec


def test_decades():
    assert decades([0, 3e-5, 0.02, math.inf, math.nan]) == (1e-5, 0.1)
    assert decades([1e-3], covering=(1e-7, 1e-4)) == (1e-7, 1e-3)
    assert decades([1]) == (1, 10)


def test_each_runs_errors_share_an_axis_and_their_zeros_are_counted_in_words():
    histogram = log_histogram({"A": [0, 0, 1e-3, 30], "B": [1e-12]})
    a, b = (
        checked(layered(chart, height=chart.height))["layer"][0]
        for chart in logit_errors(histogram, ("a", "b"))
    )
    assert a["title"]["text"] == ["Exactly 0, not drawn: 2"]
    assert "title" not in b
    assert a["encoding"]["x"]["scale"] == b["encoding"]["x"]["scale"]


def test_a_layers_gaps_that_have_no_place_on_the_axis_are_counted_in_words():
    spread = Spread(lowest=-20, counts=(3, 0, 1), equal=5, non_finite=2)
    spec = checked(layered(gaps_within_layer(spread)))
    assert spec["layer"][0]["title"]["text"] == ["Equal, not drawn: 5", "Not finite, not drawn: 2"]
    (bins,) = spec["datasets"].values()
    assert bins["count"].tolist() == [3, 1]
    assert bins["low"].tolist() == pytest.approx([1e-5, 10**-4.5])


def main_chart(name, device="h100", **values):
    scenario = load_scenario(name)
    params = scenario.params(**values)
    result = finish(scenario.experiment(params, open_device(device)))
    return checked(load_view(name).chart(result, params))


def marks_in(spec):
    return spec["datasets"][spec["layer"][0]["data"]["name"]]


@pytest.mark.parametrize("name", ["batch-size", "fuzzed-conv", "linear-vs-conv", "tf32"])
def test_the_axis_stays_still_and_the_hills_move_left_when_the_fix_is_applied(name):
    before, after = main_chart(name), main_chart(name, **load_scenario(name).fix.values)
    assert before["layer"][0]["encoding"]["x"] == after["layer"][0]["encoding"]["x"]
    assert marks_in(after)["x"].mean() < marks_in(before)["x"].mean()


def test_a_hill_stands_over_its_digits_and_what_has_no_place_is_counted():
    pytest.importorskip("vl_convert")
    outputs = {"A": [1.0] * 7 + [1 + 3e-5] * 2, "B": [math.inf] * 4 + [math.nan] + [1.2] * 4}
    spec = checked(distribution_chart(distribution_tables(error_rows(outputs, [1.0] * 9))))
    picture = render(spec, "svg").decode()
    texts = re.findall(r'transform="translate\(([\d.]+),[^>]*>([^<]+)</text>', picture)
    across = {text: float(place) for place, text in texts}
    assert "A: right to about 4 digits on average, though 78% are exact" in across
    assert "B: 56% are infinite or NaN" in across
    column = abs(across["4 digits"] - across["5 digits"])
    assert abs(across["7 exact"] - across["exact"]) < column / 2
    assert abs(across["5 inf"] - across["inf"]) < column / 2
    for digits in ("4 digits", "0 digits"):
        left = re.search(f'aria-label="[AB]: {digits}[^>]* d="M([\\d.]+),', picture)[1]
        assert abs(float(left) + column / 8 - across[digits]) < column / 2


def test_a_run_with_no_gap_says_so():
    spec = checked(fuzzed_conv.gap_by(tables("fuzzed-conv", "cpu", trials=5)["trials"], "terms", 1))
    assert spec["title"]["text"][1:] == ["Exactly 0, not drawn: 5 of 5 trials"]


@pytest.mark.parametrize("copies", [1, 30])
def test_every_trial_is_drawn_or_counted_in_words(copies):
    trials = tables("fuzzed-conv")["trials"]
    crowd = trials.loc[trials.index.repeat(copies)].reset_index(drop=True)
    crowd["trial"] = crowd.index
    spec = checked(fuzzed_conv.gap_by(crowd, "largest", 1e-3))
    notes = " ".join(spec.get("title", {}).get("text", ())).replace(",", "")
    left_out = sum(map(int, re.findall(r"not drawn: (\d+)", notes)))
    assert len(marks_in(spec)) + left_out == len(crowd)
    assert marks_in(spec)["max_abs"].max() == crowd["max_abs"].max()
    assert ("Hidden" in notes) == (copies > 1)


def test_the_trials_that_failed_the_scaled_tolerance_stand_above_their_own_dash():
    trials = tables("fuzzed-conv", tolerance="scaled")["trials"]
    spec = checked(fuzzed_conv.gap_by(trials, "largest", None))
    marks, dashes = marks_in(spec), spec["datasets"][spec["layer"][1]["data"]["name"]]
    assert (marks["largest"] == dashes["largest"]).all()
    is_above = marks["max_abs"] > dashes["max_abs"]
    assert is_above.any()
    assert (is_above == marks["failed"]).all()


def test_only_estimated_cells_of_the_map_get_a_question_mark():
    cells = tables("batch-size", detail="map", size=5)["map"]
    spec = checked(batch_size.kernel_map(cells.assign(can_run=True), 5, 4))
    drawn = max(spec["datasets"].values(), key=len)
    assert set(drawn[drawn["mark"].str.endswith("?")]["size"]) == {5}


def test_the_smaller_charts():
    block, trials = tables("batch-size"), tables("fuzzed-conv", trials=10)["trials"]
    checked(batch_size.error_by_stage(block["stages"]))
    checked(batch_size.digits_by_batch(block["batches"], 4))
    for across in fuzzed_conv.ACROSS:
        checked(fuzzed_conv.gap_by(trials, across, None, chosen=3))
    checked(tf32.speed_ups(tables("tf32", "cpu", "timings")["timings"]))
    by_terms = tables("tf32", detail="by-terms", distribution="integers")["by_terms"]
    assert "Exactly 0" in checked(tf32.error_by_terms(by_terms))["title"]["text"][0]
