"""The Diagnose page's charts: the gaps between two outputs, and a model's layers."""

import math
from collections.abc import Sequence
from typing import Any

import altair as alt
import numpy as np
import pandas as pd

from ulpscope.analysis.diagnose.result import LayerErrors
from ulpscope.analysis.report import Chart
from ulpscope.ui.charts import theme
from ulpscope.ui.charts.errors import decades, footnote, layered, log_axis, marked_lines
from ulpscope.ui.charts.plot import Plot, nominal, quantitative

_HEIGHT = 330
_MOST_POINTS = 300
_MOST_NAMED_LAYERS = 16
_SERIES = {"added": "Added", "inherited": "Inherited", "cpu_added": "Added on the CPU"}


def gap_sizes(histogram: pd.DataFrame, equal: int, non_finite: int) -> theme.Chart:
    """Counts are on a log scale too, so that a few large gaps show beside many small ones."""
    apart = {"Equal": equal, "Not finite": non_finite}
    notes = [f"{kind}, not drawn: {count:,}" for kind, count in apart.items() if count]
    counts = decades(histogram["count"], (0.1, 10))
    return (
        Plot(histogram, height=_HEIGHT, title=footnote(notes))
        .mark_rect(color=theme.BLUE, clip=True)
        .encode(
            x=log_axis(
                "low", "Absolute gap between A and B", decades([*histogram.low, *histogram.high]), 6
            ),
            x2="high",
            y=log_axis("count", "Elements", (0.5, counts[1])),
            y2=alt.datum(0.5),
        )
    )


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


def pointer(marked: Sequence[tuple[int, str]], count: int, x: Any) -> tuple[alt.Chart, alt.Chart]:
    """A dashed line at a position among `count`, with a label that runs away from a near edge."""
    rows = Plot(pd.DataFrame(marked, columns=["position", "label"])).encode(x=x)
    share = (marked[0][0] - 0.5) / count if marked else 0.5
    align: Any = "left" if share < 0.15 else "right" if share > 0.7 else "center"
    return (
        rows.mark_rule(color=theme.INK, strokeDash=[3, 3]),
        rows.mark_text(color=theme.INK, y=0, dy=-8, limit=240, align=align).encode(text="label:N"),
    )


def layer_errors(layers: Sequence[LayerErrors], marked: str | None) -> theme.Chart:
    """`marked` names the layer to point at."""
    table = pd.DataFrame({field: [getattr(each, field) for each in layers] for field in _SERIES})
    group = math.ceil(len(layers) / _MOST_POINTS) or 1
    table["position"] = np.arange(len(layers)) // group * group + 1
    points = table.groupby("position", as_index=False).max().rename(columns=_SERIES)
    points = points.melt("position", var_name="series", value_name="error")
    drawn = points[(points["error"] > 0) & np.isfinite(points["error"])]

    axis: dict[str, object] = {"tickMinStep": 1, "grid": False, "format": "d"}
    if len(layers) <= _MOST_NAMED_LAYERS:
        # Names come from a file, so they go in as data and never into an expression.
        axis |= {"values": list(range(1, len(layers) + 1)), "labelLimit": 110}
        axis |= {"labelExpr": "layer_names[datum.value - 1]", "labelOverlap": True}
    x = quantitative(
        "position",
        title="Layers, in the order that they finish",
        scale={"domain": [0.5, len(layers) + 0.5], "nice": False, "zero": False},
        axis=axis,
    )
    y = log_axis("error", "Relative error", decades(drawn["error"], (1e-8, 1e-3)))
    first = [(at, each.label) for at, each in enumerate(layers, 1) if each.name == marked][:1]
    notes = ["Errors of 0 and infinite ones are not drawn"] * (len(drawn) < len(points))
    notes += [f"Each point is the largest of {group} layers"] * (group > 1)
    colours = theme.GPU_COLOUR, theme.GREY, theme.CPU_COLOUR
    line, marks = marked_lines(drawn, list(_SERIES.values()), x, y, colours)
    chart = layered(
        *pointer(first, len(layers), x),
        # Only this one carries over from layer to layer.
        line.transform_filter(alt.datum.series == _SERIES["inherited"]),
        marks,
        height=_HEIGHT,
        notes=notes,
    )
    names = [each.label for each in layers[:_MOST_NAMED_LAYERS]]
    return chart.add_params(alt.param(name="layer_names", value=names))


def of_report(chart: Chart) -> theme.Chart:
    """A saved report's chart. Its labels come from a file, so they go in as data."""
    positions = np.arange(len(chart.places)) + 1
    points = pd.DataFrame({"position": positions, "place": chart.places, **chart.series})
    points = points.melt(["position", "place"], var_name="series", value_name="size")
    low, high = decades([*points["size"], *chart.allowed], (1e-8, 1e-3))
    scale = {"domain": [0.5, len(positions) + 0.5], "nice": False, "zero": False}
    axis = {
        "tickMinStep": 1,
        "grid": False,
        "labelExpr": "places[datum.value - 1]",
        "labelOverlap": True,
        "labelLimit": 110,
    }
    x, left = (
        quantitative(at, title=chart.x_title, scale=scale, axis=axis) for at in ("position", "left")
    )
    y, top = (log_axis(field, chart.y_title, (low, high)) for field in ("size", "top"))
    band = pd.DataFrame({"top": np.clip(chart.allowed, low, high)})
    band = band.assign(left=band.index + 0.5, right=band.index + 1.5)
    notes = ["The grey band is what rounding allows"] * bool(chart.allowed)
    notes += ["Zeros are drawn on the bottom edge"] * bool((points["size"] == 0).any())
    drawn = points.assign(size=points["size"].clip(low, high))
    return layered(
        Plot(band)
        .mark_rect(color=theme.GREY, opacity=0.25)
        .encode(x=left, x2="right", y=top, y2=alt.datum(low)),
        Plot(drawn)
        .mark_point(filled=True, opacity=1, size=60)
        .encode(x=x, y=y, **theme.series("series", list(chart.series), shapes=True)),
        height=_HEIGHT,
        notes=notes,
    ).add_params(alt.param(name="places", value=list(chart.places)))
