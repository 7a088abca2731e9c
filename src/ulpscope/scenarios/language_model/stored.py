"""The runs that ship with the page, so that it opens with no model. `store.py` makes them."""

from functools import cache
from pathlib import Path

import msgspec

from ulpscope.scenarios.language_model.params import Params, Run, two_runs
from ulpscope.scenarios.language_model.records import Comparison, Cost
from ulpscope.storage import StoredFormat

FOLDER = Path(__file__).parent / "runs"
COMMAND = "python -m ulpscope.scenarios.language_model.store"
RUNS_FORMAT = StoredFormat("generations", 1, f"{COMMAND} runs")
COST_FORMAT = StoredFormat("generation-cost", 1, f"{COMMAND} cost")


class StoredRun(msgspec.Struct, frozen=True):
    runs: tuple[Run, Run]
    comparison: Comparison


class _Runs(msgspec.Struct):
    comparisons: list[StoredRun]


def stored_comparison(params: Params) -> Comparison | None:
    """The CPU's run stands in for one that the emulated H100 lacks."""
    runs = two_runs(params)
    return _load(params.stored).get(runs) or _load("cpu").get(runs)


@cache
def stored_costs() -> list[Cost]:
    return [COST_FORMAT.parse(path.read_bytes(), Cost) for path in sorted(FOLDER.glob("cost-*"))]


@cache
def _load(name: str) -> dict[tuple[Run, Run], Comparison]:
    found = RUNS_FORMAT.parse((FOLDER / f"runs-{name}.json").read_bytes(), _Runs)
    return {each.runs: each.comparison for each in found.comparisons}
