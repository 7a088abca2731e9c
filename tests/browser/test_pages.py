import json
from urllib.parse import parse_qs, urlsplit

import pytest

from tests.browser.controls import TYPED, box_of, downloaded, unfold, wait_for_new_chart, widget
from tests.browser.harness import CHART, FAILURES, settle
from ulpscope.recordings.recording import SHIPPED_PATH
from ulpscope.registry import NAMES, load_scenario, module_name
from ulpscope.talks.slides import built_in

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.browser

SLIDES = built_in().slides
CLICKED = {
    "training_drift": "Same weights",
    "language_model": "In float32",
    "your_model": "Apply the fix",
    "diagnose": "A planted bug",
    "tour": "Next →",
}


def query(page):
    return {key: values[0] for key, values in parse_qs(urlsplit(page.url).query).items()}


def type_in(page, key, text):
    box = box_of(page, key)
    box.fill(text)
    box.press("Enter")


def assert_above_the_fold(page):
    for part in ("h1", ".ulp-finding", f".st-key-main-chart {CHART}"):
        box = page.locator(part).first.bounding_box()
        assert box["y"] >= 0, part
        assert box["y"] + box["height"] <= 720, part


@pytest.mark.parametrize("path", [*map(module_name, NAMES), "home", "diagnose", "tour"])
def test_a_deep_link_shows_a_chart_that_follows_a_control(visit, path):
    page = visit(path)
    if path == "tour":
        page.get_by_role("button", name="Reveal").first.click()
    first = wait_for_new_chart(page)
    if path != "home":  # it leads with the four scenarios
        assert_above_the_fold(page)
    expect(page.get_by_test_id("stHeaderLogo")).to_be_in_viewport()
    expect(page.get_by_role("link", name="Diagnose", exact=True)).to_be_visible()
    assert page.locator(FAILURES).all_inner_texts() == []

    if path in CLICKED:
        page.get_by_text(CLICKED[path], exact=True).first.click()
    else:
        type_in(page, TYPED[path], "3")
    assert wait_for_new_chart(page, first) != first
    settle(page)
    assert page.locator(FAILURES).all_inner_texts() == []


AWAY_FROM_PRESETS = {
    "batch-size": "layer=linear&matmul_tf32=true&in_channels=300&out_channels=200&batch=7&rows=5",
    "fuzzed-conv": "trials=30&weights=random&atol=1e-5&seed=3",
    "linear-vs-conv": "batch=128&matmul_tf32=true&hidden=100",
    "tf32": "operation=conv&channels=40&size=9&distribution=large",
}
# Long runs would slow the test, and their number of trials does not change the layout.
FEWER_TRIALS = {"fuzzed-conv": "&trials=40"}


def assert_the_distribution_is_in_view(page):
    settle(page)
    chart = page.locator(f".st-key-main-chart {CHART}:visible").first
    expect(chart).to_contain_text("further left is better")
    for part in (chart, page.locator(".ulp-finding"), page.locator(".st-key-fix")):
        expect(part, page.url).to_be_in_viewport(ratio=1, timeout=5000)


# As Back does, this changes the address within the page, which is far quicker than a new load.
GO_TO = """query => {
    history.replaceState(null, "", query);
    dispatchEvent(new PopStateEvent("popstate"));
}"""


@pytest.mark.parametrize("name", AWAY_FROM_PRESETS)
def test_the_distribution_and_the_fix_need_no_scrolling(visit, name):
    presets = [f"preset={each.name}" for each in load_scenario(name).presets]
    addresses = [*(each + FEWER_TRIALS.get(name, "") for each in presets), AWAY_FROM_PRESETS[name]]
    page = visit(f"{module_name(name)}?{AWAY_FROM_PRESETS[name]}")
    for present in (0, 1):
        for settings in addresses:
            drawn = wait_for_new_chart(page)
            page.evaluate(GO_TO, f"?{settings}&present={present}")
            page.wait_for_url("**v=1*")
            wait_for_new_chart(page, drawn)
            expect(page.get_by_test_id("stHeader")).to_be_visible(visible=not present)
            for scheme in ("light", "dark"):
                page.emulate_media(color_scheme=scheme)
                assert_the_distribution_is_in_view(page)


def test_home_leads_with_one_start_and_a_picture_of_each_main_scenario(visit):
    page = visit("")
    for name in AWAY_FROM_PRESETS:
        expect(page.locator(f".st-key-card-{name} {CHART}")).to_be_in_viewport(ratio=1)
    page.get_by_role("link", name="Start here").click()
    page.wait_for_url("**/batch_size?*")


def test_a_copied_link_and_the_back_button_bring_a_result_back(visit, new_tab):
    page = visit("")
    first = wait_for_new_chart(page)
    type_in(page, "home:seed", "5")
    second = wait_for_new_chart(page, first)
    assert query(page) == {"v": "1", "conv_tf32": "true", "seed": "5", "device": "h100"}
    assert wait_for_new_chart(new_tab(page.url)) == second

    page.go_back()
    wait_for_new_chart(page, second)
    expect(widget(page, "home:seed").locator("input")).to_have_value("0")


@pytest.mark.parametrize(
    ("path", "link"),
    [
        (f"tour?slide={SLIDES[-1].name}", "Judge your own outputs"),
        ("reduction_order", "Tour"),
        ("reduction_order", "Home"),
        ("", "a different answer every time"),
    ],
)
def test_one_press_of_back_returns_from_a_link_and_forward_follows_it_again(visit, path, link):
    page = visit(path)
    if path == "reduction_order":
        type_in(page, TYPED[path], "7")
        page.wait_for_url("**&c=7&*")
        settle(page)

    def place():
        settle(page)
        expect(page.get_by_test_id("stAlertContentWarning")).to_have_count(0)
        return page.url

    left, title = place(), page.title()
    page.get_by_role("link", name=link).first.click()
    expect(page).not_to_have_title(title)
    page.wait_for_url("**v=1*")
    arrived = place()
    page.go_back()
    expect(page).to_have_title(title)
    assert place() == left
    if path == "reduction_order":
        expect(box_of(page, TYPED[path])).to_have_value("7")
    page.go_forward()
    expect(page).not_to_have_title(title)
    assert place() == arrived


def test_a_symptom_leads_to_its_preset_on_the_same_device(visit):
    page = visit("?device=a100&seed=4")
    page.get_by_role("link", name="a different answer every time").click()
    page.wait_for_url("**/other_causes?*cause=atomics*")
    assert (query(page)["device"], query(page)["seed"]) == ("a100", "0")


def test_results_and_charts_download(visit):
    page = visit("mantissa")
    unfold(page, "Downloads")
    assert json.loads(downloaded(page, "JSON"))["scenario"] == "mantissa"
    assert downloaded(page, "CSV").startswith(b"section,row,name,value")
    picture = downloaded(page, "SVG")
    assert b"role-mark" in picture
    assert b"measured: CPU" in picture
    assert downloaded(page, "PNG").startswith(b"\x89PNG")


def test_text_from_a_link_is_never_markup(visit):
    text = "[a](b) www.x.test :smile: **c** a@b.test"
    warning = visit(f"?seed={text}").get_by_test_id("stAlertContentWarning")
    expect(warning).to_be_visible()
    assert text in warning.inner_text().replace("\u2060", "")
    assert warning.locator("a, strong").count() == 0


def test_a_live_run_streams_and_stops_and_lets_others_through(visit, new_tab, server):
    page = new_tab(f"{server.url}/training_drift?twin=one-ulp&live=true")
    wait_for_new_chart(page, wait_for_new_chart(page))
    assert wait_for_new_chart(visit("?seed=77"))
    expect(page.get_by_role("button", name="Stop")).to_have_count(1)  # Streamlit's own is hidden
    page.locator("[class*=st-key-stop-] button").click()
    expect(page.get_by_text("Stopped at")).to_be_visible()
    settle(page)
    assert wait_for_new_chart(page)
    expect(widget(page, "training-drift:live").locator("input")).to_be_checked()


def test_the_last_runs_words_are_dimmed_while_a_slow_run_goes_on(visit):
    page = visit("training_drift")
    widget(page, "training-drift:live").locator("label").first.click()
    # On a fast machine, new words come before the old ones fade. So this stands in for them.
    page.locator(".st-key-problem").evaluate(
        "box => box.insertAdjacentHTML('beforeend', '<p id=old data-stale=true>Old</p>')"
    )
    expect(page.locator("#old")).to_have_css("opacity", "0.33")
    page.locator("#old").evaluate("words => words.remove()")
    page.locator("[class*=st-key-stop-] button").click()
    settle(page)
    expect(page.locator("[data-stale=true]")).to_have_count(0)


def test_the_tour_answers_to_the_keyboard_and_fits_a_projector(visit):
    page = visit("tour?present=1")
    expect(page.get_by_text(SLIDES[0].question)).to_be_visible()
    expect(page.get_by_test_id("stHeader")).to_be_hidden()
    for key, index in (("ArrowRight", 0), ("PageDown", 1), ("ArrowLeft", 0)):
        page.keyboard.press(key)
        expect(page.get_by_text(SLIDES[index].caption)).to_be_visible()
        settle(page)
        wait_for_new_chart(page)
        assert_above_the_fold(page)
        assert query(page)["slide"] == SLIDES[index].name


# The script that counts quick presses is loaded after the page has been drawn.
TOUR_COUNTS_PRESSES = """() =>
    [...document.querySelectorAll(".st-key-unseen-clicker *")].some(part => part.tour?.listening)"""


def test_quick_presses_all_count(visit):
    page = visit("tour?present=1&slide=three-numbers")
    expect(page.get_by_text(SLIDES[1].caption)).to_be_visible()
    page.wait_for_function(TOUR_COUNTS_PRESSES)
    # They come faster than any server answers. One of the five reveals an answer.
    page.evaluate("""() => {
        for (let press = 0; press < 5; press++)
            document.body.dispatchEvent(new KeyboardEvent("keydown", { key: "PageDown" }));
    }""")
    expect(page.get_by_text(SLIDES[5].caption)).to_be_visible()
    for _ in range(3):
        page.keyboard.press("PageUp")
    expect(page.get_by_text(SLIDES[2].caption)).to_be_visible()
    settle(page)
    assert query(page)["slide"] == SLIDES[2].name


CONTROLS = {
    "stSelectbox": "input",
    "stSlider": "[role=slider], [type=range]",
    "stTextInput": "input",
    "stNumberInput": "input",
    "stCheckbox": "label",
}


def use_the_controls(page, turn):
    """One of each kind on the slide. Which is last, and keeps the focus, changes with `turn`."""
    main = page.get_by_test_id("stMain")
    found = {
        kind: main.get_by_test_id(kind).filter(has_not_text="Present").locator(part).first
        for kind, part in CONTROLS.items()
    }
    kinds = [kind for kind, control in found.items() if control.count()]
    start = turn % len(kinds)
    for place, kind in enumerate(kinds[start:] + kinds[:start]):
        if place:
            page.keyboard.press("Escape")  # an open list would cover the next control
        if kind == "stSlider":
            found[kind].focus()
        else:
            found[kind].click()
    return kind


# Of a slide's own text. A chart may write its result larger still.
LARGEST_WORDS = """() => {
    const size = each => parseFloat(getComputedStyle(each).fontSize);
    return [...document.querySelectorAll('h1, p:not(.st-key-main-chart p)')]
        .reduce((largest, each) => size(each) > size(largest) ? each : largest).textContent;
}"""


def assert_the_slide_fits(page):
    for part in page.get_by_test_id("stMain").get_by_test_id("stElementContainer").all():
        if box := part.bounding_box():
            assert box["y"] + box["height"] <= 720, (query(page)["slide"], part.inner_text())


def test_the_result_of_a_search_fits_on_its_slide(visit):
    page = visit("tour?present=1&slide=no-threshold")
    page.get_by_role("button", name="Find a batch size").click()
    expect(page.locator(".st-key-key-controls").get_by_text("switches the")).to_be_visible()
    settle(page)
    assert_the_slide_fits(page)


def test_a_slides_smaller_controls_still_follow_the_pointer(visit):
    page = visit("tour?present=1&slide=no-threshold")
    slider = widget(page, "batch-size:batch")
    start, box = slider.get_by_test_id("stSliderThumbValue").bounding_box(), slider.bounding_box()
    page.mouse.move(start["x"] + start["width"] / 2, start["y"] + start["height"] + 5)
    page.mouse.down()
    page.mouse.move(box["x"], start["y"], steps=4)
    page.mouse.up()
    page.wait_for_url("**&batch=1&*")


def test_page_down_moves_the_slide_after_its_controls_are_used(visit):
    page, last_used = visit("tour?present=1"), set()
    for index, slide in enumerate(SLIDES):
        if slide.question:
            expect(page.get_by_text(slide.question)).to_be_visible()
            page.keyboard.press("PageDown")
        expect(page.get_by_text(slide.caption)).to_be_visible()
        settle(page)
        if slide.follows:
            expect(page.locator(".ulp-follow > section:visible")).to_have_count(2)
            assert_the_slide_fits(page)
            page.locator(".ulp-follow input").focus()
        else:
            wait_for_new_chart(page)
            assert_the_slide_fits(page)
            assert page.evaluate(LARGEST_WORDS) == page.locator(".ulp-finding").text_content()
            last_used.add(use_the_controls(page, index))
        page.keyboard.press("PageUp" if slide is SLIDES[-1] else "PageDown")
    expect(page.get_by_text(SLIDES[-2].caption)).to_be_visible()
    assert last_used >= CONTROLS.keys() - {"stNumberInput"}


def test_the_arrows_work_after_a_switch_and_the_last_link_is_in_view(visit):
    page = visit(f"tour?present=1&slide={SLIDES[-3].name}")
    page.get_by_text("Apply the fix").click()
    for slide in SLIDES[-2:]:
        page.keyboard.press("ArrowRight")
        expect(page.get_by_text(slide.caption)).to_be_visible()
        settle(page)
    expect(page.get_by_role("link", name="Judge your own outputs")).to_be_in_viewport(ratio=1)


def test_a_visitor_can_load_a_recording(visit):
    page = visit("environment")
    upload = page.locator("input[type=file]")
    upload.set_input_files({"name": "cut.json", "mimeType": "application/json", "buffer": b"{"})
    expect(page.locator(FAILURES)).to_contain_text("recording")
    upload.set_input_files(SHIPPED_PATH)
    page.wait_for_url("**device=recording*")
    page.get_by_role("button", name="Forget the recording").click()
    page.wait_for_url("**device=h100*")
    again = {"name": "b.json", "mimeType": "application/json", "buffer": SHIPPED_PATH.read_bytes()}
    upload.set_input_files(again)
    page.wait_for_url("**device=recording*")
    page.get_by_role("link", name="Home").click()
    assert wait_for_new_chart(page)
    assert query(page)["device"] == "recording"
    expect(visit("?device=recording").get_by_text("Using the emulated")).to_be_visible()


def test_a_phone_keeps_a_tables_words_whole(visit):
    page = visit("mantissa")
    unfold(page, "In figures")
    page.set_viewport_size({"width": 390, "height": 844})
    lines = """cell => {
        const text = document.createRange();
        text.selectNodeContents(cell);
        return new Set([...text.getClientRects()].map(box => box.top)).size;
    }"""
    for word in ("Format", "0.10009765625"):
        assert page.locator("th, td", has_text=word).first.evaluate(lines) == 1
    main = page.get_by_test_id("stMain")
    assert main.evaluate("main => main.scrollWidth <= main.clientWidth")
