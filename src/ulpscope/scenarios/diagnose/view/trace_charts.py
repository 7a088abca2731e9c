"""The gap between two runs along their layers, and within one layer."""

import math
from collections.abc import Sequence

import altair as alt
import pandas as pd

from ulpscope.analysis.diff.result import LayerGap, Spread
from ulpscope.analysis.measures import BINS_PER_DECADE, ratio
from ulpscope.analysis.verdicts import severity
from ulpscope.scenarios.diagnose.charts import pointer
from ulpscope.ui.charts import theme
from ulpscope.ui.charts.errors import decades, error_distribution, layered, log_axis
from ulpscope.ui.charts.plot import Plot, nominal, quantitative

_HEIGHT = 330
_MOST_POINTS = 300
_WITHIN, _BEYOND = "Explained", "At fault"
_BAND = "Allowed"


def is_fault(layer: LayerGap) -> bool:
    return severity(layer.verdict) >= severity("not-rounding")


def gaps_along_layers(layers: Sequence[LayerGap], marked: int) -> theme.Chart:
    """A click picks a layer's `position`, which counts from 1. `marked` is the one to point at."""
    group = math.ceil(len(layers) / _MOST_POINTS)
    rows = []
    for start in range(0, len(layers), group):
        position, layer = max(
            enumerate(layers[start : start + group], start + 1),
            key=lambda each: (is_fault(each[1]), ratio(each[1].gap, each[1].allowed)),
        )
        series = _BEYOND if is_fault(layer) else _WITHIN
        edges = start + 0.5, min(start + group, len(layers)) + 0.5
        rows.append((position, *edges, layer.label, layer.gap, layer.allowed, series))
    table = pd.DataFrame(
        rows, columns=["position", "left", "right", "layer", "gap", "top", "series"]
    )
    low, high = decades([*table["gap"], *table["top"]], (1e-8, 1e-2))
    low, high = max(low, 1e-18), min(high, 100.0)
    notes = ["Gaps of 0 are drawn on the bottom edge"] * bool((table["gap"] == 0).any())
    notes += ["NaN and infinity are drawn on the top edge"] * (math.inf in list(table["gap"]))
    notes += [f"Each point is the worst of {group} layers"] * (group > 1)
    notes += ["The dashed line marks the layer nearest its limit"] * (
        not is_fault(layers[marked - 1])
    )
    table[["gap", "top"]] = table[["gap", "top"]].clip(low, high)

    forward = sum(not layer.backward for layer in layers)
    order = "Layers, in the order that they finish"
    scale = {"domain": [0.5, len(layers) + 0.5], "nice": False, "zero": False}
    axis = {"tickMinStep": 1, "grid": False, "format": "d"}
    x, left = (quantitative(at, title=order, scale=scale, axis=axis) for at in ("position", "left"))
    y, top = (log_axis(field, "Relative gap", (low, high)) for field in ("gap", "top"))
    cues = theme.series("series", [_WITHIN, _BEYOND], shapes=True)
    band = nominal(
        "band",
        scale={"domain": [_BAND], "range": [theme.GREY]},
        legend={"title": None, "orient": "top", "symbolType": "square"},
    )
    turns = [(forward + 0.5, "backward pass")] * (forward < len(layers))
    turn = Plot(pd.DataFrame(turns, columns=["position", "label"])).encode(x=x)
    return layered(
        Plot(table[["left", "right", "top"]].assign(band=_BAND))
        .mark_rect(opacity=0.25)
        .encode(x=left, x2="right", y=top, y2=alt.datum(low), fill=band),
        turn.mark_rule(color=theme.GREY),
        turn.mark_text(color=theme.INK, y=0, dy=10, dx=5, align="left").encode(text="label:N"),
        *pointer([(marked, layers[marked - 1].label)], len(layers), x),
        Plot(table[["position", "layer", "gap", "series"]])
        .mark_point(filled=True, size=110 if len(rows) < 80 else 50, opacity=1, cursor="pointer")
        .encode(x=x, y=y, tooltip=["layer:N"], **cues)
        .add_params(alt.selection_point(name="layer", fields=["position"])),
        height=_HEIGHT,
        notes=notes,
    )


def gaps_within_layer(spread: Spread) -> theme.Chart:
    total = sum(spread.counts) + spread.equal + spread.non_finite
    rows = [("zero", 0.0, 0.0, spread.equal), ("non-finite", math.nan, math.nan, spread.non_finite)]
    for index, count in enumerate(spread.counts, spread.lowest):
        low, high = (10.0 ** (edge / BINS_PER_DECADE) for edge in (index, index + 1))
        rows.append(("bin", low, high, count))
    table = pd.DataFrame(rows, columns=["kind", "low", "high", "count"])
    return error_distribution(
        table.assign(series="Elements", share=table["count"] / max(total, 1)),
        title="Gap, over the tensor's typical size",
        relative=True,
        counting="elements",
        covering=(1e-9, 1e-1),
    )
