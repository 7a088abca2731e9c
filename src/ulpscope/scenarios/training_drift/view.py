"""The Training drift page."""

from dataclasses import replace

import streamlit as st

from ulpscope.lab import Fix, Result
from ulpscope.scenarios.training_drift import FIX, SCENARIO, Params, charts
from ulpscope.text import number
from ulpscope.ui.charts.theme import Chart
from ulpscope.ui.parts import show_finding
from ulpscope.ui.view import Figure, Page, Section, View


def _main_charts(result: Result, params: Params) -> tuple[Chart, Chart]:
    return charts.distance_by_seed(result, params.epochs), charts.printed_errors(
        result, params.epochs
    )


def _figures(result: Result, _: Params) -> list[Figure]:
    def shown(metric: str, digits: int = 2) -> str:
        value = result.metrics[metric]
        return "not finite" if value is None else number(value, digits)

    errors = f"{shown('first_printed_error', 4)} and {shown('second_printed_error', 4)}"
    return [
        Figure("distance before training", shown("initial_distance")),
        Figure("latest distance", shown("final_distance")),
        Figure("each run's error against the target", errors),
    ]


def _show_seeds(page: Page[Params]) -> None:
    page.text(
        "The first chart follows both twins' loss for one seed. In the second, each row joins one "
        "seed's twins: if the rows differ as much as the twins do, the seed matters as much."
    )
    losses = charts.losses(page.result, page.params.epochs)
    page.charts([losses, charts.spread_over_seeds(page.result)], "losses", "seeds")
    has_one_seed = page.result.tables["distances"].seed.nunique() == 1
    if has_one_seed and st.button("Train three seeds to see the spread"):
        page.set(seeds=3)


def _show_solutions(page: Page[Params]) -> None:
    page.text(
        f"The function u(x, y) that each twin had learnt at the end, for seed {page.params.seed}, "
        "and the second minus the first."
    )
    page.charts(charts.solutions(page.result), "solutions")


def _show_all_twins(page: Page[Params]) -> None:
    if result := page.detail("all-twins", Params()):
        show_finding(page, result)
        if result.tables:
            page.chart(charts.distance_by_twin(result), "all-twins", result.provenance)


def _fix(params: Params) -> Fix:
    """The other twins already draw their weights on the CPU, so they get no switch."""
    if params.twin in ("init-on-device", "same-weights"):
        return FIX
    cost = f"This fixes the user's script, and the twins above already use it. {FIX.cost}"
    return replace(FIX, values={}, cost=cost)


VIEW = View(
    SCENARIO,
    chart=_main_charts,
    controls=("twin", "epochs", "live"),
    figures=_figures,
    fix=_fix,
    sections=(
        Section("The device or the seed?", _show_seeds),
        Section("What the twins learnt", _show_solutions),
        Section("All six pairs side by side", _show_all_twins),
    ),
)
