"""A team's talk on a real server, and exported files with the network off."""

import re
import subprocess

import pytest

from tests.browser.controls import downloaded, unfold, wait_for_new_chart
from tests.browser.harness import ROOT, ULPSCOPE, serving, settle
from ulpscope.devices.catalog import open_device
from ulpscope.steps import finish
from ulpscope.talks.slides import built_in

expect = pytest.importorskip("playwright.sync_api").expect
pytest.importorskip("vl_convert")
pytestmark = pytest.mark.browser

MARKUP = "</script><!--<img src=x onerror=hacked=1> **b** [a](b) $x$ :red[c] &amp; `d`"
NAME = "<img src=x onerror=hacked=1>*net*"
MODELS = f"""
import runpy
globals()[{NAME!r}] = runpy.run_path({str(ROOT / "tests/data/team.py")!r})["classifier"]
"""
TALK = f"""
title = '{MARKUP}'

[[slides]]
link = '/your_model?model={NAME.replace("=", "%3D")}&batch=2'
title = '{MARKUP}'
caption = '{MARKUP}'
question = '{MARKUP}'
choices = ['No', '{MARKUP}']
notes = '{MARKUP}'
control = 'batch'

[[slides]]
link = '/your_model'
follows = 'sum'
"""
SHOWN = "main:not([inert])"
# Whatever stands outside the window, or under the line of notes at its bottom.
CLIPPED = """page => [...page.querySelectorAll('p, a, h1, code, svg, section, svg text')]
    .filter(part => {
        const box = part.getBoundingClientRect();
        return box.width && (box.left < 0 || box.right > innerWidth || box.bottom > 700);
    }).map(part => part.textContent)"""


@pytest.fixture(scope="module")
def team(browser, tmp_path_factory):
    folder = tmp_path_factory.mktemp("private")
    (folder / "team.py").write_text(MODELS)
    (folder / "talk.toml").write_text(TALK)
    options = ("--models", str(folder / "team.py"), "--talk", str(folder / "talk.toml"))
    with serving((*ULPSCOPE, "app", *options)) as started:
        yield started


@pytest.fixture(scope="module")
def team_file(team, visitor, tmp_path_factory):
    """From the Tour page, while another visitor uses the server."""
    file = tmp_path_factory.mktemp("download") / "talk.html"
    with visitor.new_page() as page, visitor.new_page() as other:
        page.goto(f"{team.url}/tour")
        unfold(page, "Download this talk")
        expect(page.get_by_text("model's own weights")).to_be_visible()
        expect(page.get_by_role("progressbar")).to_be_visible()
        other.goto(f"{team.url}/mantissa")
        assert wait_for_new_chart(other)
        expect(page.get_by_role("button", name="talk.html")).to_be_visible(timeout=300_000)
        file.write_bytes(downloaded(page, "talk.html"))
    return file


@pytest.fixture(scope="module")
def tour_file(browser, tmp_path_factory):
    file = tmp_path_factory.mktemp("export") / "tour.html"
    subprocess.run([*ULPSCOPE, "export", "--device", "h100", file], check=True)
    return file


@pytest.fixture
def open_file(browser):
    """With the network off. The test fails on a script's error, or on any request."""
    contexts, faults = [], []

    def open_one(file, **options):
        options = {"viewport": {"width": 1280, "height": 720}, "offline": True} | options
        contexts.append(browser.new_context(**options))
        page = contexts[-1].new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda r: r.url.startswith(("file:", "data:")) or faults.append(r.url))
        page.goto(file.as_uri())
        return page, page.locator(SHOWN)

    yield open_one
    for context in contexts:
        context.close()
    assert faults == []


def press(page, key):
    """Press a key that leads to another state of an exported talk, and wait for that state."""
    old = page.wait_for_selector(SHOWN)
    page.keyboard.press(key)
    page.wait_for_function("old => old.inert", arg=old)


def assert_markup_is_text(page, shown):
    expect(shown.locator(".ulp-prediction")).to_have_text(MARKUP)
    assert MARKUP in page.title()
    choice = shown.locator(".st-key-tour-choice-2").inner_text()
    page.keyboard.press("2")
    expect(shown.locator(".ulp-caption")).to_have_text(f"You chose “{MARKUP}”. {MARKUP}")
    for text in (choice, shown.locator("h1").inner_text()):
        assert MARKUP in text.replace("\u2060", "")
    expect(shown.locator(".ulp-key")).to_contain_text(NAME)
    expect(shown.locator(".ulp-notes")).to_be_visible()
    page.keyboard.press("n")
    expect(shown.locator(".ulp-notes[open]")).to_contain_text(MARKUP)
    assert page.evaluate("window.hacked") is None
    return shown.locator(".ulp-finding").text_content()


def test_a_teams_talk_is_the_same_in_the_app_and_in_its_file(team, team_file, visit, open_file):
    app = visit("tour?present=1", on=team)
    page, shown = open_file(team_file)
    finding = assert_markup_is_text(app, app.get_by_test_id("stMain"))
    assert assert_markup_is_text(page, shown) == finding
    assert shown.evaluate(CLIPPED) == []
    app.keyboard.press("f")
    expect(app.locator(".ulp-finding")).not_to_have_text(finding)
    settle(app)
    press(page, "f")
    expect(shown.locator(".ulp-finding")).to_have_text(app.locator(".ulp-finding").text_content())
    press(page, "c")
    page.reload()
    expect(shown.locator("[aria-current=true]")).to_have_text("16")
    expect(shown.get_by_role("switch")).to_be_checked()

    press(page, "PageDown")
    reading = shown.locator(".reading:visible")
    last = reading.inner_text()
    page.keyboard.press("p")
    expect(reading).not_to_have_text(last, use_inner_text=True)
    assert shown.evaluate(CLIPPED) == []


def test_the_file_holds_no_path_and_no_weights(team_file, tmp_path_factory):
    text = team_file.read_text("utf-8")
    for private in (tmp_path_factory.getbasetemp(), ROOT, "team.py", "talk.toml", "site-packages"):
        assert str(private) not in text
    # The model has 200,000 weights. That many numbers could not fit in the slides' data.
    assert len(re.search(r'id="talk">(.*?)</script>', text)[1]) < 200_000


def test_a_key_works_before_the_script_that_counts_presses_has_loaded(new_tab, server):
    page = new_tab("about:blank")
    page.add_init_script("""
        const listen = addEventListener;
        addEventListener = (kind, handler, options) => {
            if (!(kind === "click" && options?.signal)) listen(kind, handler, options);
        };
    """)
    page.goto(f"{server.url}/tour")
    page.get_by_role("button", name="Reveal").wait_for()
    page.locator(".ulp-prediction").wait_for()
    page.keyboard.press("PageDown")
    expect(page.locator(".ulp-finding")).to_be_visible()


def test_the_exported_tour_is_given_by_keyboard(tour_file, open_file):
    assert tour_file.stat().st_size < 5_000_000
    page, shown = open_file(tour_file, color_scheme="dark")
    slides, device = built_in().slides, open_device("h100")
    for slide in slides:
        if slide.question:
            expect(shown.locator(".ulp-prediction")).to_have_text(slide.question)
            expect(page.locator(".ulp-finding:visible, main .ulp-notes:visible")).to_have_count(0)
            press(page, "ArrowRight")
        expect(shown.locator(".ulp-caption")).to_have_text(slide.caption)
        expect(shown.locator(".badge")).to_be_visible()
        if slide.follows:
            expect(shown.locator(".ulp-follow > section:visible")).to_have_count(2)
        else:
            result = finish(slide.view().scenario.experiment(slide.params(), device))
            expect(shown.locator(".ulp-finding")).to_have_text(result.finding)
            for chart in shown.locator("[data-chart]").all():
                expect(chart.locator(".role-mark > *").first).to_be_attached()
        assert shown.evaluate(CLIPPED) == [], slide.name
        press(page, "PageUp" if slide is slides[-1] else "PageDown")
    expect(shown.locator(".ulp-caption")).to_have_text(slides[-2].caption)
    page.evaluate("""() => {
        for (let press = 0; press < 3; press++)
            document.body.dispatchEvent(new KeyboardEvent("keydown", { key: "PageUp" }));
    }""")
    expect(shown.locator(".ulp-caption")).to_have_text(slides[-5].caption)
    expect(shown.locator("h1")).to_have_css("color", "rgb(255, 255, 255)")


def test_the_exported_tour_has_tooltips_fits_a_phone_and_prints(tour_file, open_file):
    page, shown = open_file(tour_file, viewport={"width": 390, "height": 800})
    page.goto(f"{tour_file.as_uri()}#slide=fuzzed-conv")
    shown.locator(".role-mark.mark-symbol path").first.hover(force=True)
    expect(page.locator("#vg-tooltip-element")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    page.set_viewport_size({"width": 1280, "height": 720})
    page.goto(f"{tour_file.as_uri()}#slide=no-threshold")  # its other states are still being built
    printed = page.pdf(prefer_css_page_size=True)
    assert len(re.findall(rb"/Type /Page\b", printed)) == len(built_in().slides)
