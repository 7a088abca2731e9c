"""Charts for the fuzzer. Each mark is a trial, and clicking it selects its `trial`."""

from typing import Any

import altair as alt
import numpy as np
import pandas as pd

from ulpscope.ui.charts import theme
from ulpscope.ui.charts.errors import decades, layered, log_axis, zeros_left_out
from ulpscope.ui.charts.plot import Plot

ACROSS = {
    "terms": "Products in each output",
    "largest": "Largest output",
    "outputs": "Number of outputs",
}
_USUAL_GAPS = (1e-7, 1e2)
_MOST_MARKS = 300  # past this, a browser is slow to draw them
_CELLS_PER_DECADE = 6
_KINDS = ("No TF32", "In TF32")


def gap_by(
    trials: pd.DataFrame, across: str, atol: float | None, chosen: int | None = None
) -> theme.Chart:
    """Each trial's worst gap against one of `ACROSS`. With no `atol`, the tolerance is scaled."""
    trials = trials.assign(kind=trials["tf32"].map({False: _KINDS[0], True: _KINDS[1]}))
    points = trials[(trials["max_abs"] > 0) & (trials[across] > 0)]
    points = points[["trial", across, "max_abs", "rounding_limit", "kind", "failed"]]
    drawn = points if len(points) <= _MOST_MARKS else _thin(points, across)
    heights = [*points["max_abs"], *points["rounding_limit"], atol or 0]
    x = log_axis(across, ACROSS[across], decades(trials[across]), most_ticks=4)
    y = log_axis("max_abs", "Worst gap", decades(heights, _USUAL_GAPS), 6)
    solid: Any = {"expr": "datum.failed ? 1 : 0.35"}
    cues = theme.series("kind", _KINDS, shapes=True, legend=False)
    layers = [
        Plot(drawn)
        .mark_point(filled=True, size=55, opacity=solid, cursor="pointer")
        .encode(x=x, y=y, tooltip=["trial:Q"], **cues)
        .add_params(alt.selection_point(name="picked", fields=["trial"]))
    ]
    label: Any = {"x": 5, "align": "left", "fontWeight": "bold", "color": theme.INK}
    if atol:
        level = Plot(pd.DataFrame({"max_abs": [atol]}))
        layers += [
            level.mark_rule(color=theme.INK, strokeDash=[6, 4], strokeWidth=2).encode(y=y),
            level.mark_text(text=f"Tolerance: {atol:g}", dy=-10, **label).encode(y=y),
        ]
    else:
        limits = drawn[[across]].assign(max_abs=drawn["rounding_limit"])
        dash: Any = {"shape": "stroke", "color": theme.INK, "strokeWidth": 1.5, **theme.SILENT}
        layers += [
            Plot(limits).mark_point(size=90, **dash).encode(x=x, y=y),
            Plot(limits[:1]).mark_text(text="– Each trial's tolerance", y=12, **label).encode(),
        ]
    if not (ringed := points[points["trial"] == chosen]).empty:
        ring = Plot(ringed).mark_point(size=400, color=theme.INK, strokeWidth=2, opacity=1)
        layers.append(ring.encode(x=x, y=y))
    notes = [
        "● No TF32   ▲ In TF32   ◯ The chosen trial",
        *zeros_left_out(trials["max_abs"], "trials"),
    ]
    if hidden := len(points) - len(drawn):
        notes.append(f"Hidden by others, not drawn: {hidden:,}")
    return layered(*layers, height=theme.KEYED_HEIGHT, notes=notes)


def _thin(points: pd.DataFrame, across: str) -> pd.DataFrame:
    """Of the trials of one kind that would be drawn on top of each other, keep the worst."""
    worst_first = points.sort_values("max_abs", ascending=False)
    cells = (np.log10(worst_first[[across, "max_abs"]].astype(float)) * _CELLS_PER_DECADE) // 1
    return worst_first[~pd.DataFrame(cells).join(worst_first[["kind", "failed"]]).duplicated()]
