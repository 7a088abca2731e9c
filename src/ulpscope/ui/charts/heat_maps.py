"""Two fields on a grid, and their difference, as three heat maps."""

from typing import Any

import altair as alt
import numpy as np
import pandas as pd

from ulpscope.text import number
from ulpscope.ui.charts import theme
from ulpscope.ui.charts.plot import Plot

_HEIGHT = 480  # about square in a third of the page, and on a phone


def compared_maps(
    cells: pd.DataFrame, titles: dict[str, str], x: str, y: str, *, y_downward: bool = False
) -> tuple[theme.Chart, ...]:
    """`titles` names the two columns to draw, which share a scale. "difference" is the third."""
    values = _finite(cells[list(titles)])
    shared = {"scheme": theme.SEQUENTIAL_SCHEME, "domain": [values.min(), values.max()]}
    largest = float(np.abs(_finite(cells[["difference"]])).max())
    diverging = {"scheme": theme.DIVERGING_SCHEME, "domain": [-(largest or 1), largest or 1]}
    difference = f"Difference: up to {number(largest)}" if largest else "Difference: none"
    if not np.isfinite(cells["difference"]).all():
        difference = "Difference: not finite"

    def draw(column: str, title: str, scale: dict[str, Any], digits: str) -> theme.Chart:
        ticks = [0] if scale is diverging and not largest else scale["domain"]
        legend = alt.Legend(
            title=None, orient="bottom", format=digits, values=ticks, gradientThickness=10
        )
        return (
            Plot(cells[[x, y, column]], title=alt.TitleParams(title, fontSize=14), height=_HEIGHT)
            .mark_rect()
            .encode(
                x=alt.X(f"{x}:O", axis=_ends(cells[x])),
                y=alt.Y(f"{y}:O", axis=_ends(cells[y]), scale=alt.Scale(reverse=not y_downward)),
                color=alt.Color(f"{column}:Q", scale=alt.Scale(**scale), legend=legend),
                tooltip=[x, y, alt.Tooltip(f"{column}:Q", format=".4~g")],
            )
        )

    return (
        *(draw(column, title, shared, ".2f") for column, title in titles.items()),
        draw("difference", difference, diverging, ".1e" if largest else "d"),
    )


def _finite(columns: pd.DataFrame) -> Any:
    values = columns.to_numpy()
    return values[np.isfinite(values)] if np.isfinite(values).any() else np.zeros(1)


def _ends(positions: "pd.Series[Any]") -> alt.Axis:
    return alt.Axis(values=[float(positions.min()), float(positions.max())], labelAngle=0)
