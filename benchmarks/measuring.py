"""Timing and memory, for the benchmarks that need no browser."""

import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil


def median_seconds(function, repeats):
    function()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def alternating_medians(functions, repeats):
    """Taking turns, so that a machine that changes speed favours none of them."""
    rounds = [[median_seconds(function, 1) for function in functions] for _ in range(repeats)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def extra_bytes(prepare, *arguments):
    """How far `prepare(*arguments)()` raises a fresh process's resident memory. Linux only."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as apart:
        return apart.submit(_extra_bytes, prepare, arguments).result()


def _extra_bytes(prepare, arguments):
    function = prepare(*arguments)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = psutil.Process().memory_info().rss
    function()
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0]) - before


class Table:
    """Markdown rows, and whether every target was met."""

    def __init__(self):
        self.all_met = True
        print("| Measure | Result | Target |\n|---|---|---|")

    def row(self, measure, result, target="", met=True):
        self.all_met &= met
        print(f"| {measure} | {result} | {target}{'' if met else ': MISSED'} |", flush=True)
