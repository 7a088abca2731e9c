"""Charts for TF32 beside the other formats."""

import numpy as np
import pandas as pd

from ulpscope.text import number, times
from ulpscope.ui.charts import theme
from ulpscope.ui.charts.errors import (
    decades,
    error_distribution,
    layered,
    log_axis,
    marked_lines,
    zeros_left_out,
)
from ulpscope.ui.charts.plot import Plot, nominal, quantitative

_COLOURS = list(theme.FORMAT_COLOURS.values())


def format_errors(errors: pd.DataFrame, formats: pd.DataFrame, chosen: str) -> theme.Chart:
    """How each format's errors are spread, with a line at the figure that the finding quotes."""
    spread = error_distribution(
        errors,
        title=f"Relative error against float64 ({chosen} is shaded)",
        covering=(1e-10, 1e-1),
        colours=_COLOURS,
        filled=[chosen],
        height=theme.MAIN_HEIGHT,
    )
    quoted = formats[formats["format"].isin(["FP32", "TF32"]) & (formats["rel_l2"] > 0)]
    quoted = quoted[["format", "rel_l2"]].assign(
        text=quoted["format"] + " overall: " + quoted["rel_l2"].map(number).astype(str),
        top=np.where(quoted["format"] == "FP32", 8, 26),
    )
    lines = Plot(quoted)
    x, top = quantitative("rel_l2"), quantitative("top", scale=None)
    spread.layer += [
        lines.mark_rule(color=theme.INK, strokeDash=[3, 3]).encode(x=x),
        lines.mark_text(color=theme.INK, align="right", dx=-5).encode(x=x, y=top, text="text:N"),
    ]
    return spread


def error_by_terms(table: pd.DataFrame) -> theme.Chart:
    errors = table["rel_l2"].astype(float)
    drawn = table.assign(series=table["format"], rel_l2=errors)[errors > 0]
    x = log_axis("terms", "Terms per sum (K)", decades(table["terms"]))
    y = log_axis("rel_l2", "Relative error", decades(drawn["rel_l2"], (1e-8, 1e-2)))
    overflowed = int(errors.isna().sum())
    return layered(
        *marked_lines(drawn, list(theme.FORMAT_COLOURS), x, y, _COLOURS),
        height=theme.MAIN_HEIGHT,
        notes=[
            *zeros_left_out(errors),
            *[f"Overflowed, not drawn: {overflowed} of {len(errors)} points"] * bool(overflowed),
        ],
    )


def speed_ups(timings: pd.DataFrame) -> theme.Chart:
    data = timings.assign(text=timings["speed_up"].map(times))
    x = quantitative(
        "speed_up",
        title="Speed with TF32 ÷ speed without",
        scale={"domain": [0, 1.15 * max(1, *timings["speed_up"])]},
    )
    y = nominal("label", title=None, sort=None)
    return layered(
        Plot(data).mark_bar(color=theme.FORMAT_COLOURS["TF32"]).encode(x=x, y=y),
        Plot(data).mark_text(align="left", dx=5, color=theme.INK).encode(x=x, y=y, text="text:N"),
        height=70 + 35 * len(data),
    )
