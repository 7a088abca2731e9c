"""Charts for the batch-size scenario."""

import altair as alt
import pandas as pd

from ulpscope.lab import Result
from ulpscope.text import correct_digits, right_to
from ulpscope.ui.charts import theme
from ulpscope.ui.charts.distribution import distribution_chart
from ulpscope.ui.charts.errors import decades, error_y, layered, marked_lines, zeros_left_out
from ulpscope.ui.charts.plot import Plot, bare, nominal, ordinal, shrinking

_BATCH_AXIS = ordinal("batch", axis={"labelAngle": 0})
_COLOURS = {True: theme.FORMAT_COLOURS["TF32"], False: theme.SKY}  # by whether TF32 was used
_MOST_DIGITS = 8  # digits: float32 has no more


def distribution(result: Result) -> theme.Chart:
    alone, in_batch = (_COLOURS[bool(result.metrics[f"used_tf32{n}"])] for n in ("_alone", ""))
    return distribution_chart(result.tables, (theme.CPU_COLOUR, alone, in_batch))


def digits_by_batch(batches: pd.DataFrame, chosen: int) -> theme.Chart:
    """The device's correct digits in each batch. As in the distribution, further left is better.

    Clicking a row selects its `batch`.
    """
    own = batches[batches["series"] != "CPU"]
    errors, marks = own["rel_l2"], _marks(own, ", TF32", "")
    data = own[["batch"]].assign(
        digits=[min(correct_digits(e), _MOST_DIGITS) if e else _MOST_DIGITS for e in errors],
        words=[
            right_to(error).removeprefix("right to about ") + mark
            for error, mark in zip(errors, marks, strict=True)
        ],
        colour=own["tf32"].map(_COLOURS),
        is_chosen=own["batch"] == chosen,
    )
    rows = Plot(data.assign(label="Batch of " + data["batch"].astype(str) + ": " + data["words"]))
    x = bare("digits", _MOST_DIGITS + 0.5, -1.5 * _MOST_DIGITS)  # with room for the words
    y = {**_BATCH_AXIS, "title": "Batch size"}
    return layered(
        rows.mark_circle(size=200, opacity=1, **theme.SILENT).encode(
            x=x, y=y, color=nominal("colour", scale=None)
        ),
        rows.mark_text(align="left", dx=12, color=theme.INK, **theme.SILENT).encode(
            x=x, y=y, text="words:N"
        ),
        rows.mark_rect(
            fill="transparent",
            stroke=theme.INK,
            strokeOpacity={"expr": "datum.is_chosen ? 1 : 0"},
            cursor="pointer",
        )
        .encode(y=y, tooltip="label:N", description="label:N")
        .add_params(alt.selection_point(name="swept", fields=["batch"])),
        height=theme.KEYED_HEIGHT,
        notes=["? marks a guess"] if own["guessed"].any() else [],
    )


def _marks(rows: pd.DataFrame, tf32: str, float32: str) -> list[str]:
    pairs = zip(rows["tf32"], rows["guessed"], strict=True)
    return [(tf32 if used else float32) + ("?" if guessed else "") for used, guessed in pairs]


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
    notes = ["? is a guess: no real GPU was tried"] if cells["guessed"].any() else []
    if not data["can_run"].all():
        notes.append("Unfilled: too large to run here")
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
        notes=notes,
    )
