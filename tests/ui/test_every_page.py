import time
from importlib import import_module

import pytest

from tests.browser.harness import ROOT
from tests.ui.reading import words
from ulpscope.devices.catalog import open_device
from ulpscope.registry import NAMES, load_scenario
from ulpscope.scenarios.home import experiment as first_look
from ulpscope.steps import finish
from ulpscope.talks.slides import built_in

AppTest = pytest.importorskip("streamlit.testing.v1").AppTest

from ulpscope.scenarios.home.view import symptom_links  # noqa: E402
from ulpscope.ui.navigation import page_file  # noqa: E402

SLIDES = built_in().slides


def assert_whole(app):
    assert not app.exception
    assert [each.value for each in app.error] == []
    assert words(app, "finding")


def test_app_py_opens_on_home_and_reaches_other_pages():
    app = AppTest.from_file(str(ROOT / "app.py"), default_timeout=120).run()
    assert_whole(app)
    assert app.title[0].value == first_look.SCENARIO.question
    app.switch_page("pages/mantissa.py").run()
    assert app.title[0].value == load_scenario("mantissa").question
    assert not app.warning


def test_the_symptoms_lead_to_every_page():
    symptoms = [symptom for group in symptom_links().values() for symptom in group]
    assert {page for _, page, _ in symptoms} == {*NAMES, "diagnose", "tour", "environment"}
    for _, page, preset in symptoms:
        assert page_file(page).exists()
        assert preset is None or load_scenario(page).preset(preset)


@pytest.mark.parametrize(
    ("device", "conv_tf32", "source", "cause"),
    [
        ("h100", True, "emulated", "rounded its inputs to TF32"),
        ("h100", False, "emulated", "TF32 was not used"),
        ("v100", True, "estimated", "TF32 was not used"),
        ("cpu", True, "measured", "the same 32,768 outputs"),
    ],
)
def test_homes_finding_follows_the_run(device, conv_tf32, source, cause):
    result = finish(first_look.experiment(first_look.Params(conv_tf32), open_device(device)))
    assert cause in result.finding
    assert result.provenance.source == source


@pytest.mark.parametrize(
    ("device", "answer"),
    [
        ("h100", "No real GPU was tested here. On the chosen one, yes."),
        ("cpu", "No: the CPU has no"),
    ],
)
def test_environment_answers_from_the_probe(open_page, device, answer):
    assert words(open_page("environment", device=device), "finding")[0].startswith(answer)


def test_the_whole_tour_asks_reveals_and_shows_each_preset(open_page):
    app = open_page("tour", present=1)
    assert app.button(key="tour-back").disabled
    for slide in SLIDES:
        if slide.question:
            assert (words(app, "prediction"), words(app, "finding")) == ([slide.question], [])
            app.button(key="tour-next").click().run()
        if slide.follows:
            assert [*app.exception, *app.error] == []
            assert any("-badge[" in each.value for each in app.markdown)
        else:
            assert_whole(app)
        assert words(app, "caption") == [slide.caption]
        if slide is not SLIDES[-1]:
            app.button(key="tour-next").click().run()
    assert app.button(key="tour-next").disabled
    assert words(app.button(key="tour-back").click().run(), "caption") == [SLIDES[-2].caption]


def test_a_slide_does_not_draw_the_answer_to_the_next_ones_question():
    scenario = load_scenario("linear-vs-conv")
    view = import_module("ulpscope.scenarios.linear_vs_conv.view").VIEW
    drawn = []
    for slide in (each for each in SLIDES if each.page == scenario.name):
        result = finish(scenario.experiment(slide.params(), open_device("h100")))
        drawn.append((str(view.chart(result, slide.params()).to_dict()), result))
    (before, _), (after, answer) = drawn
    gap = ": ".join(answer.tables["rows"].iloc[-1][["series", "words"]])
    assert (gap in before, gap in after) == (False, True)


def test_a_link_opens_a_slide_and_a_bad_one_is_reported(open_page):
    assert open_page("tour", slide="fix-the-flag").toggle(key="fix:batch-size").value
    assert "no slide" in open_page("tour", slide="nowhere").warning[0].value


def test_a_caption_is_not_left_standing_over_other_settings(open_page):
    app = open_page("tour", slide="lost-half", revealed="lost-half")
    (caption,) = words(app, "caption")
    app.toggle(key="fix:mantissa").set_value(True).run()
    assert words(app, "caption") == [f"Before your change: {caption}"]


def test_only_the_link_remembers_a_reveal(open_page):
    app = open_page("tour")
    app.button(key="tour-next").click().run()
    assert words(open_page("tour", slide="point-one", revealed="point-one"), "finding")
    app.query_params.clear()
    assert words(app.run(), "prediction")


def test_environment_names_versions_as_people_write_them(open_page):
    app = open_page("environment", ["Versions, flags and variables"])
    tables = " ".join(each.proto.body for each in app.get("html"))
    assert "<td>cuDNN when recorded</td><td>9.19.0</td>" in tables
    assert "recorded_" not in tables


def test_each_cause_opens_on_its_symptom(open_page):
    app = open_page("other-causes", fixed="true", divisor=13)
    app.selectbox(key="other-causes:cause").set_value("division").run()
    assert not app.toggle(key="fix:other-causes").value
    assert any("new_tensor(13)" in code.value for code in app.code)


@pytest.mark.parametrize(("preset", "is_offered"), [("three-numbers", True), ("point-one", False)])
def test_float64_is_a_fix_only_where_it_cures(open_page, preset, is_offered):
    switches = [toggle.key for toggle in open_page("reduction-order", preset=preset).toggle]
    assert switches[1:] == ["fix:reduction-order" if is_offered else "reduction-order:float64"]


@pytest.mark.parametrize("name", NAMES)
def test_every_scenario_is_whole_on_a_device_without_tf32(open_page, name):
    from ulpscope.ui.shell import load_view

    assert load_view(name, {}).scenario.experiment is load_scenario(name).experiment
    assert_whole(open_page(name, device="v100", present=1))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["home", "environment", "diagnose", *NAMES])
def test_every_page_is_whole_on_the_real_gpu(open_page, name):
    started = time.perf_counter()
    app = open_page(name, device="cuda:0")
    source = next(each.value for each in app.markdown if "-badge[" in each.value).replace("\\", "")
    print(f"{name} ({time.perf_counter() - started:.1f} s) {source} {words(app, 'finding')[0]}")
    assert_whole(app)
    assert ("recorded" if name in ("training-drift", "language-model") else "measured") in source
