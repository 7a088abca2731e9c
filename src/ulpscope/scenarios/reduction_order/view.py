"""The reduction-order lesson's page."""

import streamlit as st

from ulpscope.lab import Fix
from ulpscope.lab.parameters import parameters_of
from ulpscope.scenarios.reduction_order import (
    LOOP_FIX,
    SCENARIO,
    TOLERANCE_FIX,
    Params,
    real,
    three,
)
from ulpscope.scenarios.reduction_order.charts import main_charts, orders_drawn
from ulpscope.scenarios.reduction_order.parameters import ORDERS, precision
from ulpscope.text import number
from ulpscope.ui import plain
from ulpscope.ui.charts.rulers import ruler_chart
from ulpscope.ui.view import Page, Section, View

_NEXT = {
    "three": ("tree", "Next: a dozen numbers, drawn"),
    "tree": ("many-numbers", "Next: thousands of numbers"),
    "many": ("stalled-total", "Next: a total that stalls"),
    "stall": ("real-sum", "Next: a real device's order"),
}


def _controls(params: Params) -> tuple[str, ...]:
    by_topic = {
        "three": ("a", "b", "c", "float64"),  # a switch of its own, unless it is the fix
        "tree": ("order", "terms", *{params.order} & {"lanes", "slices"}),
        "many": ("count", "data"),
        "stall": ("addend", "millions"),
        "real": ("operation", "length"),
    }
    if params.topic == "real" and params.operation == "matmul":
        return (*by_topic["real"], "matmul_tf32")
    return by_topic[params.topic]


def _hidden(params: Params) -> tuple[str, ...]:
    shared = ("data", "lanes", "slices", "seed")
    more = {"tree": shared, "many": (*shared, "shuffles")}.get(params.topic, ())
    return tuple(name for name in parameters_of(Params) if name not in ("topic", *more))


def _next_topic(page: Page[Params]) -> None:
    is_in_tour = "slide" in st.query_params  # which has its own way on
    if page.params.topic in _NEXT and not (page.presenting or is_in_tour):
        preset, label = _NEXT[page.params.topic]
        if st.button(label, icon=":material/arrow_forward:", type="tertiary"):
            page.set(**vars(SCENARIO.params(preset)))


def _up_close(page: Page[Params]) -> None:
    topic = page.params.topic
    if topic == "real":
        page.text(real.HOW_IT_IS_FOUND)
    elif topic == "many":
        page.text(
            "The orders, for a list whose places are 0 to 11. Each dot adds what is above it."
        )
        page.charts(orders_drawn(page.params), "orders")
    else:
        dtype = precision(page.params).__name__
        which = "the next addition" if topic == "stall" else "the addition that rounded most"
        if not page.result.tables["ruler"]["place"][0]:
            which = "an addition that fits"
        page.text(
            f"A {dtype} can only be one of the ticks below. Any other sum goes to the "
            f"nearest. Here is {which}."
        )
        page.chart(ruler_chart(page.result.tables["ruler"], "True sum", dtype), "ruler")


def _in_figures(page: Page[Params]) -> None:
    topic, tables, metrics = page.params.topic, page.result.tables, page.result.metrics
    if topic == "three":
        plain.table(tables["totals"].to_numpy().tolist(), ("Order", "Total"))
    elif topic == "tree":
        plain.table(
            [(order, total, number(error)) for order, total, error in tables["totals"].to_numpy()],
            ("Order", "Total", "Error"),
        )
        additions = tables["nodes"][page.params.terms :][["level", "text", "rounding"]]
        plain.table(
            [(level, text, number(rounding)) for level, text, rounding in additions.to_numpy()],
            ("Level", "Result of the addition", "Rounded by"),
        )
    elif topic == "many":
        counts = tables["totals"]["order"].value_counts()
        plain.table(
            [
                (label, counts[label], number(metrics[f"worst_{order}"] or 0))
                for order, label in ORDERS.items()
            ],
            ("Order", "Different totals", "Worst error"),
        )
    elif topic == "stall":
        totals = tables["totals"]
        rows = totals.iloc[:: (len(totals) - 1) // 4].iloc[1:]
        plain.table(
            [[f"{value:,.12g}" for value in row] for row in rows.to_numpy()],
            ("Additions", "Exact sum", "Running total"),
        )
    else:
        sides = tables["sides"][["side", "source", "verdict"]]
        plain.table(sides.to_numpy().tolist(), ("Device", "Source", "Proof"))


def _fix(params: Params) -> Fix | None:
    if params.topic == "real":
        return None  # revealing an order only looks
    if params.topic == "three" and not three.float64_cures(params):
        return TOLERANCE_FIX
    return LOOP_FIX if params.topic == "stall" else SCENARIO.fix


VIEW = View(
    scenario=SCENARIO,
    chart=main_charts,
    controls=_controls,
    custom_controls=_next_topic,
    mechanism=Section("Up close", _up_close),
    sections=(Section("In figures", _in_figures, folded=True),),
    hidden=_hidden,
    fix=_fix,
)
