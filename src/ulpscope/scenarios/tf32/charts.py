"""Charts for TF32 beside the other formats."""

import altair as alt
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
    is_drawn = ((errors["series"] == chosen) & (errors["kind"] == "bin")).any()
    shading = f"{chosen} is shaded" if is_drawn else f"{chosen} has none"
    spread = error_distribution(
        errors,
        title=f"Relative error against float64 ({shading})",
        relative=True,
        covering=(1e-10, 1e-1),
        colours=_COLOURS,
        filled=[chosen],
        height=theme.MAIN_HEIGHT,
    )
    quoted = formats[formats["format"].isin(["FP32", "TF32"]) & (formats["rel_l2"] > 0)]
    quoted = quoted[["format", "rel_l2"]].assign(
        text=quoted["format"] + " overall: " + quoted["rel_l2"].map(number).astype(str),
    )
    lines = Plot(quoted)
    x = quantitative("rel_l2")
    # The labels sit above the curves and face apart, but a phone has no room to the right of 1e-4.
    tf32_side = "width < 480 && datum.rel_l2 > 5e-5 ? 'center' : 'left'"
    label = lines.mark_text(
        color=theme.INK,
        baseline="bottom",
        align={"expr": f"datum.format == 'FP32' ? 'right' : {tf32_side}"},
        dx={"expr": "datum.format == 'FP32' ? -4 : 4"},
    )
    spread.layer += [
        lines.mark_rule(color=theme.INK, strokeDash=[3, 3]).encode(x=x),
        label.encode(x=x, y=alt.value(-1), text="text:N"),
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
