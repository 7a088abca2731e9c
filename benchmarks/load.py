"""Many visitors, and greedy ones, against a real server on loopback. Linux only.

Run `python -m benchmarks.load [crowd|greedy]` from the clone's root. It exits 1 on a missed target.

crowd: twenty visitors at once, one of them training. A fresh server then answers the same links
one at a time. No page may show an error or differ, and the server's memory must level off.

greedy: one visitor asks for the most that a page allows, while another opens ordinary pages.
"""

import argparse
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import psutil

from benchmarks.largest_requests import LIVE_GENERATION, largest_requests
from benchmarks.measuring import Table
from benchmarks.visitor import SERVER_SETTINGS, Visitor
from tests.browser.harness import serving
from tests.load.mix import VISITORS, requests
from ulpscope.lab.links import write_link
from ulpscope.registry import load_scenario, module_name
from ulpscope.scenarios.language_model.weights import DEFAULT_MEGABYTES

LEVEL_GROWTH = 0.05  # over the second half of the rounds
MOST_SLOWDOWN = 3
MOST_BYTES = 2 * 10**9


@dataclass(frozen=True)
class Visit:
    content: list  # the finding, and the data of every chart
    errors: list[str]
    seconds: float


def visit(server, scenario, params):
    # Presentation mode leaves out the timings, which never repeat.
    query, started = write_link(params) | {"present": "1"}, time.perf_counter()
    with Visitor(server, module_name(scenario.name), query) as visitor:
        visitor.run()
    is_whole = visitor.findings and visitor.chart_data
    errors = visitor.errors + [f"{scenario.name} lacks its finding or its chart"] * (not is_whole)
    return Visit(visitor.findings + visitor.chart_data, errors, time.perf_counter() - started)


def greedy(arguments):
    scenario, seeds, table = load_scenario("linear-vs-conv"), count(1), Table()

    def ordinary_page(server):
        seconds = visit(server, scenario, scenario.params(seed=next(seeds))).seconds
        time.sleep(0.1)  # as a person would, which lets the greedy run go on
        return seconds

    def times_alone(server):
        time.sleep(1)  # for a run that was left to end its turn
        return [ordinary_page(server) for _ in range(8)]

    env = {"ULPSCOPE_DEVICE": arguments.device, **SERVER_SETTINGS}
    with serving(env=env) as server, ThreadPoolExecutor(1) as other:
        times_alone(server)  # to warm up
        for label, ask in largest_requests():
            if arguments.only not in label:
                continue
            # Each request has its own yardstick, since a machine's speed drifts over minutes.
            alone = statistics.median(times_alone(server))
            Path(f"/proc/{server.pid}/clear_refs").write_text("5")  # forgets the peak so far
            asking = other.submit(ask, server, arguments.seconds)
            times = [ordinary_page(server)]
            while not asking.done():
                times.append(ordinary_page(server))
            status = Path(f"/proc/{server.pid}/status").read_text()
            peak = 1024 * int(status.partition("VmHWM:")[2].split()[0])
            if label == LIVE_GENERATION:
                peak -= DEFAULT_MEGABYTES * 10**6  # the target leaves out a loaded model
            # A run that outlasts `seconds` is left, as a visitor might leave it.
            errors = [] if isinstance(asking.exception(), TimeoutError) else asking.result().errors
            slowdown = statistics.median(times) / alone
            waits = f"{slowdown:.1f}× {alone:.2f} s (slowest {max(times):.2f} s)"
            result = f"{waits}, {peak / 10**9:.2f} GB"
            is_met = slowdown <= MOST_SLOWDOWN and peak < MOST_BYTES and not errors
            table.row(label, " ".join([result, *errors]), f"{MOST_SLOWDOWN}×, 2 GB", is_met)
    return int(not table.all_met)


def crowd(arguments):
    rounds = [list(requests(number, arguments.epochs)) for number in range(arguments.rounds)]
    env = {"ULPSCOPE_DEVICE": arguments.device}

    crowded, memory = [], []
    with serving(env=env) as server, ThreadPoolExecutor(VISITORS) as visitors:
        for asked in rounds:
            crowded += visitors.map(lambda request: visit(server, *request), asked)
            memory.append(psutil.Process(server.pid).memory_info().rss / 2**20)
    with serving(env=env) as server:
        solo = [visit(server, *request) for asked in rounds for request in asked]

    errors = [error for each in crowded + solo for error in each.errors]
    equal = sum(one.content == other.content for one, other in zip(crowded, solo, strict=True))
    growth = memory[-1] / memory[len(memory) // 2] - 1
    print(f"{len(rounds)} rounds of {VISITORS} visitors on {arguments.device}")
    print(f"Errors: {len(errors)}", *dict.fromkeys(errors), sep="\n  ")
    print(f"Equal to their solo run: {equal} of {len(solo)}")
    for name, visits in (("in the crowd", crowded), ("alone", solo)):
        print(
            f"Median time for a page {name}: {statistics.median(v.seconds for v in visits):.2f} s"
        )
    print(f"Memory after each round, in MiB: {' '.join(f'{each:.0f}' for each in memory)}")
    print(f"Growth over the second half: {growth:.1%}")
    return int(bool(errors) or equal < len(solo) or growth > LEVEL_GROWTH)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=["crowd", "greedy"], help="both, by default")
    parser.add_argument("--rounds", type=int, default=40, help="13 fill the cache")
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--seconds", type=float, default=10, help="to wait for a greedy run")
    parser.add_argument("--only", default="", help="the greedy requests with this in their label")
    parser.add_argument("--device", default="h100")
    arguments = parser.parse_args()
    parts = [part for part in (crowd, greedy) if arguments.part in (None, part.__name__)]
    return max([part(arguments) for part in parts])


if __name__ == "__main__":
    sys.exit(main())
