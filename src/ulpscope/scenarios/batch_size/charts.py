"""Charts for the batch-size scenario."""

import altair as alt
import pandas as pd

from ulpscope.ui.charts import theme
from ulpscope.ui.charts.errors import decades, layered, log_axis, marked_lines, zeros_left_out
from ulpscope.ui.charts.plot import Plot, ordinal, quantitative, shrinking

_USUAL_ERRORS = (1e-7, 1e-2)
_BATCH_AXIS = ordinal("batch", axis={"labelAngle": 0})


def error_by_batch(batches: pd.DataFrame, chosen: int) -> theme.Chart:
    drawn = batches[batches["max_abs"] > 0]
    x = {
        **_BATCH_AXIS,
        "title": "Batch size (yours is shaded)",
        "scale": {"type": "band", "domain": sorted(set(batches["batch"]))},
    }
    domain = decades(drawn["max_abs"], _USUAL_ERRORS)
    y = log_axis("max_abs", "First sample's worst error against float64", domain)
    return layered(
        Plot(pd.DataFrame({"batch": [chosen]}))
        .mark_rect(color=theme.GREY, opacity=0.18)
        .encode(x=x),
        *marked_lines(drawn, list(dict.fromkeys(batches["series"])), x, y),
        Plot(drawn[drawn["tf32"]])
        .mark_text(text="TF32", dy=-13, color=theme.INK, fontSize=shrinking(15, 38))
        .encode(x=x, y=y),
        height=theme.MAIN_HEIGHT,
        notes=zeros_left_out(batches["max_abs"]),
    )


def error_by_stage(stages: pd.DataFrame) -> theme.Chart:
    drawn = stages[stages["rel_l2"] > 0][["stage", "series", "rel_l2"]]
    x = ordinal(
        "stage",
        title="After",
        scale={"domain": list(dict.fromkeys(stages["stage"]))},
        axis={"labelAngle": 0, "labelExpr": "split(replace(datum.label, ' ', '|'), '|')"},
    )
    y = log_axis("rel_l2", "Relative error", decades(drawn["rel_l2"], (1e-8, 1e-3)))
    return layered(
        *marked_lines(drawn, list(dict.fromkeys(stages["series"])), x, y),
        notes=zeros_left_out(stages["rel_l2"]),
    )


def kernel_map(cells: pd.DataFrame, size: int, batch: int) -> theme.Chart:
    """Clicking a cell selects its `size` and `batch`."""
    guessed = cells["source"] == "estimated"
    data = cells.assign(
        kernel=cells["tf32"].map({True: "TF32 (T)", False: "float32 (·)"}),
        mark=cells["tf32"].map({True: "T", False: "·"}) + guessed.map({True: "?", False: ""}),
    )
    position = {
        "x": {**_BATCH_AXIS, "title": "Batch size"},
        "y": ordinal("size", title="Input size"),
    }
    kernels = theme.series("kernel", ["float32 (·)", "TF32 (T)"])
    return layered(
        Plot(data)
        .mark_rect(fillOpacity=0.45, cursor="pointer")
        .encode(**position, **kernels)
        .add_params(alt.selection_point(name="cell", fields=["size", "batch"])),
        Plot(data).mark_text(color=theme.INK).encode(**position, text="mark:N"),
        Plot(data[(data["size"] == size) & (data["batch"] == batch)])
        .mark_rect(filled=False, stroke=theme.INK, strokeWidth=2)
        .encode(**position),
        notes=["? is an estimate from the nearest recorded shape"] * bool(guessed.any()),
    )


def first_sample_gaps(pixels: pd.DataFrame) -> theme.Chart:
    hidden = {"type": "ordinal", "axis": {"labels": False, "ticks": False}}
    colour = quantitative(
        "gap",
        scale={"scheme": theme.SEQUENTIAL_SCHEME, "zero": True},
        legend={"title": "Worst gap", "format": ".1e"},
    )
    return layered(
        Plot(pixels)
        .mark_rect()
        .encode(
            x={**hidden, "field": "column", "title": "Output column"},
            y={**hidden, "field": "row", "title": "Output row"},
            color=colour,
        )
    )
