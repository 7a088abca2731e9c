"""The error after each layer of a model."""

from typing import Any

import altair as alt
import numpy as np
import pandas as pd

from ulpscope.lab.guesses import probably_if
from ulpscope.ui.charts import theme
from ulpscope.ui.charts.errors import decades, error_y, layered
from ulpscope.ui.charts.plot import Plot, quantitative

_USUAL_ERRORS = (1e-8, 1e-2)


def layer_errors(layers: pd.DataFrame, chosen: str, series: str) -> theme.Chart:
    """The names are too long for an axis, so only the chosen one is written. A click picks one."""
    layers = layers.assign(position=np.arange(1, len(layers) + 1))
    errors = layers[["cpu_error", "gpu_error"]]
    low, high = domain = decades(errors.to_numpy().ravel(), _USUAL_ERRORS)
    probably = probably_if(layers["used_tf32"] & layers["tf32_guessed"])
    names = ["CPU", series, f"{series}, in a layer that {probably}used TF32"]
    on_cpu = layers.assign(side=names[0], kind=names[0], error=errors["cpu_error"].clip(low, high))
    on_device = layers.assign(
        side=names[1],
        kind=np.where(layers["used_tf32"], names[2], names[1]),
        error=errors["gpu_error"].clip(low, high),
    )
    points = pd.concat([on_cpu, on_device])[["position", "side", "kind", "error", "used_tf32"]]
    x = quantitative(
        "position",
        title="Layers, in the order that they finish",
        scale={"domain": [0.5, len(layers) + 0.5], "nice": False, "zero": False},
        axis={"grid": False, "tickMinStep": 1, "tickCount": 10, "format": "d"},
    )
    y = error_y("error", "Error so far", domain)
    shown = names if layers["used_tf32"].any() else names[:2]
    cues = theme.series("kind", shown, colours=(theme.BLUE, theme.RED, theme.INK), shapes=True)
    small = 45 if len(layers) < 80 else 12
    marked = layers.loc[layers["layer"] == chosen, ["position", "layer"]]
    align: Any = "left" if (marked["position"] <= len(layers) / 2).all() else "right"
    columns = layers[["position", "layer"]].assign(start=layers["position"] - 0.5)
    notes = []
    if (errors == 0).any(axis=None):
        notes.append("An exact layer is drawn at the bottom edge")
    if np.isinf(errors).any(axis=None):
        notes.append("A layer with NaN or infinity is drawn at the top edge")
    return layered(
        *(
            Plot(points[points["side"] == name])
            .mark_line(color=colour, strokeWidth=1.5, **theme.SILENT)
            .encode(x=x, y=y)
            for name, colour in zip(names, (theme.BLUE, theme.RED), strict=False)
        ),
        Plot(points)
        .mark_point(
            filled=True,
            opacity=1,
            size={"expr": f"datum.used_tf32 && datum.side != 'CPU' ? {small + 40} : {small}"},
            **theme.SILENT,
        )
        .encode(x=x, y=y, **cues),
        Plot(marked).mark_rule(color=theme.INK, strokeDash=[3, 3], **theme.SILENT).encode(x=x),
        Plot(marked)
        .mark_text(color=theme.INK, y=-8, align=align, limit={"expr": "width / 2"})
        .encode(x=x, text="layer:N"),
        Plot(columns.assign(end=columns["start"] + 1))
        .mark_rect(color="transparent", cursor="pointer")
        .encode(x=x | {"field": "start"}, x2="end", tooltip="layer:N", description="layer:N")
        .add_params(alt.selection_point(name="column", fields=["position"])),
        height=theme.MAIN_HEIGHT,
        notes=notes,
    )
