"""The charts of the mantissa lesson: numbers written out bit by bit."""

import math
from typing import Any

import pandas as pd

from ulpscope.lab import Result, metric
from ulpscope.scenarios.mantissa import Params
from ulpscope.scenarios.mantissa.one_step import FATES
from ulpscope.scenarios.mantissa.parameters import ALL_FORMATS
from ulpscope.ui.charts import theme
from ulpscope.ui.charts.errors import layered
from ulpscope.ui.charts.plot import Plot, bare, shrinking
from ulpscope.ui.charts.rulers import ruler_chart

_COLUMNS = 34  # always as many, so that formats can be compared
_MOST_PRODUCTS = 8  # an FP8 step has 32, which no screen has room for


def main_charts(result: Result, params: Params) -> list[theme.Chart]:
    if params.topic == "step":
        error = metric(result, "input_error") + metric(result, "step_error")
        return [step_bits(result.tables["bits"], error)]
    if "ruler" not in result.tables:
        return []
    label = format_name(ALL_FORMATS[params.format].label)
    return [ruler_chart(result.tables["ruler"], "Your number", label)]


def format_name(label: str) -> str:
    """PyTorch's users know FP32 by the name of its dtype."""
    return label.replace("FP32", "float32")


def step_bits(bits: pd.DataFrame, error: float) -> theme.Chart:
    """Terms lined up by the weight of their bits, as in a written sum."""
    bits = _with_few_rows(bits)
    highest = bits["power"].max()
    lowest = highest - _COLUMNS + 1
    shown = bits[bits["power"] >= lowest].astype({"bit": int})
    rows = bits.drop_duplicates("row")
    last = int(rows["row"].max())
    labels = list(rows["label"])
    cut_short = " (the smallest are not drawn)" if lowest > bits["power"].min() else ""
    place = {
        "x": bare("x", highest + 0.5, lowest - 0.5)
        | {
            "title": f"In binary: a 1 in column n is worth 2ⁿ{cut_short}",
            "axis": {"tickMinStep": 1, "tickCount": 8, "grid": False, "labelFlush": 8},
        },
        "y": bare("y", last + 0.5, -1.4)
        | {
            "title": None,
            "axis": {
                "values": list(range(last + 1)),
                "labelExpr": f"{labels}[datum.value]",
                "labelLimit": 200,
                "labelOverlap": False,
                "grid": False,
            },
        },
    }
    layers = _bit_cells(shown, place)
    if error and lowest <= (first_wrong := math.frexp(error)[1] - 1) < highest:
        edge = Plot(pd.DataFrame({"x": [first_wrong + 0.5], "y": [-1]}))
        words = edge.mark_text(
            color=theme.INK, align="right", dx=-6, fontWeight="bold", fontSize=16
        )
        layers += [
            edge.mark_rule(color=theme.INK, strokeWidth=2.5).encode(x=place["x"]),
            words.encode(**place, text={"value": "the total is right up to here"}),
        ]
    return layered(*layers, height=theme.MAIN_HEIGHT + 20)


def _with_few_rows(bits: pd.DataFrame) -> pd.DataFrame:
    """The total, the first products and the sum. One row with no bits stands for the others."""
    last = int(bits["row"].max())
    if last <= _MOST_PRODUCTS + 1:
        return bits
    others = {"row": [_MOST_PRODUCTS + 1], "label": f"+ {last - _MOST_PRODUCTS - 1} more products"}
    result = bits[bits["row"] == last].assign(row=_MOST_PRODUCTS + 2)
    return pd.concat([bits[bits["row"] <= _MOST_PRODUCTS], pd.DataFrame(others), result])


def _bit_cells(bits: pd.DataFrame, place: dict[str, Any]) -> list[Any]:
    """Ones are shaded darker than zeros. Wrong bits are outlined, and lost ones struck out."""
    x, y = bits["power"], bits["row"]
    boxes = bits.assign(x=x, y=y, left=x - 0.45, right=x + 0.45, top=y - 0.43, bottom=y + 0.43)
    wrong, lost = (boxes[boxes["fate"] == fate] for fate in FATES[1:])
    corners = {
        "x": {**place["x"], "field": "left"},
        "x2": "right",
        "y": {**place["y"], "field": "top"},
        "y2": "bottom",
    }
    colour = theme.series("fate", FATES, colours=(theme.BLUE, theme.RED, theme.GREY))["color"]
    shade = {"condition": {"test": "datum.bit == 1", "value": 0.6}, "value": 0.16}
    return [
        Plot(boxes)
        .mark_rect(cornerRadius=2, **theme.SILENT)
        .encode(**corners, color=colour, opacity=shade),
        Plot(lost).mark_rule(color=theme.GREY, strokeWidth=1, **theme.SILENT).encode(**corners),
        Plot(boxes)
        .mark_text(color=theme.INK, fontSize=shrinking(15, _COLUMNS), dy=1, **theme.SILENT)
        .encode(**place, text="bit:N"),
        Plot(wrong)
        .mark_rect(filled=False, stroke=theme.INK, strokeWidth=1, strokeDash=[2, 2], **theme.SILENT)
        .encode(**corners),
    ]
