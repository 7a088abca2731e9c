"""The speed of `explain` on real GPU calls, of `compare` on large tensors, and of reading CSV.

Run `python -m benchmarks.analysis` from the clone's root. It exits 1 if a target is missed.
"""

import io
import statistics
import sys
from functools import partial

import numpy as np
import pandas as pd

import ulpscope
from benchmarks.measuring import Table, alternating_medians, extra_bytes, median_seconds
from tests.analysis.explain.captured import CASES, arguments_of
from ulpscope.analysis.sides import as_side
from ulpscope.arithmetic.formats import TF32, round_to
from ulpscope.readers import open_bytes
from ulpscope.scenarios.diagnose.judged import judge_sides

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


def judging_for_the_page(kind):
    sides = [as_side(each, "a side") for each in comparing(ELEMENTS, kind).args]
    return partial(judge_sides, sides)


# For each file: its size in bytes, its number of columns, and how pandas writes and reads it.
TABLES = {
    "16 MB, 100 columns": (16_000_000, 100, {}),
    "16 MB, semicolons and decimal commas": (16_000_000, 100, {"sep": ";", "decimal": ","}),
    "7.5 MB, one column": (7_500_000, 1, {}),
}


def csv_bytes(name):
    size, columns, style = TABLES[name]
    values = np.random.default_rng(0).standard_normal((50_000 // columns, columns), np.float32)
    frame = pd.DataFrame(values).add_prefix("y")
    header, _, rows = frame.to_csv(index=False, **style).encode().partition(b"\n")
    data = (header + b"\n" + rows * (size // len(rows) + 1))[:size]
    return data[: data.rindex(b"\n") + 1]


def reading(name):
    data = csv_bytes(name)
    open_bytes(b"0.5,1.5", name).read()
    return lambda: open_bytes(data, name).read()


def reading_with_pandas(name):
    data = csv_bytes(name)
    return lambda: pd.read_csv(io.BytesIO(data), **TABLES[name][2])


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
    for kind in ("a bug", "with a reference"):
        each = extra_bytes(judging_for_the_page, kind) / ELEMENTS
        name = f"`compare` and the page's charts, extra memory: {kind}"
        table.row(name, f"{each:.0f} bytes an element", "at most 40", each <= 40)

    for name in TABLES:
        ours, theirs = alternating_medians([reading(name), reading_with_pandas(name)], 9)
        megabytes = extra_bytes(reading, name) / 1e6
        result = f"{ours:.2f} s and {megabytes:.0f} MB: {ours / theirs:.1f} times pandas' time"
        table.row(f"Reading CSV: {name}", result, "within 3 times", ours < 3 * theirs)
    return int(not table.all_met)


if __name__ == "__main__":
    sys.exit(main())
