"""The charts of the reduction-order lesson."""

from dataclasses import replace
from typing import Any

import altair as alt
import pandas as pd

from ulpscope.lab import Result
from ulpscope.scenarios.reduction_order import Params
from ulpscope.scenarios.reduction_order import tree_charts as trees
from ulpscope.scenarios.reduction_order.orders import tree_of
from ulpscope.scenarios.reduction_order.parameters import ORDERS
from ulpscope.scenarios.reduction_order.tree_table import tree_table
from ulpscope.text import number
from ulpscope.ui.charts import theme
from ulpscope.ui.charts.labels import end_labels
from ulpscope.ui.charts.plot import Plot, bare, nominal, quantitative, shrinking

_MOST_LINES = 7  # three numbers, two sums and two roundings
_NUMBERING = "Each number's place in the list; a dot adds what is above it"
_LINES = ("Exact sum", "Running total")


def main_charts(result: Result, params: Params) -> list[theme.Chart]:
    if params.topic == "three":
        sums = result.tables["sums"]
        widest = int(sums["text"].str.len().max())
        groupings = sums.groupby("grouping", sort=False)
        return [written_sum(lines, str(grouping), widest) for grouping, lines in groupings]
    if params.topic == "tree":
        return [trees.worked_tree(result.tables["nodes"])]
    if params.topic == "many":
        return [spread_over_shuffles(result)]
    if params.topic == "stall":
        return [running_total(result.tables["totals"])]
    return real_trees(result)


def written_sum(lines: pd.DataFrame, title: str, widest: int) -> theme.Chart:
    """A sum in a column, as on paper. `widest` counts the characters of the longest number."""
    lines = lines.assign(row=range(len(lines)), left=0.02, right=0.96)
    lines = lines.assign(top=lines["row"] - 0.5, bottom=lines["row"] + 0.5, start=0, end=0.98)

    def at(x: str, y: str = "row") -> dict[str, Any]:
        return {"x": bare(x, 0, 1), "y": bare(y, _MOST_LINES + 1.4, -0.6)}

    digits = shrinking(30, 1.25 * max(widest, 10))
    answer = pd.DataFrame({"row": [_MOST_LINES + 0.5], "right": [0.96], "text": lines["total"][:1]})
    return alt.LayerChart(
        layer=[
            Plot(lines[lines["kind"] == "rounded"])
            .mark_rect(color=theme.RED, opacity=0.25, cornerRadius=4, **theme.SILENT)
            .encode(**at("start", "top"), x2="end", y2="bottom"),
            Plot(lines[lines["kind"] == "sum"])
            .mark_rule(color=theme.INK, **theme.SILENT)
            .encode(**at("start", "top"), x2="end"),
            Plot(lines)
            .mark_text(color=theme.INK, align="left", fontSize=shrinking(20, 32))
            .encode(**at("left"), text="label:N"),
            Plot(lines)
            .mark_text(color=theme.INK, align="right", font="monospace", fontSize=digits)
            .encode(**at("right"), text="text:N"),
            Plot(answer)
            .mark_text(
                color=theme.INK,
                align="right",
                fontWeight="bold",
                fontSize=shrinking(48, 0.8 * (widest + 6)),
            )
            .encode(**at("right"), text="text:N"),
        ],
        title={"text": title, "anchor": "middle", "color": theme.INK, "fontSize": 26},
        height=trees.HEIGHT - 20,
    )


def orders_drawn(params: Params) -> list[theme.Chart]:
    """Each order that has a shape of its own, on a list short enough to follow."""
    small = replace(params, lanes=min(params.lanes, 4), slices=min(params.slices, 4))
    return [
        trees.tree_shape(tree_table(tree_of(order, small, 12)), label, [], theme.BLUE, 280)
        for order, label in ORDERS.items()
        if order != "compensated"
    ]


def spread_over_shuffles(result: Result) -> theme.Chart:
    totals = result.tables["totals"]
    unit = result.metrics["ulp"] or 1
    reach = 1.1 * max(1, (result.metrics["worst_float32"] or 0) / unit)
    x = quantitative(
        "ulps",
        title=(["Error of the total (nearer 0 is better),", f"in float32 steps of {number(unit)}"]),
        scale={"domain": [-reach, reach], "nice": False},
        axis={"tickCount": 8},
    )
    shuffles = quantitative(
        "shuffles",
        scale={"domain": [0, totals["shuffles"].sum() / len(ORDERS)], "range": [0, 1100]},
        legend={"title": "Shuffles that gave this total", "orient": "top", "tickCount": 3},
    )
    order = nominal(
        "order", title=None, sort=(list(ORDERS.values())), axis={"labelLimit": 200, "grid": True}
    )
    return alt.layer(
        Plot(pd.DataFrame({"ulps": [0]})).mark_rule(color=theme.INK).encode(x=x),
        Plot(totals).mark_circle(color=theme.BLUE, opacity=0.7).encode(x=x, y=order, size=shuffles),
    ).properties(height=trees.HEIGHT)


def running_total(totals: pd.DataFrame) -> theme.Chart:
    lines = totals.rename(columns={"exact": _LINES[0], "total": _LINES[1]})
    lines = lines.melt("additions", var_name="series")
    short = {
        "labelExpr": "datum.value ? replace(format(datum.value, '~s'), 'G', 'B') : '0'",
        "tickCount": 6,
    }
    top = 1.3 * totals["exact"].max()
    x = quantitative("additions", title="Additions", axis=short)
    scale = {"domain": [0, max(top, totals["total"].max())], "nice": False}
    y = quantitative("value", title="Total", axis=short, scale=scale)
    cues = theme.series("series", _LINES, dashes=True, legend=False)
    curves = Plot(lines).mark_line(strokeWidth=4).encode(x=x, y=y, **cues)
    return alt.LayerChart(layer=[curves, *end_labels(lines, x, y, cues)], height=trees.HEIGHT)


def real_trees(result: Result) -> list[theme.Chart]:
    nodes, colours = result.tables["nodes"], {"CPU": theme.CPU_COLOUR, "GPU": theme.GPU_COLOUR}
    charts = []
    for side, source, verdict in result.tables["sides"][["side", "source", "verdict"]].to_numpy():
        own = nodes[nodes["side"] == side]
        if len(own):
            is_numbered = own["is_term"].sum() <= trees.MOST_NUMBERED_TERMS
            lines = [verdict, _NUMBERING] if is_numbered else [verdict]
            charts.append(trees.tree_shape(own, f"{side} ({source})", lines, colours[side]))
        else:
            notice = Plot(pd.DataFrame({"text": [f"{side}: {verdict}"]}))
            charts.append(notice.mark_text(color=theme.INK).encode(text="text:N"))
    return charts
