"""Charts for the fuzzer. Each mark is a trial, and clicking it selects its `trial`."""

from collections.abc import Sequence
from typing import Any

import altair as alt
import numpy as np
import pandas as pd

from ulpscope.arithmetic.formats import FP32
from ulpscope.ui.charts import theme
from ulpscope.ui.charts.errors import Domain, decades, error_y, layered, log_axis, zeros_left_out
from ulpscope.ui.charts.labels import end_labels
from ulpscope.ui.charts.plot import Plot

ACROSS = {
    "sum_size": "Size of an output's sum: number of products × their total, ignoring signs",
    "terms": "Products in each output",
    "largest": "Largest output",
    "outputs": "Number of outputs",
}
_USUAL_GAPS = (1e-7, 1e2)
_MOST_MARKS = 300  # past this, a browser is slow to draw them
_CELLS_PER_DECADE = 6
_CROSS = "M-1-.2h.8v-.8h.4v.8h.8v.4h-.8v.8h-.4v-.8h-.8z"  # Vega's own is as plump as a dot
# By whether a trial ran in TF32 and whether it failed: its name, colour, shape and area.
_KINDS = {
    (False, False): ("passed", theme.GREY, "circle", 30),
    (False, True): ("failed, no TF32", theme.BLUE, _CROSS, 400),
    (True, False): ("passed, in TF32", theme.ORANGE, "square", 45),
    (True, True): ("failed, in TF32", theme.RED, "triangle-up", 100),
}


def gap_by(
    trials: pd.DataFrame,
    across: str,
    atol: float | None,
    chosen: int | None = None,
    *,
    clickable: bool = True,
) -> theme.Chart:
    """Each trial's worst gap against one of `ACROSS`. With no `atol`, the tolerance is scaled."""
    kinds = [_KINDS[pair][0] for pair in zip(trials["tf32"], trials["failed"], strict=True)]
    # Against this measure of a sum, the scaled tolerance is a straight line.
    trials = trials.assign(sum_size=trials["rounding_limit"] / FP32.epsilon, kind=kinds)
    points = trials[(trials["max_abs"] > 0) & (trials[across] > 0)]
    points = points[["trial", across, "max_abs", "kind"]]
    drawn = points if len(points) <= _MOST_MARKS else _thin(points, across)
    x = log_axis(across, ACROSS[across], decades(trials[across]), most_ticks=6)
    domain = decades([*trials["max_abs"], atol or 0], _USUAL_GAPS)
    y = error_y("max_abs", "Worst gap, CPU to GPU", domain, most_ticks=10, relative=False)

    names, *looks = zip(*_KINDS.values(), strict=True)
    cues = _cues("kind", names, looks)
    marks = Plot(drawn).mark_point(filled=True, opacity=0.9).encode(x=x, y=y, **cues)
    if clickable:
        marks = marks.encode(tooltip=["trial:Q"]).add_params(
            alt.selection_point(name="picked", fields=["trial"])
        )
        marks.mark.cursor = "pointer"
    layers = [marks]
    if atol or across == "sum_size":
        layers += _tolerance(atol, x, y)
    if not drawn.empty:
        layers += _kind_labels(points, x, y, cues)
    if not (ringed := points[points["trial"] == chosen]).empty:
        ring = Plot(ringed).mark_point(size=400, color=theme.INK, strokeWidth=2, opacity=1)
        layers.append(ring.encode(x=x, y=y))
    notes = zeros_left_out(trials["max_abs"], "trials")
    if hidden := len(points) - len(drawn):
        notes.append(f"Behind a like mark, not drawn: {hidden:,} trials")
    return layered(*layers, height=theme.MAIN_HEIGHT, notes=notes)


def _cues(field: str, names: Sequence[str], looks: Sequence[Sequence[Any]]) -> dict[str, Any]:
    return {
        channel: {
            "field": field,
            "type": "nominal",
            "legend": None,
            # Unless told that it is ordinal, a scale of sizes spreads them between the first two.
            "scale": {"type": "ordinal", "domain": list(names), "range": list(look)},
        }
        for channel, look in zip(("color", "shape", "size"), looks, strict=True)
    }


def _kind_labels(
    points: pd.DataFrame, x: dict[str, Any], y: dict[str, Any], cues: dict[str, Any]
) -> list[alt.Chart]:
    """Each kind's name, level with its middle trial."""
    kinds = points.groupby("kind", as_index=False).agg(
        max_abs=("max_abs", "median"), **{x["field"]: (x["field"], "max")}
    )
    named = {name: {**cues[name], "field": "series"} for name in ("color", "shape")}
    return end_labels(kinds.rename(columns={"kind": "series"}), x, y, named)


def _tolerance(atol: float | None, x: dict[str, Any], y: dict[str, Any]) -> list[alt.Chart]:
    ends: Domain = x["scale"]["domain"]
    sizes, gaps = np.array(ends), np.full(2, atol)
    words = f"Tolerance: {atol:g}" if atol else "Tolerance: 1.2e-7 × size"
    if not atol:
        gaps = np.clip(FP32.epsilon * sizes, *y["scale"]["domain"])
        sizes = np.clip(gaps / FP32.epsilon, *ends)
    line = pd.DataFrame({x["field"]: sizes, "max_abs": gaps})
    # A level line is named at its left end, and a sloping one above its middle.
    place = line[:1] if atol else np.sqrt(line.prod()).to_frame().T
    side: Any = {"align": "left", "dx": 5} if atol else {"align": "right", "dx": -12}
    return [
        Plot(line).mark_line(color=theme.INK, strokeDash=[6, 4]).encode(x=x, y=y),
        Plot(place)
        .mark_text(text=words, dy=-10, fontWeight="bold", color=theme.INK, **side)
        .encode(x=x, y=y),
    ]


def _thin(points: pd.DataFrame, across: str) -> pd.DataFrame:
    """Of the trials of one kind that would be drawn on top of each other, keep the worst."""
    worst_first = points.sort_values("max_abs", ascending=False)
    cells = (np.log10(worst_first[[across, "max_abs"]].astype(float)) * _CELLS_PER_DECADE) // 1
    return worst_first[~pd.DataFrame(cells).assign(kind=worst_first["kind"]).duplicated()]
