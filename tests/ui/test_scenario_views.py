"""What the first four scenarios' pages add to the shell."""

import pytest

from tests.ui.reading import KERNELS, open_folds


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
    assert "switches to a TF32 kernel" in words(app)


def test_a_trial_shows_its_kernel_stays_in_the_link_and_changes_no_later_run(open_page):
    app = open_page("fuzzed-conv", trials=10)
    labelled(app.number_input, "Click a trial").set_value(7).run()
    assert [linked(app, name) for name in ("trial", "first_trial", "trials")] == ["7", "0", "10"]
    for shown in (app, open_page("fuzzed-conv", trials=10, trial=7)):
        assert "Trial 7: conv2d" in words(shown)
        assert "Plan: " in words(shown)


def test_my_own_layer_gets_its_errors_and_its_map(open_page):
    app = open_page("batch-size", preset="my-conv", size=8)
    assert not app.error
    assert labelled(app.number_input, "Output channels").value == 128
    assert "8 × 128 × 8 × 8" in words(app)
    assert "gets a TF32 kernel in" in words(app)
    assert len(app.get("vega_lite_chart")) >= 3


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
    assert "past a page's limit of" in open_page(name, **query).warning[0].value.replace("\\", "")


def test_kernels_show_with_their_plans_and_checks(open_page):
    app = open_page("linear-vs-conv", [KERNELS])
    assert any("tf32" in code.value for code in app.code if "import" not in code.value)
    assert "Plan: inputs rounded to TF32" in words(app)
    assert "reproduced bit for bit, on the real GPU" in words(app)


def test_an_estimate_is_never_called_bit_for_bit(open_page):
    app = open_page("linear-vs-conv", [KERNELS], device="a100")
    assert "Not checked against a real device." in words(app)
    assert "bit for bit" not in words(app)


def test_an_output_can_be_followed_without_a_pointer(open_page):
    app = open_page("tf32", [KERNELS], k=32, m=64, n=64)
    labelled(app.number_input, "Click an output").set_value(65)
    open_folds(app, KERNELS).run()
    assert "Output [1, 1] is a sum of 32 terms, added in 4 steps" in words(app)
    assert "Rounding the inputs moved it by" in words(app)
    terms, steps = (table.value for table in app.dataframe)
    assert (len(terms), len(steps)) == (32, 4)
    assert (terms["input"] != terms["rounded_input"]).any()

    call = labelled(app.selectbox, "Call")
    call.select(call.options[1])
    open_folds(app, KERNELS).run()
    assert "came from accumulation" in words(app)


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
