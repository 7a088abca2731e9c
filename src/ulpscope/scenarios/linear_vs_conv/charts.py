"""Charts for the Linear and the 1×1 conv."""

import altair as alt
import pandas as pd

from ulpscope.text import number
from ulpscope.ui.charts import theme
from ulpscope.ui.charts.errors import decades, layered, log_axis
from ulpscope.ui.charts.plot import Plot, nominal

_MEASURES = {"mean_abs": "Mean gap", "max_abs": "Worst gap", "sum_abs": "Sum of gaps"}
_SETTINGS = {
    (True, False): "Conv only|(default)",
    (False, False): "Neither",
    (False, True): "Linear only",
    (True, True): "Both",
}


def gaps_by_setting(settings: pd.DataFrame, conv_tf32: bool, matmul_tf32: bool) -> theme.Chart:
    """Three ways to report the gap between the two versions, under each pair of flags."""
    flags = zip(settings["conv_tf32"], settings["matmul_tf32"], strict=True)
    named = settings.assign(setting=[_SETTINGS[pair] for pair in flags])
    gaps = named.rename(columns=_MEASURES).melt(
        "setting", list(_MEASURES.values()), "series", "gap"
    )
    drawn = gaps[gaps["gap"] > 0]
    drawn = drawn.assign(label=drawn["gap"].map(number))
    x = log_axis("gap", "Gap between Linear and conv", decades(drawn["gap"], (1e-10, 10)))
    y = nominal(
        "setting",
        title="TF32 allowed in (yours is shaded)",
        scale={"type": "band", "domain": list(_SETTINGS.values())},
        axis={"labelExpr": "split(datum.label, '|')"},
    )
    cues = theme.series("series", list(_MEASURES.values()), shapes=True)
    is_worst = drawn["series"] == _MEASURES["max_abs"]
    return layered(
        Plot(pd.DataFrame({"setting": [_SETTINGS[conv_tf32, matmul_tf32]]}))
        .mark_rect(color=theme.GREY, opacity=0.18)
        .encode(y=y),
        Plot(drawn).mark_point(filled=True, size=130, opacity=1).encode(x=x, y=y, **cues),
        # The worst gap can lie close to either neighbour, so its label goes on the other side.
        *(
            Plot(rows).mark_text(dy=shift, color=theme.INK).encode(x=x, y=y, text="label:N")
            for rows, shift in ((drawn[is_worst], 16), (drawn[~is_worst], -15))
        ),
        Plot(named[named["max_abs"] == 0][["setting"]])
        .mark_text(text="No gap: every output is equal", align="left", color=theme.INK)
        .encode(x=alt.value(8), y=y),
        height=theme.MAIN_HEIGHT,
    )
