"""A table from `lab.rulers`, drawn as a ruler whose ticks are the numbers that a format has."""

from typing import Any

import altair as alt
import pandas as pd

from ulpscope.ui.charts import theme
from ulpscope.ui.charts.errors import layered
from ulpscope.ui.charts.plot import Plot, bare, shrinking


def ruler_chart(table: pd.DataFrame, wanted: str, format: str) -> theme.Chart:
    """`wanted` names the number before it is rounded, as in "True sum"."""
    x = bare("place", -1.5, 1.5)
    ticks, start = table[table["role"] != "wanted"], table[table["role"] == "wanted"]
    is_stored, moved = ticks["role"] == "stored", float(start["place"].iloc[0])
    outcome = "rounded to this" if moved else "stored exactly"
    ticks = ticks.assign(note=[outcome if each else f"next {format}" for each in is_stored])
    size = shrinking(18, 2.6 * max(12, ticks["text"].str.len().max()))

    def at(pixels: int) -> dict[str, Any]:
        return {"x": x, "y": alt.value(pixels)}

    def words(rows: pd.DataFrame, field: str, pixels: int, **style: Any) -> Any:
        marks = Plot(rows).mark_text(color=theme.INK, fontSize=size, **style)
        return marks.encode(**at(pixels), text=f"{field}:N")

    line = Plot(pd.DataFrame({"place": [-1.5], "end": [1.5]}))
    label = start.assign(text=f"{wanted}: " + start["text"])
    move = Plot(start.assign(end=0.0))
    return layered(
        line.mark_rule(color=theme.GREY, **theme.SILENT).encode(**at(56), x2="end"),
        Plot(ticks)
        .mark_rule(color=theme.INK, strokeWidth=2, **theme.SILENT)
        .encode(**at(44), y2=alt.value(68)),
        move.mark_rule(color=theme.RED, strokeWidth=6, **theme.SILENT).encode(**at(56), x2="end"),
        move.mark_point(
            shape="triangle-down", filled=True, size=260, opacity=1, color=theme.RED, **theme.SILENT
        ).encode(**at(36)),
        Plot(ticks[is_stored])
        .mark_circle(size=200, opacity=1, color=theme.BLUE, **theme.SILENT)
        .encode(**at(56)),
        words(label, "text", 12),
        words(ticks[is_stored], "text", 84, fontWeight="bold"),
        words(ticks[~is_stored], "text", 84),
        words(ticks, "note", 106, opacity=0.75),
        height=135,
    )
