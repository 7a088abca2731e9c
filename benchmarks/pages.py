"""From a changed control to the new chart, and from a cold start to the first, in Chromium.

Run `python -m benchmarks.pages` from the clone's root. Every value typed is new, so no result
comes from the cache. The clock runs in the browser, from the key press to the frame after the
main chart's last change. It exits with 1 if a page's median is over the target, which is a
multiple of a bare page's in the same run. `--changes 0 --starts 3` times cold starts instead:
to the first chart, and to the whole first screen, which on Home has four pictures.
"""

import argparse
import statistics
import sys
import tempfile
import time

from tests.browser.controls import DRAWN, TYPED, box_of, wait_for_new_chart
from tests.browser.harness import (
    APP,
    MARKS,
    ROOT,
    STREAMLIT_RUN,
    ULPSCOPE,
    chromium,
    serving,
    settle,
)
from ulpscope.talks.slides import built_in

SLIDES = built_in().slides
MOST_TIMES_BARE = 4
BARE = (*STREAMLIT_RUN, str(ROOT / "benchmarks/bare_page.py"))
WINDOW = {"width": 1280, "height": 720}
# A long job is held to the target for its first progress. Its whole time is shown beside that.
WHOLE_FUZZ = "fuzzed_conv, all 100 trials"
TRAINING = "training_drift?live=true"

_START_CLOCK = f"""box => {{
    box.focus({{preventScroll: true}});
    box.select?.();
    window.observer?.disconnect();
    const clock = window.clock = {{}};
    let drawn = ({DRAWN})();
    const stamp = name => requestAnimationFrame(() => {{
        const seconds = (performance.now() - clock.pressed) / 1000;
        clock.first ??= seconds;
        clock[name] = seconds;
    }});
    box.addEventListener('keydown', event => {{
        if (event.key === 'Enter') clock.pressed ??= event.timeStamp;
    }}, {{capture: true}});
    window.observer = new MutationObserver(changes => {{
        if (!clock.pressed) return;
        if (changes.some(change => change.target.closest?.('.st-key-main-chart'))) {{
            const now = ({DRAWN})();
            if (now && now !== drawn) {{ drawn = now; stamp('chart'); }}
        }}
        if (document.querySelector('.st-key-status [role=progressbar]')) stamp('progress');
    }});
    window.observer.observe(document.body, {{subtree: true, childList: true, attributes: true}});
}}"""


def time_enter(page, *, to_the_end=True):
    """Press Enter on the control that holds the clock, and read it once the page has answered."""
    page.keyboard.press("Enter")
    page.wait_for_function(f"clock.{'chart' if to_the_end else 'first'}", polling=200)
    if to_the_end:
        settle(page)
        page.wait_for_timeout(250)
    return page.evaluate("clock")


def time_changes(browser, url, key, changes, *, to_the_end=True):
    """The clock's readings for each change but the first, which may load code."""
    readings = []
    with browser.new_context(viewport=WINDOW) as context:
        context.set_default_timeout(180_000)
        page = context.new_page()
        page.goto(url)
        wait_for_new_chart(page)
        for value in range(101, 102 + changes):
            if to_the_end:
                settle(page)
            else:
                page.locator("[class*=st-key-stop-] button").click()
                page.get_by_text("Stopped at").wait_for()
            box_of(page, key).evaluate(_START_CLOCK)
            page.keyboard.type(str(value))
            page.evaluate("scrollTo(0, 0); document.querySelector('h1').scrollIntoView(false)")
            page.wait_for_timeout(400)
            readings.append(time_enter(page, to_the_end=to_the_end))
    return readings[1:]


def time_examples(browser, url):
    """The Diagnose page opens with no box to type in. Each example is new on each device."""
    readings = []
    with browser.new_context(viewport=WINDOW) as context:
        page = context.new_page()
        for device in ("h100", "b200"):
            page.goto(f"{url}?device={device}")
            for label in ("TF32 off", "A planted bug", "An overflow"):
                settle(page)
                page.wait_for_timeout(600)
                page.locator("button", has_text=label).evaluate(_START_CLOCK)
                readings.append(time_enter(page))
    return readings


def time_tour(browser, url):
    """Each step that ends on a chart, after a pause far shorter than a speaker's."""
    readings = []
    with browser.new_context(viewport=WINDOW) as context:
        page = context.new_page()
        page.goto(url)
        forward = page.locator(".st-key-tour-next button:visible")
        for number, slide in enumerate(SLIDES):
            if number and slide.question:
                forward.click()
                page.get_by_text("What do you predict?").wait_for()
            settle(page)
            page.wait_for_timeout(1000)
            if slide.follows:  # it has no main chart
                forward.click()
                page.get_by_text(slide.caption).wait_for()
                continue
            forward.evaluate(_START_CLOCK)
            readings.append(time_enter(page))
    return readings


def time_pages(browser, changes, only):
    """Each row's name, its readings, and which of their times counts."""
    with serving() as server:
        for path, key in TYPED.items():
            if not only or path in only:
                readings = time_changes(browser, f"{server.url}/{path}", key, changes)
                if path == "fuzzed_conv":
                    yield f"{path}, first progress", readings, "first"
                    path = WHOLE_FUZZ
                elif path == "home":  # its four pictures have no controls: see the cold starts
                    path = "home, one output up close"
                yield path, readings, "chart"
        if not only or "diagnose" in only:
            yield "diagnose", time_examples(browser, f"{server.url}/diagnose"), "chart"
        if not only or "tour" in only:
            yield "tour, each step", time_tour(browser, f"{server.url}/tour"), "chart"
        if not only or "training_drift" in only:
            url, key = f"{server.url}/{TRAINING}", "training-drift:seed"
            readings = time_changes(browser, url, key, changes, to_the_end=False)
            yield "training_drift, first progress", readings, "first"


def compare_with_bare(browser, changes, only):
    """Print the table, and say whether every page met the target."""
    with serving(BARE) as server:
        # Before and after, so that a machine that changes speed does not favour either side.
        bare = time_changes(browser, server.url, "bare:seed", changes)
        rows = list(time_pages(browser, changes, only))
        bare += time_changes(browser, server.url, "bare:seed", changes)
    unit, all_met = statistics.median(reading["chart"] for reading in bare), True
    print(f"| Page | Median | Slowest | Times the bare page (at most {MOST_TIMES_BARE}) |")
    print("|---|---|---|---|")
    for name, readings, part in [("a bare page", bare, "chart"), *rows]:
        times = [reading[part] for reading in readings]
        median = statistics.median(times)
        is_met = median <= MOST_TIMES_BARE * unit
        all_met &= is_met or name == WHOLE_FUZZ
        ratio = f"{median / unit:.1f}{'' if is_met else ': MISSED'}"
        print(f"| {name} | {median:.2f} s | {max(times):.2f} s | {ratio} |")
    return all_met


def cold_start(browser, command, env=None):
    """The seconds until the first chart is drawn, and until each of Home's cards has its own."""
    with browser.new_context(viewport=WINDOW) as context:
        context.set_default_timeout(180_000)
        page = context.new_page()
        started = time.perf_counter()
        with serving(command, env=env) as server:
            page.goto(server.url)
            page.wait_for_selector(MARKS, state="attached")
            first = time.perf_counter() - started
            for card in page.locator('[class*="st-key-card-"]').all():
                card.locator(MARKS).first.wait_for(state="attached")
            return first, time.perf_counter() - started


def time_cold_starts(browser, starts):
    print(f"\n| From starting the server, median of {starts} | First chart | Whole first screen |")
    print("|---|---|---|")
    commands = {
        "a bare page": BARE,
        "`ulpscope`": ULPSCOPE,
        "`streamlit run app.py`": APP,
    }
    for name, command in commands.items():
        runs = [cold_start(browser, command) for _ in range(starts)]
        first, whole = map(statistics.median, zip(*runs, strict=True))
        print(f"| {name} | {first:.1f} s | {whole:.1f} s |", flush=True)
    with tempfile.TemporaryDirectory() as empty:
        first, whole = cold_start(browser, ULPSCOPE, {"NUMBA_CACHE_DIR": empty})
    name = "`ulpscope`, the very first time, which compiles (one run)"
    print(f"| {name} | {first:.1f} s | {whole:.1f} s |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pages", nargs="*", help="time only these, such as batch_size")
    parser.add_argument("--changes", type=int, default=5)
    parser.add_argument("--starts", type=int, default=0)
    arguments = parser.parse_args()
    with chromium() as browser:
        if arguments.starts:
            time_cold_starts(browser, arguments.starts)
        if arguments.changes and not compare_with_bare(browser, arguments.changes, arguments.pages):
            sys.exit(1)


if __name__ == "__main__":
    main()
