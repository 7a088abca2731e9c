"""Charts for TF32 beside the other formats."""

import pandas as pd

from ulpscope.text import right_to, times
from ulpscope.ui.charts import theme
from ulpscope.ui.charts.bars import Bar, error_bars, worded_bars
from ulpscope.ui.charts.errors import (
    decades,
    error_y,
    layered,
    log_axis,
    marked_lines,
    zeros_left_out,
)
from ulpscope.ui.charts.plot import quantitative

_NAMES = {"FP32": "TF32 off", "TF32": "TF32 on", "FP16": "float16", "BF16": "bfloat16"}


def format_errors(formats: pd.DataFrame, chosen: str) -> theme.Chart:
    """Each format's relative error. The chosen one stands out."""
    bars = [
        Bar(
            f"{_NAMES[name]}: {'overflows' if overflowed else right_to(error)}",
            error,
            theme.FORMAT_COLOURS[name],
            name == chosen,
        )
        for name, error, overflowed in formats[["format", "rel_l2", "non_finite"]].to_numpy()
    ]
    return error_bars(bars, "Typical error", (1e-8, 1e-1), relative=True)


def error_by_terms(table: pd.DataFrame) -> theme.Chart:
    shown = table[table["format"].isin(["FP32", "TF32"])]
    errors = shown["rel_l2"].astype(float)
    drawn = shown.assign(series=shown["format"].map(_NAMES), rel_l2=errors)[errors > 0]
    x = log_axis("terms", "Products in each output", decades(table["terms"]))
    y = error_y("rel_l2", "Typical error", decades(drawn["rel_l2"], (1e-8, 1e-3)))
    lines = marked_lines(drawn, list(_NAMES.values()), x, y)
    return layered(*lines, notes=zeros_left_out(errors))


def speed_ups(timings: pd.DataFrame) -> theme.Chart:
    speeds = timings["speed_up"]
    bars = [
        Bar(f"{label}: {times(speed)} as fast", speed, theme.FORMAT_COLOURS["TF32"])
        for label, speed in zip(timings["label"], speeds, strict=True)
    ]
    x = quantitative(
        "size",
        title="Speed with TF32 on: longer is better",
        scale={"domain": [0, 1.1 * max(1, *speeds)]},
        axis={"labelExpr": "datum.label + '×'", "tickCount": 4},
    )
    return worded_bars(bars, x, [""] * len(bars))
