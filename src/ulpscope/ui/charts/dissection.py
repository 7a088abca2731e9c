"""Charts that follow one output of a matmul or conv through its sum."""

import altair as alt
import numpy as np
import pandas as pd

from ulpscope.arithmetic.formats import Floats
from ulpscope.text import number
from ulpscope.ui.charts import theme
from ulpscope.ui.charts.errors import layered
from ulpscope.ui.charts.plot import Plot

_GRID_ROWS, _GRID_COLUMNS = 8, 32
_SMALL_HEIGHT = 230
_MOST_POINTS = 256
_MOST_DIVIDERS = 32
_SCIENTIFIC = {"labelExpr": "datum.value ? format(datum.value, '.2~e') : '0'"}


def first_outputs(output: Floats) -> theme.Chart:
    """The first outputs in memory order. Clicking one selects its flat `index`."""
    values = output.flat[: _GRID_ROWS * _GRID_COLUMNS].astype(float)
    index = np.arange(len(values))
    cells = pd.DataFrame(
        {
            "index": index,
            "row": index // _GRID_COLUMNS * _GRID_COLUMNS,
            "column": index % _GRID_COLUMNS,
            # An output that overflowed is drawn as 0, so that it can still be clicked.
            "value": np.nan_to_num(values, nan=0, posinf=0, neginf=0),
        }
    )
    picked = {"param": "output", "empty": False}
    return layered(
        Plot(cells)
        .mark_rect(cursor="pointer", stroke=theme.INK)
        .encode(
            x=alt.X("column:O", title=None, axis={"labelAngle": 0, "labelOverlap": True}),
            y=alt.Y("row:O", title="Outputs from"),
            color=alt.Color(
                "value:Q",
                scale={"scheme": theme.DIVERGING_SCHEME, "domainMid": 0},
                legend={"title": "Value", "format": ".3~g"},
            ),
            strokeWidth={"condition": {**picked, "value": 3}, "value": 0.1},
            tooltip=["index:Q"],
        )
        .add_params(alt.selection_point(name="output", fields=["index"])),
        height=80 + 20 * cells["row"].nunique(),
    )


def error_sources(errors: dict[str, float]) -> theme.Chart:
    """Each named part of an output's error, by size."""
    data = pd.DataFrame({"source": list(errors), "error": list(errors.values())})
    data = data.assign(size=data["error"].abs(), text=data["error"].map(number))
    x = alt.X(
        "size:Q",
        title="Size of the error",
        scale={"domain": [0, 1.3 * data["size"].max() or 1]},
        axis={**_SCIENTIFIC, "tickCount": 3},
    )
    y = alt.Y("source:N", title=None, sort=None)
    return layered(
        Plot(data).mark_bar(color=theme.GPU_COLOUR).encode(x=x, y=y),
        Plot(data).mark_text(align="left", dx=5, color=theme.INK).encode(x=x, y=y, text="text:N"),
        height=_SMALL_HEIGHT,
    )


def step_errors(steps: pd.DataFrame) -> theme.Chart:
    """What each step lost. A long sum's steps are added up in equal groups."""
    group = -(-len(steps) // _MOST_POINTS)
    first = np.arange(len(steps)) // group * group
    data = steps["error"].groupby(first).sum().rename_axis("step").reset_index()
    # Each slice or lane numbers its own steps from 0.
    starts = np.flatnonzero(steps["step"] == 0)[1:]
    dividers = pd.DataFrame({"step": starts - 0.5 if len(starts) < _MOST_DIVIDERS else []})
    notes = [f"Each point adds up {group} steps"] * (group > 1)
    notes += ["A line starts a new slice or lane"] * (not dividers.empty)
    return layered(
        Plot(dividers).mark_rule(color=theme.GREY).encode(x="step:Q"),
        Plot(data)
        .mark_point(filled=True, color=theme.CPU_COLOUR, opacity=1)
        .encode(
            x=alt.X(
                "step:Q",
                title="Step",
                scale={"padding": 8, "nice": False},
                axis={"format": "d", "tickMinStep": 1},
            ),
            y=alt.Y("error:Q", title="Error added", axis={**_SCIENTIFIC, "tickCount": 4}),
        ),
        height=_SMALL_HEIGHT,
        notes=notes,
    )
