"""A few bars, each under a line that says what it shows."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import pandas as pd

from ulpscope.text import number
from ulpscope.ui.charts import theme
from ulpscope.ui.charts.errors import Domain, decades, error_x, layered
from ulpscope.ui.charts.plot import Plot, nominal

_THICKNESS = 22


class Bar(NamedTuple):
    words: str
    size: float
    colour: str
    is_main: bool = True  # otherwise it is there for comparison, and is fainter


def error_bars(bars: Sequence[Bar], title: str, covering: Domain, *, relative: bool) -> theme.Chart:
    """An error of zero, or one that is not finite, has its words and no bar."""
    domain = decades((bar.size / factor for bar in bars for factor in (2, 0.2)), covering)
    x = error_x("size", title, domain, most_ticks=4, relative=relative)
    return worded_bars(bars, x, [number(bar.size) for bar in bars])


def worded_bars(bars: Sequence[Bar], x: dict[str, Any], figures: Sequence[str]) -> theme.Chart:
    """`x` is the channel of the field "size". Each bar ends in its figure."""
    rows = pd.DataFrame(bars).assign(
        row=range(len(bars)), figure=figures, start=x["scale"]["domain"][0]
    )
    drawn = rows[(rows["size"] > 0) & (rows["size"] < math.inf)]
    y = nominal("row", axis=None, scale={"domain": list(range(len(bars)))})
    below: Any = {"yOffset": _THICKNESS / 2}
    return layered(
        Plot(drawn)
        .mark_rule(strokeWidth=_THICKNESS, opacity={"expr": "datum.is_main ? 1 : 0.4"}, **below)
        .encode(x=x, x2="start", y=y, color=nominal("colour", scale=None)),
        Plot(drawn)
        .mark_text(align="left", dx=5, color=theme.INK, **below, **theme.SILENT)
        .encode(x=x, y=y, text="figure:N"),
        Plot(rows)
        .mark_text(
            x=2,
            dy=-14,
            align="left",
            color=theme.INK,
            fontSize={"expr": "clamp(width / 21, 13, 22)"},
            fontWeight={"expr": "datum.is_main ? 'bold' : 'normal'"},
        )
        .encode(y=y, text="words:N"),
        height=theme.MAIN_HEIGHT,
    )
