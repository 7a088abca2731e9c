"""The exported tour against a bare Streamlit page, in Chromium.

Run `python -m benchmarks.talk` from the clone's root, or give it a tour that is exported already.
The clock runs in the browser, and stops at the frame after the new slide's charts are drawn. The
file is opened with the network off, and the bare page's server is already running. It exits with
1 if the file has 5 MB or more, or if a median is not under the bare page's.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import chain
from pathlib import Path

from benchmarks.pages import BARE, WINDOW, time_changes
from tests.browser.harness import MARKS, ULPSCOPE, chromium, serving

MOST_BYTES = 5_000_000
SHOWN = "main:not([inert])"
PAUSE_MILLISECONDS = 1000  # as in the benchmark of the pages, and far shorter than a speaker's

_CLOCK = f"""
addEventListener("keydown", (event) => (window.pressed = event.timeStamp), true);
addEventListener("hashchange", () => (window.answered = new Promise((stop) => {{
    requestAnimationFrame(async () => {{
        await Promise.all(document.querySelector("{SHOWN}").charts);
        requestAnimationFrame(() => stop((performance.now() - pressed) / 1000));
    }});
}})));
"""


def time_opening(browser, url, selector):
    """In a new profile, so that nothing is cached."""
    with browser.new_context(viewport=WINDOW, offline=url.startswith("file:")) as context:
        page = context.new_page()
        started = time.perf_counter()
        page.goto(url, wait_until="commit")
        page.wait_for_selector(selector, state="attached")
        return time.perf_counter() - started


def time_keys(browser, url, pause):
    """On each slide, the control and the fix where it has them, and then the next slide."""
    keys = {
        "c": "nav a",
        "f": ".st-key-fix a",
        "PageDown": ".st-key-tour-next [aria-disabled=false]",
    }
    times = {key: [] for key in keys}
    with browser.new_context(viewport=WINDOW, offline=True) as context:
        page = context.new_page()
        page.add_init_script(_CLOCK)
        page.goto(url)
        page.wait_for_selector(SHOWN)
        while page.locator(f"{SHOWN} {keys['PageDown']}").count():
            for key, part in keys.items():
                if page.locator(f"{SHOWN} {part}").count():
                    page.wait_for_timeout(pause)
                    page.evaluate("window.answered = null")
                    page.keyboard.press(key)
                    times[key].append(page.wait_for_function("answered").json_value())
    return times


def compare(browser, file):
    """Each row's name, its times, and the bare page's that it must beat, if any."""
    url, chart = file.resolve().as_uri(), f"{SHOWN} .role-mark > *"
    with serving(BARE) as server:
        time_opening(browser, server.url, MARKS)  # the server's first run loads its libraries
        bare_change = time_changes(browser, server.url, "bare:seed", 5)
        openings = [
            (
                time_opening(browser, server.url, MARKS),
                time_opening(browser, url, f"{SHOWN} h1"),
                time_opening(browser, f"{url}#slide=no-threshold", chart),
            )
            for _ in range(5)
        ]
        paced, hurried = time_keys(browser, url, PAUSE_MILLISECONDS), time_keys(browser, url, 0)
        bare_change += time_changes(browser, server.url, "bare:seed", 5)
    bare_opening, first, charted = zip(*openings, strict=True)
    bare_change = [reading["chart"] for reading in bare_change]
    yield "A bare page: opening", bare_opening, None
    yield "The file: opening its first slide", first, bare_opening
    yield "The file: opening at a slide with two charts", charted, bare_opening
    yield "A bare page: a control", bare_change, None
    yield "The file: a control", paced["c"], bare_change
    yield "The file: the fix", paced["f"], bare_change
    yield "The file: the next slide", paced["PageDown"], bare_change
    yield "The file: any key, with no pause before it", [*chain(*hurried.values())], None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path)
    file = parser.parse_args().file
    with tempfile.TemporaryDirectory() as folder:
        if file is None:
            file, started = Path(folder, "tour.html"), time.perf_counter()
            subprocess.run([*ULPSCOPE, "export", "--device", "h100", file], check=True)
            print(f"The export took {time.perf_counter() - started:.0f} s.")
        all_met = file.stat().st_size < MOST_BYTES
        print(f"The file has {file.stat().st_size / 1e6:.1f} MB.\n")
        print("| What | Median | Slowest |\n|---|---|---|")
        with chromium() as browser:
            for name, times, bare in compare(browser, file):
                median = statistics.median(times)
                is_met = bare is None or median < statistics.median(bare)
                all_met &= is_met
                verdict = "" if is_met else ": MISSED"
                print(f"| {name} | {median:.3f} s{verdict} | {max(times):.3f} s |")
    sys.exit(not all_met)


if __name__ == "__main__":
    main()
