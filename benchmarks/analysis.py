"""The speed of `explain` on real GPU calls, and of `compare` on large tensors.

Run `python -m benchmarks.analysis` from the clone's root. It exits 1 if a target is missed.
"""

import statistics
import sys
from functools import partial

import numpy as np

import ulpscope
from benchmarks.measuring import Table, extra_bytes, median_seconds
from tests.analysis.explain.captured import CASES, arguments_of
from ulpscope.arithmetic.formats import TF32, round_to

ELEMENTS = 10**7


def comparing(elements, kind):
    exact = np.random.default_rng(0).standard_normal((elements // 1000, 1000))
    a = exact.astype(np.float32)
    b = round_to(a, TF32)
    if kind == "a bug":
        b[:, -1] = 0
    sides = (a, b, exact) if kind == "with a reference" else (a, b)
    ulpscope.compare(*(each[:10] for each in sides))
    return partial(ulpscope.compare, *sides)


def main():
    table = Table()
    searches = [partial(ulpscope.explain, **arguments_of(case)) for case in CASES]
    exact = sum(search().exact for search in searches)
    met = exact >= 0.95 * len(CASES)
    table.row("`explain`: captured calls exact", f"{exact} of {len(CASES)}", "at least 95%", met)
    times = [median_seconds(search, 1) for search in searches]
    median = statistics.median(times)
    result = f"{median * 1e3:.1f} ms (slowest {max(times):.2f} s)"
    table.row("`explain`: median search", result, "under 0.2 s", median < 0.2)

    for kind in ("rounding", "a bug", "with a reference"):
        seconds = median_seconds(comparing(ELEMENTS, kind), 3)
        table.row(f"`compare`, 10⁷ elements: {kind}", f"{seconds:.2f} s", "under 3 s", seconds < 3)
    half, whole = (extra_bytes(comparing, n, "rounding") / n for n in (ELEMENTS // 2, ELEMENTS))
    result = f"{half:.0f} and {whole:.0f} bytes an element"
    name = "`compare`: extra memory at 5×10⁶ and 10⁷"
    table.row(name, result, "in proportion", whole < 1.25 * half)
    return int(not table.all_met)


if __name__ == "__main__":
    sys.exit(main())
