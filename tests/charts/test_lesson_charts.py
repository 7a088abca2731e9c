import pytest

from ulpscope.devices.catalog import open_device
from ulpscope.registry import load_scenario
from ulpscope.scenarios.mantissa import charts as mantissa
from ulpscope.scenarios.other_causes import charts as other_causes
from ulpscope.scenarios.reduction_order import charts as reduction_order
from ulpscope.steps import finish
from ulpscope.ui.charts.specs import to_spec

CHARTS = {"reduction-order": reduction_order, "mantissa": mantissa, "other-causes": other_causes}


def charts_of(name, preset, **values):
    scenario = load_scenario(name)
    params = scenario.params(preset, **values)
    result = finish(scenario.experiment(params, open_device("h100")))
    return CHARTS[name].main_charts(result, params)


@pytest.mark.parametrize(
    ("name", "preset"),
    [(name, preset.name) for name in CHARTS for preset in load_scenario(name).presets],
)
def test_every_presets_chart_is_valid_and_has_data(name, preset):
    charts = charts_of(name, preset)
    assert all(any(chart.to_dict()["datasets"].values()) for chart in charts)
    assert charts or preset == "overflow"  # infinity has no place on the ruler


@pytest.mark.parametrize(
    ("name", "preset", "values"),
    [
        ("reduction-order", "three-numbers", {"a": "0", "b": "0", "c": "0"}),
        ("reduction-order", "tree", {"terms": 2, "float64": True, "order": "compensated"}),
        ("reduction-order", "many-numbers", {"count": 2, "shuffles": 2}),
        ("reduction-order", "real-sum", {"length": 256}),
        ("mantissa", "one-tenth", {"number": "nan"}),
        ("mantissa", "one-tenth", {"number": "0"}),
        ("mantissa", "one-tenth", {"number": "0x7f7fffff"}),
        ("mantissa", "one-step", {"total": 0, "format": "fp32", "spread": 8}),
        ("other-causes", "near-tie", {"fixed": True}),
        ("other-causes", "training-mode", {"fixed": True}),
    ],
)
def test_edge_cases_still_have_something_to_draw(name, preset, values):
    for chart in charts_of(name, preset, **values):
        assert any(len(rows) for rows in to_spec(chart)["datasets"].values())
