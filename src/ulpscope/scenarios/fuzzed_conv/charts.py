"""Charts for the fuzzer. Each mark is a trial, and clicking it selects its `trial`."""

from typing import Any

import altair as alt
import numpy as np
import pandas as pd

from ulpscope.text import number
from ulpscope.ui.charts import theme
from ulpscope.ui.charts.errors import Domain, decades, layered, log_axis, zeros_left_out
from ulpscope.ui.charts.plot import Plot

ACROSS = {"terms": "Terms per sum", "largest": "Largest output", "outputs": "Number of outputs"}
_USUAL_GAPS = (1e-7, 1e2)
_CELLS_PER_DECADE = 12
_KINDS = ("float32, passed", "float32, failed", "TF32, passed", "TF32, failed")


def gap_by(
    trials: pd.DataFrame, across: str, atol: float | None, height: int, chosen: int | None = None
) -> theme.Chart:
    """Each trial's worst gap against one of `ACROSS`, with a line at `atol` if there is one."""
    domain = decades([*trials["max_abs"], atol or 0], _USUAL_GAPS)
    y = log_axis("value", "Worst gap from the CPU", domain, most_ticks=10)
    line = (atol, f"Tolerance: {number(atol)}") if atol else None
    chart = _scatter(trials, across, trials["max_abs"], trials["failed"], y, line, height)
    ringed = trials[(trials["trial"] == chosen) & (trials["max_abs"] > 0) & (trials[across] > 0)]
    if len(ringed):
        chart.layer.append(
            Plot(ringed[[across]].assign(value=ringed["max_abs"]))
            .mark_point(size=400, color=theme.INK, strokeWidth=2, opacity=1)
            .encode(x=f"{across}:Q", y=y)
        )
    return chart


def tolerances(trials: pd.DataFrame, atol: float) -> tuple[theme.Chart, theme.Chart]:
    """The same gaps over the absolute tolerance, and over the scale-aware one."""
    shares = {
        "absolute": trials["max_abs"] / atol,
        "scaled": (trials["max_abs"] / trials["rounding_limit"]).fillna(0),
    }
    domain: Domain = decades([*shares["absolute"], *shares["scaled"]], (1e-4, 1e5))
    absolute, scaled = (
        _scatter(
            trials,
            "terms",
            shares[name],
            trials[f"failed_{name}"],
            log_axis("value", f"Gap ÷ {title} tolerance", domain),
            (1, "Fails above this line"),
            theme.MAIN_HEIGHT,
        )
        for name, title in (("absolute", "absolute"), ("scaled", "scale-aware"))
    )
    return absolute, scaled


def _scatter(
    trials: pd.DataFrame,
    across: str,
    values: pd.Series,
    failed: pd.Series,
    y: dict[str, Any],
    line: tuple[float, str] | None,
    height: int,
) -> alt.LayerChart:
    kinds = np.array(_KINDS)[2 * trials["tf32"].to_numpy(int) + failed.to_numpy(int)]
    points = trials[["trial", across]].assign(value=values, kind=kinds)
    drawn = _thin(points[(points["value"] > 0) & (points[across] > 0)], across)
    cues = theme.series("kind", _KINDS, colours=(theme.SKY, theme.BLUE, theme.ORANGE, theme.RED))
    shapes = {"domain": list(_KINDS), "range": ["circle", "cross", "square", "triangle-up"]}
    for channel in cues.values():
        channel["legend"]["columns"] = {"expr": "width < 480 ? 2 : 4"}
    picked = alt.selection_point(name="picked", fields=["trial"])
    layers = [
        Plot(drawn)
        .mark_point(filled=True, size=55, opacity=0.85, cursor="pointer")
        .encode(
            x=log_axis(across, ACROSS[across], decades(trials[across])),
            y=y,
            shape={**cues["color"], "scale": shapes},
            tooltip=["trial:Q"],
            **cues,
        )
        .add_params(picked)
    ]
    if line:
        rule = Plot(pd.DataFrame([line], columns=["value", "label"]))
        layers += [
            rule.mark_rule(color=theme.INK, strokeDash=[5, 4]).encode(y=y),
            rule.mark_text(align="left", dy=-9, color=theme.INK).encode(
                x=alt.value(5), y=y, text="label:N"
            ),
        ]
    return layered(*layers, height=height, notes=zeros_left_out(values, "trials"))


def _thin(points: pd.DataFrame, across: str) -> pd.DataFrame:
    """Of the trials of one kind that would be drawn on top of each other, keep the worst."""
    worst_first = points.sort_values("value", ascending=False)
    cells = (np.log10(worst_first[[across, "value"]].astype(float)) * _CELLS_PER_DECADE) // 1
    return worst_first[~pd.DataFrame(cells).assign(kind=worst_first["kind"]).duplicated()]
