"""Charts of two training runs that drift apart."""

import math
from typing import Any

import altair as alt
import numpy as np
import pandas as pd

from ulpscope.lab import Result
from ulpscope.scenarios.training_drift.findings import gap_in_words
from ulpscope.ui.charts import theme
from ulpscope.ui.charts.errors import decades, error_y, layered, log_axis
from ulpscope.ui.charts.heat_maps import compared_maps
from ulpscope.ui.charts.labels import end_labels
from ulpscope.ui.charts.plot import Plot, quantitative, shrinking

# Zero has no place on a log axis, so it gets the lowest tick, well below the least gap drawn.
_ZERO_IN_FLOAT32, _ZERO_IN_FLOAT64 = 1e-12, 1e-20
_UNRELATED = math.sqrt(2)
_EPOCH_TICKS = (0, 1, 5, 10, 50, 200, 500, 1000, 2000)
_LABEL_WIDTH, _LABEL_HEIGHT = 0.45, 0.15  # of the large words, as shares of the plot
_TWIN_COLOURS = (theme.CPU_COLOUR, theme.GPU_COLOUR)
_SEED_COLOURS = (theme.RED, theme.PURPLE, theme.GREEN, theme.SKY, theme.GREY)


def distance_by_seed(result: Result, epochs: int) -> theme.Chart:
    """The first seed's line is the finding's, so it is the boldest, and says where it ends."""
    distances = result.tables["distances"]
    lines = distances.assign(series="Seed " + distances["seed"].astype(str))
    first = lines[lines["seed"] == lines["seed"].iloc[0]]
    layers, drawn, place = _distances(lines, epochs, _SEED_COLOURS)
    own = drawn.loc[drawn.index.intersection(first.index)]
    marked = pd.concat([own[own["distance"] > 0].head(1), own.tail(1)]).drop_duplicates()
    layers += [
        Plot(own).mark_line(strokeWidth=5, color=_SEED_COLOURS[0]).encode(**place),
        Plot(marked).mark_circle(size=220, opacity=1, color=theme.INK).encode(**place),
    ]
    words = Plot(_labels(marked, epochs, place["y"]["scale"]["domain"])).mark_text(
        align={"expr": "datum.runs_left ? 'right' : 'left'"},
        dx={"expr": "datum.runs_left ? -6 : 12"},
        dy=28 if own["distance"].any() else -24,  # under the line, unless that lies on the axis
        color=theme.INK,
        fontWeight="bold",
        fontSize=shrinking(28, 30),
    )
    return layered(*layers, words.encode(**place, text="text:N"), height=theme.MAIN_HEIGHT)


def _labels(marked: pd.DataFrame, epochs: int, domain: list[float]) -> pd.DataFrame:
    """Each runs towards the chart's middle. The first is left out if it would touch the last."""
    across = np.sqrt(marked["epoch"] / epochs)
    labels = marked.assign(text=marked["distance"].map(gap_in_words), runs_left=across > 0.5)
    starts = across - _LABEL_WIDTH * labels["runs_left"]
    heights = np.log(marked["drawn"]) / np.log(domain[1] / domain[0])
    if starts.max() - starts.min() < _LABEL_WIDTH and heights.max() - heights.min() < _LABEL_HEIGHT:
        return labels.tail(1)
    return labels


def distance_by_twin(result: Result) -> theme.Chart:
    distances = result.tables["distances"]
    lines = distances.assign(series=distances["twin"])
    layers, _, _ = _distances(lines, int(distances["epoch"].max()), theme.COLOURS)
    return layered(*layers, height=480)


def _distances(
    lines: pd.DataFrame, epochs: int, colours: tuple[str, ...]
) -> tuple[list[Any], pd.DataFrame, dict[str, Any]]:
    """The layers, their table, and their x and y."""
    names = list(dict.fromkeys(lines["series"]))
    cues = theme.series("series", names, colours=colours, dashes=True, legend=False)
    lines = lines[np.isfinite(lines["distance"])]
    gaps = lines["distance"]
    zero = _ZERO_IN_FLOAT64 if gaps[gaps > 0].min() < 10 * _ZERO_IN_FLOAT32 else _ZERO_IN_FLOAT32
    drawn = lines[["series", "epoch", "distance"]].assign(
        drawn=gaps.clip(lower=10 * zero).mask(gaps == 0, zero)
    )
    y = error_y("drawn", "Gap between the runs' weights", decades(drawn["drawn"], (zero, 100)), 6)
    y["axis"]["labelExpr"] = f"datum.value < {2 * zero} ? 'equal' : {y['axis']['labelExpr']}"
    y["axis"]["values"] = sorted({zero, *(tick for tick in y["axis"]["values"] if tick <= 1)})
    x = _epoch_axis(epochs)
    unrelated = Plot(pd.DataFrame({"drawn": [_UNRELATED]})).encode(y=y)
    layers = [
        unrelated.mark_rule(color=theme.GREY, opacity=0.6),
        unrelated.mark_text(
            text="unrelated networks, with any seed",
            align="left",
            x=12,
            dy=-12,
            color=theme.INK,
            opacity=0.8,
        ),
        Plot(drawn).mark_line(strokeWidth=2).encode(x=x, y=y, **cues),
        *end_labels(drawn, x, y, cues),
    ]
    return layers, drawn, {"x": x, "y": y}


def first_weight_gap(result: Result, epochs: int) -> theme.Chart:
    gaps = result.tables["first-weight-gaps"]
    is_apart = gaps["gap"] > 0
    drawn = gaps.assign(stretch=(~is_apart).cumsum())[is_apart]
    y = error_y("gap", "Gap in this weight", decades(drawn["gap"], (1e-9, 1)), 6, relative=False)
    line = Plot(drawn).mark_line(point={"color": _SEED_COLOURS[0]}, color=_SEED_COLOURS[0])
    note = "Where the line breaks or stops, its two values were equal again"
    notes = [note] if (gaps["gap"] == 0).any() else []
    return layered(line.encode(x=_epoch_axis(epochs), y=y, detail="stretch:N"), notes=notes)


def twin_curves(result: Result, epochs: int, column: str, title: str) -> theme.Chart:
    curves = result.tables["curves"]
    seed = curves["seed"].iloc[0]
    shown = curves[(curves["seed"] == seed) & (curves[column] > 0) & np.isfinite(curves[column])]
    lines = shown[["epoch", column]].assign(series=shown["twin"])
    x = _epoch_axis(epochs)
    y = log_axis(column, f"{title} (lower is better)", decades(shown[column], (0.5, 100)))
    cues = theme.series("series", _twins(result), colours=_TWIN_COLOURS, dashes=True, legend=False)
    curve = Plot(lines).mark_line(strokeWidth=2).encode(x=x, y=y, **cues)
    return layered(curve, *end_labels(lines, x, y, cues))


def spread_over_seeds(result: Result) -> theme.Chart:
    """Within a row the twins differ, and between rows the seeds do."""
    curves = result.tables["curves"]
    last = curves[(curves["epoch"] == curves["epoch"].max()) & np.isfinite(curves["printed_error"])]
    ends = Plot(last[["seed", "twin", "printed_error"]]).encode(
        x=alt.X("printed_error:Q", title="Final score (further left is better)"),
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
        title="Epoch",
        scale={"type": "sqrt", "domain": [0, epochs], "nice": False},
        axis={"values": [*ticks, epochs], "format": ",d"},
    )
