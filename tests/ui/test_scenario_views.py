"""What the first four scenarios' pages add to the shell."""

import json
import re

import pytest

from tests.ui.reading import KERNELS, open_folds
from ulpscope.registry import load_scenario
from ulpscope.scenarios.batch_size import charts as batch_charts


def words(app):
    elements = [*app.markdown, *app.caption]
    shown = [element.value for element in elements] + [each.proto.body for each in app.get("html")]
    return " ".join(shown).replace("\\", "").replace("\u2060", "")


def labelled(widgets, start):
    (widget,) = (each for each in widgets if each.label.startswith(start))
    return widget


def linked(app, name):
    value = app.query_params[name]
    return value if isinstance(value, str) else value[0]


def test_search_moves_to_a_batch_that_shows_it(open_page):
    app = open_page("batch-size", preset="as-reported")
    labelled(app.button, "Find a batch size").click().run()
    assert (linked(app, "size"), linked(app, "batch")) == ("8", "16")
    assert "None at input size 4." in words(app)
    assert "switched to TF32" in words(app)
    assert not any(each.label.startswith("Find a batch") for each in app.button)


def test_a_trial_shows_its_kernel_stays_in_the_link_and_changes_no_later_run(open_page):
    fold = "The followed trial's kernel, and its script"
    app = open_page("fuzzed-conv", trials=10)
    labelled(open_folds(app, fold).number_input, "Trial").set_value(7).run()
    assert [linked(app, name) for name in ("trial", "first_trial", "trials")] == ["7", "0", "10"]
    for shown in (app, open_page("fuzzed-conv", [fold], trials=10, trial=7)):
        assert "Trial 7: conv2d" in words(shown)
        assert "Plan: " in words(shown)


def test_my_own_layer_gets_its_errors_and_its_map(open_page):
    app = open_page("batch-size", preset="my-conv", size=8)
    assert not app.error
    assert labelled(app.number_input, "Output channels").value == 128
    assert "8 × 128 × 8 × 8" in words(app)
    assert "gets TF32 in" in words(app)
    assert len(app.get("vega_lite_chart")) == 3


@pytest.mark.parametrize(
    ("name", "query"),
    [
        (
            "batch-size",
            {"batch": 256, "size": 64, "in_channels": 1, "out_channels": 1, "depth": 16},
        ),
        ("tf32", {"m": 1024, "k": 16384, "n": 744}),
    ],
)
def test_a_call_that_would_hold_others_up_is_refused_with_its_limit(open_page, name, query):
    assert "past a page's limit of" in open_page(name, **query).error[0].value.replace("\\", "")


def test_a_layer_too_large_to_run_survives_a_reload_and_gets_its_tf32_answer(open_page):
    app = open_page("batch-size", preset="my-conv", batch=128)
    assert "past a page's limit of" in app.error[0].value.replace("\\", "")
    assert labelled(app.number_input, "Output channels").value == 128
    assert "at batch 128, the conv probably gets TF32" in words(app)


def test_the_map_fills_only_the_shapes_that_can_run(open_page, monkeypatch):
    maps, draw = [], batch_charts.kernel_map
    monkeypatch.setattr(batch_charts, "kernel_map", lambda *args: maps.append(args) or draw(*args))
    open_page("batch-size", preset="my-conv")
    can_run = maps[0][0].set_index(["size", "batch"])["can_run"]
    assert (can_run[16, 64], can_run[16, 128]) == (True, False)


def test_kernels_show_with_their_plans_and_checks(open_page):
    app = open_page("linear-vs-conv", [KERNELS])
    assert any("tf32" in code.value for code in app.code if "import" not in code.value)
    assert "Plan: inputs rounded to TF32" in words(app)
    assert "reproduced bit for bit, on the real GPU" in words(app)


def test_an_estimate_is_never_called_bit_for_bit(open_page):
    app = open_page("linear-vs-conv", [KERNELS], device="a100")
    assert "Not checked against a real device." in words(app)
    assert "bit for bit" not in words(app)


def followed(app):
    """The HTML of the four panels of "Follow one number"."""
    (component,) = app.get("bidi_component")
    return json.loads(component.proto.json)["html"]


@pytest.mark.parametrize("name", ["batch-size", "fuzzed-conv", "linear-vs-conv", "tf32"])
def test_the_fix_changes_the_story_of_the_same_output(open_page, name):
    def exact_answer():
        return re.search("Exact.*?</tr>", followed(app))[0]

    app = open_page(name)
    before = exact_answer()
    assert "has the widest gap" in words(app)
    assert "largest part is “TF32" in followed(app)
    app.toggle(key="follow:fix").set_value(True).run()
    assert exact_answer() == before
    assert "TF32 rounds" not in followed(app)


def test_another_output_can_be_picked_and_the_worst_found_again(open_page):
    app = open_page("tf32", k=32, m=64, n=64)
    worst = followed(app)
    labelled(app.number_input, "Output number").set_value(65).run()
    assert "output[1, 1]" in words(app)
    assert followed(open_page("tf32", **app.query_params)) == followed(app) != worst
    labelled(app.button, "Widest gap").click().run()
    assert followed(app) == worst


@pytest.mark.parametrize(
    ("name", "bar", "side"),
    [
        ("batch-size", "CPU: 7 digits", 1),
        ("batch-size", "GPU, batch of 4: 4 digits", 2),
        ("linear-vs-conv", "Conv: 5 digits", 2),
        ("tf32", "float32: 6 digits", 2),
        ("tf32", "float32, TF32 on: 4 digits", 2),
    ],
)
def test_a_bar_from_the_list_leads_to_an_output_with_that_error(open_page, name, bar, side):
    scenario = load_scenario(name)
    run = scenario.runs(scenario.params())[0]  # on the batch-size page, the first sample alone
    exact = run.function(*(each.double() for each in run.inputs))
    typical = exact.square().mean().sqrt().item()

    app = open_page(name)
    label = next(each for each in app.selectbox(key="follow:bar").options if each.startswith(bar))
    app.selectbox(key="follow:bar").set_value(label).run()
    assert app.selectbox(key="follow:bar").value == label
    errors = re.findall("off by ([^<]+)</td>", followed(app))
    low, high = map(float, re.search(r"(\S+) to (\S+)\)", label).groups())
    assert 0.9 * low < float(errors[side - 1]) / typical < 1.1 * high  # all are rounded


def test_a_change_of_size_lets_go_of_the_followed_output(open_page):
    app = open_page("tf32", k=32, m=64, n=64, output=4000)
    assert linked(app, "output") == "4000"
    app.select_slider(key="tf32:k").set_value(16).run()
    assert "has the widest gap" in words(app)


@pytest.mark.parametrize("query", [{"output": 10**6}, {"output": "-1"}, {"trial": 3}, {"row": "a"}])
def test_a_link_to_an_output_that_is_not_there_says_so(open_page, query):
    app = open_page("fuzzed-conv", trials=2, **query)
    assert f"no {next(iter(query))}" in app.warning[0].value
    assert "has the widest gap" in words(app)


@pytest.mark.parametrize(
    ("name", "query"),
    [
        ("batch-size", {"batch": 1, "size": 1, "in_channels": 1, "out_channels": 1, "depth": 1}),
        ("batch-size", {"device": "cpu", "size": 4}),
        ("fuzzed-conv", {"device": "cpu", "trials": 1}),
        ("linear-vs-conv", {"batch": 1, "channels": 1, "hidden": 1}),
        ("tf32", {"m": 1, "k": 1, "n": 1, "distribution": "integers"}),
        ("tf32", {"device": "t4", "operation": "conv", "size": 3, "distribution": "large"}),
    ],
)
def test_the_smallest_runs_give_whole_pages(open_page, name, query):
    app = open_page(name, [KERNELS], **query)
    assert not app.error
    assert "is the routine that ran one call" in words(app)
