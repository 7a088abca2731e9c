"""The page "Your model", through a real server on loopback.

Run `python -m benchmarks.your_model [speed|pages]` from the clone's root. It exits 1 on a miss.

speed: the page's time, in plain forward passes of the same model, and what it costs other visitors.
pages: opens each of three architectures, and prints what the page says. Try `--device cuda`.
"""

import argparse
import html
import re
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count

import torch

from benchmarks import models
from benchmarks.load import MOST_SLOWDOWN, visit
from benchmarks.measuring import Table, median_seconds
from benchmarks.visitor import Visitor
from tests.browser.harness import serving
from ulpscope.registry import load_scenario

MOST_FOR_FIRST_CHART, MOST_FOR_PAGE, MOST_FOR_TEN_TIMES = 12, 60, 12
COPIES = (1, 2, 3, 4, 5)  # copy 0 warms the server up


def opened(server, **query):
    """The visitor, and the seconds to the first chart and to the page's end."""
    with Visitor(server, "your_model", query) as visitor:
        started = time.monotonic()
        visitor.run(600)
    return visitor, visitor.first_chart_at - started, time.monotonic() - started


def seconds(server, **query):
    visitor, *times = opened(server, **query)
    assert not visitor.errors, visitor.errors
    return times


def speed(server, table):
    for batch in (1, 4, 16):
        model, x = models.resnet18(batch)
        seconds(server, model="resnet18", batch=batch)
        ratios = []
        for copy in COPIES:
            with torch.no_grad():
                plain = median_seconds(partial(model, x), 5)
            building = median_seconds(partial(models.resnet18, batch), 1)  # the user's own time
            times = seconds(server, model="resnet18", batch=batch, copy=copy)
            ratios.append([plain, *((each - building) / plain for each in times)])
        plain, *passes = map(statistics.median, zip(*ratios, strict=True))
        limits = {"first chart": MOST_FOR_FIRST_CHART, "whole page": MOST_FOR_PAGE}
        for (part, most), found in zip(limits.items(), passes, strict=True):
            result = f"{found:.1f} passes of {plain:.3f} s"
            table.row(f"ResNet-18, batch {batch}: {part}", result, most, found <= most)

    seconds(server, model="stack")
    few, many = (
        statistics.median(seconds(server, model="stack", layers=n, copy=x)[1] for x in COPIES[:3])
        for n in (100, 1000)
    )
    ratio, most = many / few, MOST_FOR_TEN_TIMES
    table.row("1,000 layers over 100", f"{ratio:.1f}× {few:.2f} s", f"{most}×", ratio <= most)

    other, seeds = load_scenario("linear-vs-conv"), count(1)

    def ordinary_page():
        time.sleep(0.1)  # as a person would
        return visit(server, other, other.params(seed=next(seeds))).seconds

    alone = statistics.median([ordinary_page() for _ in range(12)][4:])
    with ThreadPoolExecutor(1) as pool:
        asking, times = pool.submit(seconds, server, model="resnet18", batch=16, copy=6), []
        while not asking.done():
            times.append(ordinary_page())
    ratio = statistics.median(times) / alone
    result = f"{ratio:.1f}× {alone:.2f} s (slowest {max(times):.2f} s)"
    table.row("Another visitor meanwhile", result, f"{MOST_SLOWDOWN}×", ratio <= MOST_SLOWDOWN)


def pages(server, table):
    for name in ("resnet50", "minilm", "distilgpt2"):
        visitor, first, whole = opened(server, model=name)
        result = " ".join([f"{first:.1f} s, then {whole:.1f} s in all", *visitor.errors])
        table.row(name, result, "no error", not visitor.errors)
        for _, element in sorted(visitor.elements.items()):
            if re.match('<p class="ulp-(finding|plain)|<div class="ulp-scrolls', element.html.body):
                text = re.sub("<[^>]*>", " ", element.html.body.replace("</tr>", "\n"))
                print(html.unescape(text), file=sys.stderr)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=("speed", "pages"), default="speed")
    parser.add_argument("--device", default="h100")
    parser.add_argument("--models", default=models.__file__, help="for pages: examples/team.py")
    arguments = parser.parse_args()
    table = Table()
    settings = {"ULPSCOPE_DEVICE": arguments.device, "ULPSCOPE_MODELS": arguments.models}
    with serving(env=settings) as server:
        {"speed": speed, "pages": pages}[arguments.part](server, table)
    return int(not table.all_met)


if __name__ == "__main__":
    sys.exit(main())
