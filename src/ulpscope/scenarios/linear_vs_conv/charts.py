"""Charts for the Linear and the 1×1 conv."""

import altair as alt
import pandas as pd

from ulpscope.text import number
from ulpscope.ui.charts import theme
from ulpscope.ui.charts.errors import decades, layered, log_axis
from ulpscope.ui.charts.plot import Plot, nominal

_MEASURES = {
    "mean_abs": "Mean gap",
    "max_abs": "Worst gap",
    "sum_abs": "Sum of gaps",
    "error": "Worst error",
}
# Each measure's line within a row, in pixels, and its label's side. Only the mean and the sum can
# share a line, since the mean is never the larger.
_PLACES = {"mean_abs": (-17, -1), "sum_abs": (-17, 1), "max_abs": (0, 1), "error": (17, 1)}
_ERROR_COLUMNS = ["version", "allowed", "max_abs"]
_SETTINGS = {
    (True, False): "Conv only|(default)",
    (False, False): "Neither",
    (False, True): "Linear only",
    (True, True): "Both",
}


def gaps_by_setting(
    settings: pd.DataFrame, versions: pd.DataFrame, conv_tf32: bool, matmul_tf32: bool
) -> theme.Chart:
    """Under each pair of flags: three measures of the gap, and the worse version's error."""
    flags = list(zip(settings["conv_tf32"], settings["matmul_tf32"], strict=True))
    errors = {(name, on): error for name, on, error in versions[_ERROR_COLUMNS].to_numpy()}
    named = settings.assign(
        setting=[_SETTINGS[pair] for pair in flags],
        error=[max(errors["Conv", conv], errors["Linear", matmul]) for conv, matmul in flags],
    )
    gaps = named.rename(columns=_MEASURES).melt(
        "setting", list(_MEASURES.values()), "series", "gap"
    )
    drawn = gaps[gaps["gap"] > 0]
    drawn = drawn.assign(label=drawn["gap"].map(number))
    x = log_axis(
        "gap",
        "Gap between them, or error against float64",
        decades(drawn["gap"], (1e-11, 100)),
    )
    y = nominal(
        "setting",
        title="TF32 allowed in (yours is shaded)",
        scale={"type": "band", "domain": list(_SETTINGS.values())},
        axis={"labelExpr": "split(datum.label, '|')"},
    )
    cues = theme.series("series", list(_MEASURES.values()), shapes=True)
    for cue in cues.values():
        cue["legend"]["columns"] = {"expr": "width < 480 ? 2 : 4"}
    return layered(
        Plot(pd.DataFrame({"setting": [_SETTINGS[conv_tf32, matmul_tf32]]}))
        .mark_rect(color=theme.GREY, opacity=0.18)
        .encode(y=y),
        Plot(named[["setting"]])
        .mark_rect(filled=False, stroke=theme.GREY, strokeWidth=1, opacity=0.4)
        .encode(y=y),
        *(
            layer
            for measure, (shift, side) in _PLACES.items()
            for rows in [drawn[drawn["series"] == _MEASURES[measure]]]
            for layer in (
                Plot(rows)
                .mark_point(filled=True, size=130, opacity=1, yOffset=shift)
                .encode(x=x, y=y, **cues),
                Plot(rows)
                .mark_text(
                    dy=shift, dx=10 * side, align="left" if side > 0 else "right", color=theme.INK
                )
                .encode(x=x, y=y, text="label:N"),
            )
        ),
        Plot(named[named["max_abs"] == 0][["setting"]])
        .mark_text(text="No gap: every output is equal", align="left", dy=-10, color=theme.INK)
        .encode(x=alt.value(8), y=y),
        height=theme.MAIN_HEIGHT,
    )
