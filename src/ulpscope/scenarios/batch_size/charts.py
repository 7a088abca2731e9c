"""Charts for the batch-size scenario."""

import altair as alt
import pandas as pd

from ulpscope.ui.charts import theme
from ulpscope.ui.charts.errors import decades, error_y, layered, marked_lines, zeros_left_out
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
    y = error_y("max_abs", "This sample's worst error", domain, relative=False)
    marked = drawn[drawn["tf32"] | drawn["guessed"]]
    marked = marked.assign(mark=_marks(marked, "TF32", ""))
    return layered(
        Plot(pd.DataFrame({"batch": [chosen]}))
        .mark_rect(color=theme.GREY, opacity=0.18)
        .encode(x=x),
        *marked_lines(drawn, list(dict.fromkeys(batches["series"])), x, y),
        Plot(marked)
        .mark_text(dy=-13, color=theme.INK, fontSize=shrinking(15, 42))
        .encode(x=x, y=y, text="mark:N"),
        height=theme.MAIN_HEIGHT,
        notes=zeros_left_out(batches["max_abs"]) + _guess_note(batches),
    )


def _marks(rows: pd.DataFrame, tf32: str, float32: str) -> list[str]:
    pairs = zip(rows["tf32"], rows["guessed"], strict=True)
    return [(tf32 if used else float32) + "?" * guessed for used, guessed in pairs]


def _guess_note(rows: pd.DataFrame) -> list[str]:
    return ["? is a guess: no real GPU was tried there"] * bool(rows["guessed"].any())


def error_by_stage(stages: pd.DataFrame) -> theme.Chart:
    drawn = stages[stages["rel_l2"] > 0][["stage", "series", "rel_l2"]]
    x = ordinal(
        "stage",
        title="After",
        scale={"domain": list(dict.fromkeys(stages["stage"]))},
        axis={"labelAngle": 0, "labelExpr": "split(replace(datum.label, ' ', '|'), '|')"},
    )
    y = error_y("rel_l2", "Typical error", decades(drawn["rel_l2"], (1e-8, 1e-3)))
    return layered(
        *marked_lines(drawn, list(dict.fromkeys(stages["series"])), x, y),
        notes=zeros_left_out(stages["rel_l2"]),
    )


def kernel_map(
    cells: pd.DataFrame, size: int, batch: int, size_title: str = "Input size"
) -> theme.Chart:
    """Clicking a cell selects its `size` and `batch`. One that can't run is not filled."""
    data = cells.assign(
        kernel=cells["tf32"].map({True: "TF32", False: "float32"}),
        mark=_marks(cells, "TF32", "·"),
    )
    position = {
        "x": {**_BATCH_AXIS, "title": "Batch size"},
        "y": ordinal("size", title=size_title),
    }
    kernels = theme.series("kernel", ["float32", "TF32"], legend=False)
    return layered(
        Plot(data[data["can_run"]])
        .mark_rect(fillOpacity=0.45, cursor="pointer")
        .encode(**position, **kernels)
        .add_params(alt.selection_point(name="cell", fields=["size", "batch"])),
        Plot(data)
        .mark_text(color=theme.INK, fontSize=shrinking(13, 45))
        .encode(**position, text="mark:N"),
        Plot(data[(data["size"] == size) & (data["batch"] == batch)])
        .mark_rect(filled=False, stroke=theme.INK, strokeWidth=2)
        .encode(**position),
        notes=_guess_note(cells)
        + ["Unfilled: too large to run here"] * (not data["can_run"].all()),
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
