"""Errors on log axes, with the zeros and non-finite values that such axes hide counted in words."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import altair as alt
import pandas as pd

from ulpscope.ui.charts import theme
from ulpscope.ui.charts.labels import Channel, end_labels
from ulpscope.ui.charts.plot import Plot, quantitative

Domain = tuple[float, float]


def decades(values: Iterable[float], covering: Domain | None = None) -> Domain:
    """Whole powers of ten around the positive, finite `values`.

    To hold an axis still while a switch is flipped, give the usual range as `covering`.
    """
    sizes = [value for value in (*values, *(covering or ())) if 0 < value < math.inf]
    low = math.floor(math.log10(min(sizes, default=1e-8)) + 1e-9)
    high = math.ceil(math.log10(max(sizes, default=1.0)) - 1e-9)
    return float(f"1e{low}"), float(f"1e{max(high, low + 1)}")


def log_axis(field: str, title: str, domain: Domain, most_ticks: int = 8) -> dict[str, Any]:
    """An x or y channel ticked at powers of ten. Leave zeros out of the data."""
    low, high = (round(math.log10(end)) for end in domain)
    stride = math.ceil((high - low + 1) / most_ticks)
    return quantitative(
        field,
        title=title,
        scale={"type": "log", "domain": list(domain), "nice": False},
        axis=(
            {
                "values": [
                    float(f"1e{power}") for power in range(low, high + 1) if not power % stride
                ],
                "labelExpr": (
                    "datum.value > 0.05 && datum.value < 50000 ? format(datum.value, ',')"
                    " : replace(format(datum.value, '.0e'), '+', '')"
                ),
            }
        ),
    )


def error_x(
    field: str, title: str, domain: Domain, most_ticks: int = 8, *, relative: bool = True
) -> dict[str, Any]:
    """An x channel for errors or gaps, with the digits that each tick leaves right under it.

    A relative error leaves digits, and an absolute one decimal places.
    """
    channel = log_axis(field, f"{title}: further left is better", domain, most_ticks)
    size = channel["axis"]["labelExpr"]
    channel["axis"] |= {"labelExpr": f"[{size}, {_digits_left(relative)}]", "labelOverlap": True}
    return channel


def error_y(
    field: str, title: str, domain: Domain, most_ticks: int = 8, *, relative: bool = True
) -> dict[str, Any]:
    """As `error_x`, for y."""
    channel = log_axis(field, title, domain, most_ticks)
    size = channel["axis"]["labelExpr"]
    label = f"datum.value < 0.5 ? {_digits_left(relative)} + ' · ' + ({size}) : {size}"
    channel["axis"] |= {"labelExpr": label, "labelLimit": 0}  # 0 never cuts a label short
    return channel | {"title": [title, "(lower is better)"]}


def _digits_left(relative: bool) -> str:
    """`text.correct_digits` for a tick, as a Vega expression."""
    count, unit = "round(-log(datum.value) / LN10)", "digit" if relative else "decimal"
    return f"({count} < 1 ? '' : {count} + ' {unit}' + ({count} > 1 ? 's' : ''))"


def footnote(lines: Sequence[str]) -> Any:
    """Small print under a chart: pass it as the chart's `title`."""
    if not lines:
        return alt.Undefined
    return alt.TitleParams(
        text=list(lines), orient="bottom", anchor="start", fontWeight="normal", color=theme.INK
    )


def layered(
    *layers: alt.Chart | alt.LayerChart,
    height: int = theme.DETAIL_HEIGHT,
    notes: Sequence[str] = (),
) -> alt.LayerChart:
    """The layers as one chart, with `notes` in small print under it."""
    return alt.LayerChart(layer=list(layers), height=height, title=footnote(notes))


def marked_lines(
    data: pd.DataFrame, names: Sequence[str], x: Any, y: Any, colours: Sequence[str] = theme.COLOURS
) -> tuple[alt.Chart, alt.LayerChart]:
    """Two layers: a line for each of `names` in the column "series", and its points and label."""
    cues = theme.series("series", names, colours=colours, shapes=True, legend=False)
    points = Plot(data).mark_point(filled=True, size=80, opacity=1).encode(x=x, y=y, **cues)
    return (
        Plot(data).mark_line(strokeWidth=1.5).encode(x=x, y=y, color=cues["color"]),
        alt.LayerChart(layer=[points, *end_labels(data, x, y, cues)]),
    )


def zeros_left_out(values: Iterable[float], things: str = "points") -> list[str]:
    """A note that counts the values for which a log axis has no place."""
    values = list(values)
    zeros = values.count(0)
    return [f"Exactly 0, not drawn: {zeros:,} of {len(values):,} {things}"] if zeros else []


def size_histogram(
    bins: pd.DataFrame, x: Channel, y: Channel, apart: Mapping[str, int], height: int
) -> theme.Chart:
    """Bars from "low" to "high" on the log axis `x`. `apart` counts what has no place on it."""
    notes = [f"{kind}, not drawn: {count:,}" for kind, count in apart.items() if count]
    return (
        Plot(bins[bins["count"] > 0], height=height, title=footnote(notes))
        .mark_rect(color=theme.BLUE, clip=True)
        .encode(x=x, x2="high", y=y, y2=alt.datum(y["scale"]["domain"][0]))
    )
