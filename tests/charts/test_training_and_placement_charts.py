import re
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from ulpscope.devices.catalog import open_device
from ulpscope.scenarios import layer_placement, training_drift
from ulpscope.scenarios.layer_placement import charts as placement_charts
from ulpscope.scenarios.layer_placement.generator import placing
from ulpscope.scenarios.training_drift import charts as training_charts
from ulpscope.steps import finish
from ulpscope.ui.charts.specs import render, to_spec


def run(scenario, preset=None, detail=None, **values):
    experiment = scenario.details[detail] if detail else scenario.experiment
    return finish(experiment(scenario.params(preset, **values), open_device("h100")))


def rows_of(chart):
    """Every row that the chart draws. Making the specification validates it."""
    return [row for rows in chart.to_dict()["datasets"].values() for row in rows]


def test_identical_twins_are_drawn_on_the_zero_tick_of_the_log_axis():
    chart = training_charts.distance_by_seed(run(training_drift.SCENARIO, "nothing"), 2000)
    drawn = {row["drawn"] for row in rows_of(chart) if "epoch" in row}
    assert drawn == {chart.to_dict()["layer"][-1]["encoding"]["y"]["axis"]["values"][0]}


def test_the_distance_axis_stays_put_when_the_fix_is_applied():
    charts = [
        training_charts.distance_by_seed(run(training_drift.SCENARIO, preset.name), 2000)
        for preset in training_drift.SCENARIO.presets
    ]
    charts.append(
        training_charts.distance_by_twin(run(training_drift.SCENARIO, detail="all-twins"))
    )
    specs = [chart.to_dict(validate=False) for chart in charts]
    scales = {str(spec["layer"][0]["encoding"]["y"]["scale"]) for spec in specs}
    # float64's gaps are far smaller, and so its axis is longer.
    assert len(scales) == 2
    assert specs[0]["layer"][0]["encoding"]["y"] == specs[1]["layer"][0]["encoding"]["y"]


def test_a_run_that_blew_up_still_has_charts():
    result = run(training_drift.SCENARIO, "one-ulp")
    curves, solutions = result.tables["curves"].copy(), result.tables["solutions"].copy()
    curves.loc[curves.epoch > 100, ["loss", "printed_error"]] = np.nan
    solutions[["first", "second", "difference"]] = np.nan
    blown = replace(result, tables={"curves": curves, "solutions": solutions})
    for column in ("loss", "printed_error"):
        chart = training_charts.twin_curves(blown, 2000, column, "Title")
        assert max(row["epoch"] for row in rows_of(chart) if "epoch" in row) == 100
    assert rows_of(training_charts.spread_over_seeds(blown)) == []
    assert training_charts.solutions(blown)[-1].to_dict()["title"]["text"].endswith("not finite")


@pytest.mark.parametrize("on_gpu", [(), ("conv1",), ("norm1", "conv2", "sigmoid")])
def test_the_diagram_draws_each_transfer_and_each_layer_in_its_lane(on_gpu):
    result = run(layer_placement.SCENARIO, **placing(*on_gpu))
    rows = rows_of(placement_charts.route_diagram(result))
    transfers = {row["label"] for row in rows if row.get("label", "").startswith("transfer")}
    in_gpu_lane = {row["label"] for row in rows if "colour" in row and row["x"] > 0.5}
    assert len(transfers) == result.metrics["transfers"]
    assert in_gpu_lane == set(on_gpu)


def test_no_error_of_zero_reaches_the_log_axis():
    chart = placement_charts.layer_errors(run(layer_placement.SCENARIO))
    assert min(row["error"] for row in rows_of(chart)) > 0


def test_every_stage_has_a_time():
    chart = placement_charts.stage_times(run(layer_placement.SCENARIO, detail="costs"))
    assert [row["kind"] for row in rows_of(chart)].count("Transfer") == 2


@pytest.mark.parametrize("preset", ["as-reported", "same-weights", "one-ulp", "float64"])
@pytest.mark.parametrize(("reached", "epochs"), [(2, 2000), (10, 10), (50, 200), (2000, 2000)])
def test_the_large_labels_stay_in_the_plot_and_clear_of_each_other(preset, reached, epochs):
    pytest.importorskip("vl_convert")
    result = run(training_drift.SCENARIO, preset)
    so_far = replace(
        result, tables={"distances": result.tables["distances"].query(f"epoch <= {reached}")}
    )
    picture = render(to_spec(training_charts.distance_by_seed(so_far, epochs)), "svg").decode()
    large = r'anchor="(\w+)" transform="translate\(([-\d.]+),([-\d.]+)\)"[^>]*"28px"[^>]*>([^<]+)'
    boxes = []
    for anchor, x, y, words in re.findall(large, picture):
        width = 14 * len(words)
        left = float(x) - width if anchor == "end" else float(x)
        assert 0 <= left <= 800 - width
        boxes.append((left, left + width, float(y)))
    assert len(boxes) == 2 if reached == 2000 else boxes
    for (left, right, y), (other_left, other_right, other_y) in pairwise(boxes):
        assert abs(y - other_y) > 28 or right < other_left or other_right < left
