"""The charts of the mantissa lesson: numbers written out bit by bit."""

from typing import Any

import altair as alt
import numpy as np
import pandas as pd

from ulpscope.lab import Result
from ulpscope.scenarios.mantissa import Params
from ulpscope.scenarios.mantissa.one_number import ROLES, error_text
from ulpscope.scenarios.mantissa.one_step import FATES
from ulpscope.ui.charts import theme
from ulpscope.ui.charts.errors import layered
from ulpscope.ui.charts.plot import Plot, bare, nominal, quantitative, shrinking

_FIELD_GAP = 0.3  # between sign, exponent and fraction, in cells
_MOST_COLUMNS = 44
_CAPTIONED = ["format", "text", "error", "fate"]
_FATE_WORDS = {
    "": "",
    "overflow": " (overflow)",
    "subnormal": " (subnormal)",
    "underflow": " (underflow: all is lost)",
}
_FP8_COLOURS = {"E4M3": theme.ORANGE, "E5M2": theme.SKY}


def main_charts(result: Result, params: Params) -> list[theme.Chart]:
    if params.topic == "step":
        return [step_bits(result.tables["bits"])]
    return [
        format_bits(result),
        *([number_line(result)] if len(result.tables["neighbours"]) else []),
    ]


def format_bits(result: Result) -> theme.Chart:
    """One row of bits for each format. A click on the FP32 row selects its column."""
    formats, bits = result.tables["formats"], result.tables["bits"]
    row_of = {label: row for row, label in enumerate(formats["format"])}
    left = bits["column"] + _FIELD_GAP * np.digitize(bits["column"], (1, 9))
    cells = bits.assign(x=left + 0.5, y=bits["format"].map(row_of), kind=bits["role"])
    columns = max(32, int(bits["column"].max()) + 1)  # a subnormal number loses more bits
    place = {"x": bare("x", 0, columns + 2 * _FIELD_GAP), "y": bare("y", 3.3, -0.7)}
    captions = pd.DataFrame(
        {
            "x": 0,
            "y": np.arange(len(formats)) - 0.45,
            "text": [
                f"{label}: {text}{_off_by(error)}{_FATE_WORDS[fate]}"
                for label, text, error, fate in formats[_CAPTIONED].to_numpy()
            ],
        }
    )
    boxes = _boxes(cells, 0.24)
    colours = (theme.PURPLE, theme.GREEN, theme.BLUE, theme.RED)
    return layered(
        *_bit_cells(boxes, place, ROLES, colours, columns=columns + 1),
        Plot(captions).mark_text(color=theme.INK, align="left").encode(**place, text="text:N"),
        Plot(boxes[boxes["format"] == "FP32"])
        .mark_rect(opacity=0, cursor="pointer", **theme.SILENT)
        .encode(**_corners(place))
        .add_params(alt.selection_point("flip", fields=["column"])),
        height=265,
    )


def number_line(result: Result) -> theme.Chart:
    """Each format's numbers around the typed one, with a dot on the one that it becomes."""
    ticks, formats = result.tables["neighbours"], result.tables["formats"]
    low, high, single = ticks["low"].iloc[0], ticks["high"].iloc[0], formats["stored"].iloc[0]
    x = quantitative(
        "value",
        title="Ticks: the numbers each format has. Dot: its pick.",
        # The FP32 band sets the ends. With no numbers in the chart's description, a browser only
        # swaps its data.
        scale={"nice": False, "zero": False},
        axis={
            "tickCount": 4,
            # Left to itself, the axis mixes 9.95e-7 with 0.000001005.
            "labelExpr": "format(datum.value, datum.value && abs(datum.value) < 1e-4 "
            "? '.4~e' : '.5~g')",
            "grid": False,
            "labelOverlap": True,
        },
    )
    labels = list(formats["format"])
    y: dict[str, Any] = nominal("format", title=None, scale={"domain": labels})
    y["axis"] = {"labelOverlap": False, "labelFlush": False}
    colour = nominal(
        "format",
        scale={
            "domain": labels,
            "range": [(theme.FORMAT_COLOURS | _FP8_COLOURS)[each] for each in labels],
        },
        legend=None,
    )
    stored = formats[["format", "stored"]].rename(columns={"stored": "value"})
    inside = stored["value"].between(low, high)
    # A note goes at the end that its pick lies beyond, where that format has no ticks.
    ends = np.where(stored["value"].fillna(np.copysign(np.inf, single)) > high, high, low)
    notes = stored.assign(value=ends, text=formats["text"] + ", off this line")[~inside]
    notes.loc[-1] = ["FP32", low, "too many to draw"]
    notes = notes.assign(side=np.where(notes["value"] == low, "left", "right"))
    dense = pd.DataFrame({"format": ["FP32"], "value": [low], "end": [high]})
    return layered(
        Plot(dense).mark_rule(strokeWidth=16, opacity=0.3).encode(x=x, x2="end", y=y, color=colour),
        Plot(ticks[ticks["format"] != "FP32"])
        .mark_tick(size=16, thickness=2, opacity=1)
        .encode(x=x, y=y, color=colour),
        Plot(pd.DataFrame({"value": [single]}))
        .mark_rule(color=theme.INK, strokeDash=[3, 3])
        .encode(x=x),
        Plot(stored[inside]).mark_circle(size=140, opacity=1).encode(x=x, y=y, color=colour),
        Plot(notes)
        .mark_text(color=theme.INK, align={"expr": "datum.side"}, fontSize=12)
        .encode(x=x, y=y, text="text:N"),
        height=165,
    )


def step_bits(bits: pd.DataFrame) -> theme.Chart:
    """Terms lined up by the weight of their bits, as in a written sum."""
    highest = bits["power"].max()
    lowest = max(bits["power"].min(), highest - _MOST_COLUMNS + 1)
    shown = bits[bits["power"] >= lowest]
    rows = bits.drop_duplicates("row")
    last = int(rows["row"].max())
    labels = list(rows["label"])
    cut_short = " (the smallest are not drawn)" if len(shown) < len(bits) else ""
    place = {
        "x": bare("x", highest + 0.5, lowest - 0.5)
        | {
            "title": f"A bit in column n is worth 2ⁿ{cut_short}",
            "axis": {"tickMinStep": 1, "tickCount": 8, "grid": False, "labelFlush": 8},
        },
        "y": bare("y", last + 0.5, -0.5)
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
    cells = shown.assign(x=shown["power"], y=shown["row"], kind=shown["fate"])
    layers = _bit_cells(
        _boxes(cells, 0.43), place, FATES, (theme.BLUE, theme.RED), highest - lowest + 1
    )
    return layered(*layers, height=max(theme.MAIN_HEIGHT + 50, 110 + 15 * len(rows)))


def _boxes(cells: pd.DataFrame, half_height: float) -> pd.DataFrame:
    x, y = cells["x"], cells["y"]
    return cells.assign(left=x - 0.45, right=x + 0.45, top=y - half_height, bottom=y + half_height)


def _corners(place: dict[str, Any]) -> dict[str, Any]:
    return {
        "x": {**place["x"], "field": "left"},
        "x2": "right",
        "y": {**place["y"], "field": "top"},
        "y2": "bottom",
    }


def _bit_cells(
    boxes: pd.DataFrame,
    place: dict[str, Any],
    kinds: tuple[str, ...],
    colours: tuple[str, ...],
    columns: int,
) -> list[Any]:
    """Ones are shaded darker than zeros. The last kind is the lost bits, which are struck out."""
    colour = theme.series("kind", kinds, colours=colours)["color"]
    shade = {"condition": {"test": "datum.bit == 1", "value": 0.6}, "value": 0.16}
    return [
        Plot(boxes)
        .mark_rect(cornerRadius=2, **theme.SILENT)
        .encode(**_corners(place), color=colour, opacity=shade),
        Plot(boxes[boxes["kind"] == kinds[-1]])
        .mark_rule(color=theme.RED, strokeWidth=1, **theme.SILENT)
        .encode(**_corners(place)),
        Plot(boxes)
        .mark_text(color=theme.INK, fontSize=shrinking(15, columns), dy=1, **theme.SILENT)
        .encode(**place, text="bit:N"),
    ]


def _off_by(error: float | None) -> str:
    if error is None or np.isnan(error):
        return ""
    return f", off by {error_text(error)}" if error else ", exact"
