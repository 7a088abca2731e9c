"""Charts of two training runs that drift apart."""

import math
from typing import Any

import altair as alt
import numpy as np
import pandas as pd

from ulpscope.lab import Result
from ulpscope.ui.charts import theme
from ulpscope.ui.charts.errors import decades, layered, log_axis
from ulpscope.ui.charts.heat_maps import compared_maps
from ulpscope.ui.charts.plot import Plot, quantitative

# Zero has no place on a log axis, so it gets the lowest tick, well below float64's rounding.
_ZERO = 1e-20
_LEAST_DISTANCE = 1e-19
_UNRELATED = math.sqrt(2)
_EPOCH_TICKS = (0, 10, 50, 200, 500, 1000, 2000)
_TWIN_COLOURS = (theme.CPU_COLOUR, theme.GPU_COLOUR)
_SEED_COLOURS = (theme.GREEN, theme.PURPLE, theme.ORANGE, theme.SKY, theme.GREY)


def distance_by_seed(result: Result, epochs: int) -> theme.Chart:
    distances = result.tables["distances"]
    lines = distances.assign(line="Seed " + distances["seed"].astype(str))
    return _distances(lines, epochs, _SEED_COLOURS, theme.MAIN_HEIGHT)


def distance_by_twin(result: Result) -> theme.Chart:
    distances = result.tables["distances"]
    lines = distances.assign(line=distances["twin"])
    columns = {"expr": "width < 420 ? 1 : 2"}  # a phone has room for only one of these names
    return _distances(lines, int(distances["epoch"].max()), theme.COLOURS, 440, columns)


def _distances(
    lines: pd.DataFrame, epochs: int, colours: tuple[str, ...], height: int, legend_columns: Any = 3
) -> theme.Chart:
    cues = theme.series("line", list(dict.fromkeys(lines["line"])), colours=colours, dashes=True)
    for cue in cues.values():
        cue["legend"]["columns"] = legend_columns
    lines = lines[np.isfinite(lines["distance"])]
    drawn = lines["distance"].clip(lower=_LEAST_DISTANCE).mask(lines["distance"] == 0, _ZERO)
    y = log_axis("drawn", "Distance between the weights", decades(drawn, (_ZERO, 100)), 6)
    y["axis"]["labelExpr"] = f"datum.value < {_LEAST_DISTANCE} ? '0' : {y['axis']['labelExpr']}"
    y["axis"]["values"] = sorted({_ZERO, *y["axis"]["values"]})
    unrelated = Plot(pd.DataFrame({"drawn": [_UNRELATED]})).encode(y=y)
    return layered(
        unrelated.mark_rule(color=theme.GREY, opacity=0.6),
        unrelated.mark_text(
            text="unrelated networks", align="left", x=4, dy=-9, color=theme.INK, opacity=0.8
        ),
        Plot(lines[["line", "epoch", "distance"]].assign(drawn=drawn))
        .mark_line(strokeWidth=2.5)
        .encode(x=_epoch_axis(epochs), y=y, **cues),
        height=height,
    )


def printed_errors(result: Result, epochs: int) -> theme.Chart:
    return _twin_curves(
        result, epochs, "printed_error", "Error against the target", theme.MAIN_HEIGHT
    )


def losses(result: Result, epochs: int) -> theme.Chart:
    return _twin_curves(result, epochs, "loss", "Loss of u", theme.DETAIL_HEIGHT)


def _twin_curves(result: Result, epochs: int, column: str, title: str, height: int) -> theme.Chart:
    curves = result.tables["curves"]
    seed = curves["seed"].iloc[0]
    shown = curves[(curves["seed"] == seed) & (curves[column] > 0) & np.isfinite(curves[column])]
    return (
        Plot(shown[["twin", "epoch", column]], height=height)
        .mark_line(strokeWidth=2)
        .encode(
            x=_epoch_axis(epochs),
            y=log_axis(column, f"{title}, seed {seed}", decades(shown[column], (0.5, 100))),
            **theme.series("twin", _twins(result), colours=_TWIN_COLOURS, dashes=True),
        )
    )


def spread_over_seeds(result: Result) -> theme.Chart:
    """Within a row the twins differ, and between rows the seeds do."""
    curves = result.tables["curves"]
    last = curves[(curves["epoch"] == curves["epoch"].max()) & np.isfinite(curves["printed_error"])]
    ends = Plot(last[["seed", "twin", "printed_error"]]).encode(
        x=alt.X("printed_error:Q", title="Error against the target, at the last epoch"),
        y=alt.Y("seed:O", title="Seed"),
    )
    cues = theme.series("twin", _twins(result), colours=_TWIN_COLOURS, shapes=True)
    return layered(
        ends.mark_line(color=theme.GREY).encode(detail="seed:N"),
        ends.mark_point(size=150, strokeWidth=2.5, opacity=1).encode(**cues),
    )


def solutions(result: Result) -> tuple[theme.Chart, ...]:
    titles = dict(zip(("first", "second"), _twins(result), strict=True))
    return compared_maps(result.tables["solutions"], titles, "x", "y")


def _twins(result: Result) -> list[str]:
    return list(dict.fromkeys(result.tables["curves"]["twin"]))


def _epoch_axis(epochs: int) -> dict[str, Any]:
    """A square-root scale gives room to the early epochs, and still has a place for 0."""
    ticks = [tick for tick in _EPOCH_TICKS if tick == 0 or epochs / 100 < tick <= epochs * 0.6]
    return quantitative(
        "epoch",
        title="Epoch (square-root scale)",
        scale={"type": "sqrt", "domain": [0, epochs], "nice": False},
        axis={"values": [*ticks, epochs], "format": ",d"},
    )
