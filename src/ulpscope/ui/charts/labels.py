"""Names written beside their lines, so that nobody has to match colours against a legend.

`end_labels` takes a table with the column "series", the chart's x and y channels, and the cues
of `theme.series(..., legend=False)`.
"""

import math
import textwrap
from collections.abc import Sequence
from typing import Any

import altair as alt
import pandas as pd

from ulpscope.ui.charts import theme
from ulpscope.ui.charts.plot import Plot

Channel = dict[str, Any]

_LETTERS_IN_A_LINE = 14  # of a label in the margin, which a phone must have room for
_LINE_SHARE = 0.085  # a line of text, as a share of a plot's height


def end_labels(
    data: pd.DataFrame, x: Channel, y: Channel, cues: dict[str, Channel]
) -> list[alt.Chart]:
    """Layers that name each line in the right margin, level with its end."""
    ends = data.sort_values(x["field"], kind="stable").groupby("series").tail(1)
    ends = ends.assign(place=_shares(ends, y, data)).sort_values("place", ascending=False)
    lines = [textwrap.wrap(name, _LETTERS_IN_A_LINE) for name in ends["series"]]
    labels = pd.DataFrame(
        {
            "series": list(ends["series"]),
            "text": ["\n".join(each) for each in lines],
            "top": kept_apart(list(1 - ends["place"]), [_LINE_SHARE * len(n) for n in lines]),
        }
    )
    level = {"y": {"expr": "datum.top * height"}, **theme.SILENT}
    marks = {name: cues[name] for name in ("color", "shape") if name in cues}
    return [
        Plot(labels)
        .mark_point(x={"expr": "width + 16"}, filled=True, size=80, opacity=1, **level)
        .encode(**marks),
        Plot(labels)
        .mark_text(x={"expr": "width + 26"}, align="left", lineBreak="\n", color=theme.INK, **level)
        .encode(text="text:N"),
    ]


def kept_apart(wanted: Sequence[float], sizes: Sequence[float]) -> list[float]:
    """Rising places near the `wanted` ones, each `size` clear of the next, and none past 1."""
    places = list(wanted)
    for at in range(1, len(places)):
        places[at] = max(places[at], places[at - 1] + sizes[at - 1])
    limit = 1.0
    for at in reversed(range(len(places))):
        places[at] = min(places[at], limit)
        limit = places[at] - sizes[at - 1]
    return places


def _shares(rows: pd.DataFrame, channel: Channel, data: pd.DataFrame) -> list[float]:
    """How far along the channel's axis each row lies, from 0 to 1."""
    scale, field = channel.get("scale", {}), channel["field"]
    if rows.empty:
        return []

    def stretch(value: Any) -> float:
        if scale.get("type") == "symlog":
            return math.copysign(math.log1p(abs(value) / scale.get("constant", 1)), value)
        return math.log(value) if scale.get("type") == "log" else float(value)

    low, high = map(stretch, scale.get("domain") or (data[field].min(), data[field].max()))
    return [(stretch(value) - low) / (high - low or 1) for value in rows[field]]
