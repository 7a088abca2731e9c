"""The first four scenarios' charts are valid, and hide nothing that a log axis would drop."""

import math

import pytest

from tests.steps import finish
from ulpscope.analysis.measures import log_histogram
from ulpscope.devices.catalog import open_device
from ulpscope.lab import Result
from ulpscope.registry import load_scenario
from ulpscope.scenarios.batch_size import charts as batch_size
from ulpscope.scenarios.fuzzed_conv import charts as fuzzed_conv
from ulpscope.scenarios.linear_vs_conv import charts as linear_vs_conv
from ulpscope.scenarios.tf32 import charts as tf32
from ulpscope.scenarios.tf32.view import format_errors
from ulpscope.ui.charts.errors import decades, error_distribution
from ulpscope.ui.charts.specs import to_spec


def tables(name, device="h100", detail=None, **values):
    scenario = load_scenario(name)
    experiment = scenario.details[detail] if detail else scenario.experiment
    return finish(experiment(scenario.params(**values), open_device(device))).tables


def checked(chart):
    """The chart's specification, once every value on a log axis is known to lie within it."""
    chart.to_dict()
    spec = to_spec(chart)
    for layer in spec["layer"]:
        data = spec["datasets"][layer.get("data", spec.get("data"))["name"]]
        for channel in layer["encoding"].values():
            scale = channel.get("scale") or {} if isinstance(channel, dict) else {}
            if scale.get("type") == "log":
                assert data[channel["field"]].between(*scale["domain"]).all()
    return spec


def log_domains(spec):
    channels = (layer["encoding"].get(axis, {}) for layer in spec["layer"] for axis in "xy")
    scales = (channel.get("scale") or {} for channel in channels)
    return {tuple(scale["domain"]) for scale in scales if scale.get("type") == "log"}


def test_decades():
    assert decades([0, 3e-5, 0.02, math.inf, math.nan]) == (1e-5, 0.1)
    assert decades([1e-3], covering=(1e-7, 1e-4)) == (1e-7, 1e-3)
    assert decades([1]) == (1, 10)


def test_zeros_and_non_finite_values_are_counted_in_words():
    histogram = log_histogram({"A": [0, 0, 1e-3], "B": [math.inf, 0, math.nan]})
    assert checked(error_distribution(histogram))["title"]["text"] == [
        "Exactly 0, not drawn: 2 (A); 1 (B)",
        "Infinite or NaN, not drawn: 2 (B)",
    ]


MAIN_CHARTS = {
    "batch-size": lambda found: batch_size.error_by_batch(found["batches"], 4),
    "fuzzed-conv": lambda found: fuzzed_conv.gap_by(found["trials"], "terms", 1e-3, 300),
    "linear-vs-conv": lambda found: linear_vs_conv.gaps_by_setting(
        found["settings"], found["versions"], True, False
    ),
    "tf32": lambda found: format_errors(
        Result("", None, tables=found), load_scenario("tf32").params()
    ),
}


@pytest.mark.parametrize("name", MAIN_CHARTS)
def test_axes_stay_still_when_the_fix_is_applied(name):
    before, after = (
        log_domains(checked(MAIN_CHARTS[name](tables(name, **values))))
        for values in ({}, load_scenario(name).fix.values)
    )
    assert before == after != set()


def test_a_run_with_no_gap_says_so():
    spec = checked(MAIN_CHARTS["fuzzed-conv"](tables("fuzzed-conv", "cpu", trials=5)))
    assert spec["title"]["text"] == ["Exactly 0, not drawn: 5 of 5 trials"]


def test_overlapping_trials_are_thinned_to_the_worst():
    trials = tables("fuzzed-conv", trials=3)["trials"]
    crowd = trials.loc[trials.index.repeat(2000)].reset_index(drop=True)
    crowd["trial"] = crowd.index
    crowd.loc[77, "max_abs"] *= 1.001
    spec = checked(fuzzed_conv.gap_by(crowd, "largest", None, 300))
    (drawn,) = spec["datasets"].values()
    assert len(drawn) <= 4
    assert 77 in set(drawn["trial"])


def test_only_estimated_cells_of_the_map_get_a_question_mark():
    cells = tables("batch-size", detail="map", size=5)["map"]
    spec = checked(batch_size.kernel_map(cells, 5, 4))
    drawn = max(spec["datasets"].values(), key=len)
    assert set(drawn[drawn["mark"].str.endswith("?")]["size"]) == {5}


def test_the_charts_below_the_fold():
    block, trials = tables("batch-size"), tables("fuzzed-conv", trials=10)["trials"]
    checked(batch_size.error_by_stage(block["stages"]))
    checked(batch_size.first_sample_gaps(block["first_sample"]))
    absolute, scaled = map(checked, fuzzed_conv.tolerances(trials, 1e-3))
    assert log_domains(absolute) == log_domains(scaled)
    checked(tf32.speed_ups(tables("tf32", "cpu", "timings")["timings"]))
    by_terms = tables("tf32", detail="by-terms", distribution="large")["by_terms"]
    assert "Overflowed" in checked(tf32.error_by_terms(by_terms))["title"]["text"][0]
