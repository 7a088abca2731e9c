"""The charts of the reduction-order lesson."""

import altair as alt
import pandas as pd

from ulpscope.lab import Result
from ulpscope.scenarios.reduction_order import Params
from ulpscope.scenarios.reduction_order import tree_charts as trees
from ulpscope.scenarios.reduction_order.parameters import ORDERS
from ulpscope.text import number
from ulpscope.ui.charts import theme
from ulpscope.ui.charts.plot import Plot, nominal, quantitative

_LINES = ("Exact sum", "Running total")


def main_charts(result: Result, params: Params) -> list[theme.Chart]:
    if params.topic == "three":
        groupings = result.tables["nodes"].groupby("grouping", sort=False)
        return [trees.three_terms(nodes, str(grouping)) for grouping, nodes in groupings]
    if params.topic == "tree":
        return [trees.worked_tree(result.tables["nodes"])]
    if params.topic == "many":
        return [spread_over_shuffles(result)]
    if params.topic == "stall":
        return [running_total(result.tables["totals"])]
    return real_trees(result)


def spread_over_shuffles(result: Result) -> theme.Chart:
    totals = result.tables["totals"]
    unit = result.metrics["ulp"] or 1
    reach = 1.1 * max(1, (result.metrics["worst_float32"] or 0) / unit)
    x = quantitative(
        "ulps",
        title=(
            ["Error of the total, in ULPs", f"(one ULP, or float32 step, is {number(unit)} here)"]
        ),
        scale={"domain": [-reach, reach], "nice": False},
        axis={"tickCount": 8},
    )
    shuffles = quantitative(
        "shuffles",
        scale={"domain": [0, totals["shuffles"].sum() / len(ORDERS)], "range": [0, 1100]},
        legend={"title": "Shuffles with that total", "orient": "top", "tickCount": 3},
    )
    order = nominal(
        "order", title=None, sort=(list(ORDERS.values())), axis={"labelLimit": 200, "grid": True}
    )
    return alt.layer(
        Plot(pd.DataFrame({"ulps": [0]})).mark_rule(color=theme.INK).encode(x=x),
        Plot(totals).mark_circle(color=theme.BLUE, opacity=0.7).encode(x=x, y=order, size=shuffles),
    ).properties(height=trees.HEIGHT)


def running_total(totals: pd.DataFrame) -> theme.Chart:
    lines = totals.rename(columns={"exact": _LINES[0], "total": _LINES[1]}).melt("additions")
    short = {
        "labelExpr": "datum.value ? replace(format(datum.value, '~s'), 'G', 'B') : '0'",
        "tickCount": 6,
    }
    top = 1.3 * totals["exact"].max()
    return (
        Plot(lines)
        .mark_line(strokeWidth=3)
        .encode(
            x=quantitative("additions", title="Additions", axis=short),
            y=quantitative(
                "value",
                title="Total",
                axis=short,
                scale={"domain": [0, max(top, totals["total"].max())], "nice": False},
            ),
            **theme.series("variable", _LINES, colours=(theme.BLUE, theme.RED), dashes=True),
        )
        .properties(height=trees.HEIGHT)
    )


def real_trees(result: Result) -> list[theme.Chart]:
    nodes, colours = result.tables["nodes"], {"CPU": theme.CPU_COLOUR, "GPU": theme.GPU_COLOUR}
    charts = []
    for side, source, verdict in result.tables["sides"][["side", "source", "verdict"]].to_numpy():
        own = nodes[nodes["side"] == side]
        if len(own):
            charts.append(trees.revealed_tree(own, f"{side} ({source})", verdict, colours[side]))
        else:
            notice = Plot(pd.DataFrame({"text": [f"{side}: {verdict}"]}))
            charts.append(notice.mark_text(color=theme.INK).encode(text="text:N"))
    return charts
