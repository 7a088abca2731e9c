"""The Diagnose page's charts: the gaps between two outputs, and a model's layers."""

import math
from itertools import groupby
from typing import Any

import altair as alt
import numpy as np
import pandas as pd

from ulpscope.analysis.diff.result import Spread
from ulpscope.analysis.measures import BINS_PER_DECADE, ratio
from ulpscope.analysis.report import Chart
from ulpscope.ui.charts import theme
from ulpscope.ui.charts.errors import decades, error_x, layered, log_axis, size_histogram
from ulpscope.ui.charts.plot import Plot, nominal, quantitative

_HEIGHT = 330
_MOST_POINTS = 300
_COLOURS = theme.BLUE, theme.RED, theme.GREY


def gap_sizes(histogram: pd.DataFrame, equal: int, non_finite: int) -> theme.Chart:
    x = log_axis(
        "low", "Absolute gap between A and B", decades([*histogram.low, *histogram.high]), 6
    )
    apart = {"Equal": equal, "Not finite": non_finite}
    return size_histogram(histogram, x, _elements(histogram), apart, _HEIGHT)


def _elements(bins: pd.DataFrame) -> dict[str, Any]:
    """Counts are on a log scale too, so that a few large gaps show beside many small ones."""
    return log_axis("count", "Elements", (0.5, decades(bins["count"], (0.1, 10))[1]))


def gap_places(cells: pd.DataFrame) -> theme.Chart:
    finite = cells[np.isfinite(cells["gap"])]
    broken = cells[~np.isfinite(cells["gap"])].drop(columns="gap")
    # With its ends taken from the data, a browser can keep the chart and only swap its cells.
    ends = {"zero": True, "nice": False} if finite["gap"].any() else {"domain": [0, 1]}

    def edge(field: str, title: str) -> dict[str, object]:
        end = int(cells[f"{field}_end"].max())
        return quantitative(
            field,
            title=title,
            scale={"domain": [0, end], "nice": False, "reverse": field == "row"},
            axis={"grid": False, "tickMinStep": 1, "tickCount": min(end, 5), "format": ",d"},
        )

    x, y = edge("column", "Index in the last dimension"), edge("row", "All other dimensions")
    colour = alt.Color(
        "gap:Q",
        scale={"scheme": theme.SEQUENTIAL_SCHEME, **ends},
        legend=alt.Legend(
            title=["Largest", "gap"],
            labelExpr="datum.value ? format(datum.value, datum.value < 0.01 ? '.1e' : '.2~g') : 0",
            values={"expr": "domain('color')"} if "zero" in ends else [0],
            gradientLength=120,
        ),
    )
    cross = nominal(
        "kind",
        scale={"range": ["M-1,-1L1,1M-1,1L1,-1"]},
        legend={"title": None, "orient": "bottom", "labelLimit": 320},
    )
    centres = broken.assign(
        column=(broken.column + broken.column_end) / 2, row=(broken.row + broken.row_end) / 2
    )
    return layered(
        Plot(finite)
        .mark_rect(aria=False)
        .encode(
            x=x,
            x2="column_end",
            y=y,
            y2="row_end",
            color=colour,
            tooltip=alt.Tooltip("gap:Q", format=".2~g"),
        ),
        Plot(centres.assign(kind="A NaN or infinity on one side"))
        .mark_point(color=theme.RED, size=50, opacity=1, **theme.SILENT)
        .encode(x=x, y=y, shape=cross),
        height=_HEIGHT,
    )


def of_report(chart: Chart, clicks: str = "") -> alt.LayerChart:
    """Any report's chart. Its names come from a file, so they go in as data.

    With `clicks`, a click on a mark gives its `position`, and that text as `clicks`.
    """
    count, ticks, names = len(chart.places), chart.ticks, chart.names
    group = math.ceil(count / _MOST_POINTS)
    x = quantitative(
        "position",
        title=chart.x_title,
        scale={"domain": [-0.5, count - 0.5], "nice": False, "zero": False},
        axis=_labelled(list(names), "names") | {"grid": False, "labelOverlap": True},
    )
    y = quantitative(
        "level",
        title=chart.y_title,
        scale={"domain": [min(ticks), max(ticks)], "nice": False, "zero": False},
        axis=_labelled(list(ticks), "ticks"),
    )
    band = [
        (at + side, chart.level(each))
        for at, each in enumerate(chart.allowed)
        for side in (-0.5, 0.5)
    ]
    points = _points(chart, group).assign(clicks=clicks)
    cues = theme.series("series", list(chart.series), colours=_COLOURS, shapes=True)
    marks = (
        Plot(points)
        .mark_point(filled=True, opacity=1, size=110 if count < 80 else 50)
        .encode(x=x, y=y, tooltip=["name:N", alt.Tooltip("size:Q", format=".2~g")], **cues)
    )
    if clicks:
        marks.mark.cursor = "pointer"
        marks = marks.add_params(alt.selection_point(name="layer", fields=["position", "clicks"]))
    layers = [
        Plot(pd.DataFrame(band, columns=["position", "level"]))
        .mark_area(color=theme.GREY, opacity=0.25, **theme.SILENT)
        .encode(x=x, y=y | {"stack": None}, y2=alt.datum(min(ticks))),
        # Only this series carries over from layer to layer.
        Plot(points[points["series"] == "Inherited"])
        .mark_line(color=theme.GREY, strokeWidth=1.5)
        .encode(x=x, y=y),
        marks,
    ]
    if chart.marked:
        at = chart.marked[0]
        layers += upright(at, chart.places[at], "left" if at < count / 2 else "right")
    notes = chart.notes
    if group > 1:
        notes.append(f"Each mark is the worst of {group} in a row")
    return layered(*layers, height=theme.MAIN_HEIGHT, notes=notes).add_params(
        alt.param(name="names", value=list(names.values())),
        alt.param(name="ticks", value=list(ticks.values())),
    )


def _labelled(values: list[int], labels: str) -> dict[str, Any]:
    """An axis with these ticks, whose words are in the chart's parameter called `labels`."""
    return {"values": values, "labelExpr": f"{labels}[indexof({values}, datum.value)]"}


def _points(chart: Chart, group: int) -> pd.DataFrame:
    """Of each `group` of places, each series' size that is largest for what is allowed there."""
    rows = []
    allowed = chart.allowed or [1.0] * len(chart.places)
    named = list(chart.series.items())
    for series, sizes in named[2:] + named[:2]:  # squares, then circles, then the small triangles
        placed = [(at, size) for at, size in enumerate(sizes) if size is not None]
        for _, run in groupby(placed, lambda each: each[0] // group):
            at, size = max(run, key=lambda each: ratio(each[1], allowed[each[0]]))
            rows.append((at, chart.level(size), chart.places[at], size, series))
    return pd.DataFrame(rows, columns=["position", "level", "name", "size", "series"])


def upright(position: float, label: str, align: Any, *, is_dashed: bool = True) -> list[alt.Chart]:
    """A line across `of_report`. A dashed one is labelled above the plot, and a solid one in it."""
    line = Plot(pd.DataFrame({"position": [position], "label": [label]})).encode(x="position:Q")
    dx, y = (0, -8) if is_dashed else (5, 10)
    words = line.mark_text(color=theme.INK, dx=dx, y=y, align=align, limit=400)
    return [
        line.mark_rule(color=theme.INK, strokeDash=[3, 3] if is_dashed else [1, 0]),
        words.encode(text="label:N"),
    ]


def gaps_within_layer(spread: Spread) -> theme.Chart:
    edges = 10.0 ** ((spread.lowest + np.arange(len(spread.counts) + 1)) / BINS_PER_DECADE)
    bins = pd.DataFrame({"low": edges[:-1], "high": edges[1:], "count": spread.counts})
    x = error_x("low", "Gap, over the tensor's typical size", decades(edges, (1e-9, 1e-1)), 6)
    apart = {"Equal": spread.equal, "Not finite": spread.non_finite}
    return size_histogram(bins, x, _elements(bins), apart, theme.DETAIL_HEIGHT)
