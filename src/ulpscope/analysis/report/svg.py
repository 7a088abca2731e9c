"""A report's chart as plain SVG.

Altair would need a script from the web, or a large optional package, to show one in a file.
"""

import math
from html import escape

from ulpscope.analysis.report.blocks import Chart

_WIDTH, _HEIGHT = 760, 300
_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 740, 30, 250
_MOST_TICKS = 6
# Each series has a shape as well as a colour.
_MARKS = (("#d55e00", "●"), ("#0072b2", "▲"), ("#777777", "■"))


def as_svg(chart: Chart) -> str:
    values = [x for each in (*chart.series.values(), chart.allowed) for x in each]
    powers = [math.log10(x) for x in values if 0 < x < math.inf]
    low, high = math.ceil(min(powers)) - 1, math.floor(max(powers)) + 1
    slot = (_RIGHT - _LEFT) / len(chart.places)

    def y(value: float) -> float:
        """Zero goes on the bottom edge, and infinity on the top."""
        power = min(math.log10(value), high) if value > 0 else low
        return round(_BOTTOM - (power - low) / (high - low) * (_BOTTOM - _TOP), 1)

    def x(index: float) -> float:
        return round(_LEFT + (index + 0.5) * slot, 1)

    parts = []
    if chart.allowed:
        top = (
            f"{x(i + side)},{y(each)}"
            for i, each in enumerate(chart.allowed)
            for side in (-0.5, 0.5)
        )
        corners = f"{_LEFT},{_BOTTOM} {' '.join(top)} {_RIGHT},{_BOTTOM}"
        parts.append(f'<polygon points="{corners}" fill="#888" opacity=".25"/>')
    for power in range(low, high + 1, math.ceil((high - low) / _MOST_TICKS)):
        at = round(_BOTTOM - (power - low) / (high - low) * (_BOTTOM - _TOP), 1)
        parts.append(f'<path d="M{_LEFT},{at}H{_RIGHT}" stroke="#8884"/>')
        parts.append(_text(_LEFT - 6, at, f"1e{power}", 'text-anchor="end"'))
    for index in range(0, len(chart.places), math.ceil(len(chart.places) / _MOST_TICKS)):
        parts.append(_text(x(index), _BOTTOM + 16, chart.places[index][-16:]))
    key = []
    for (name, sizes), (colour, mark) in zip(chart.series.items(), _MARKS, strict=False):
        parts += (_text(x(i), y(each), mark, f'fill="{colour}"') for i, each in enumerate(sizes))
        key.append(f'<tspan fill="{colour}">{mark}</tspan> {escape(name)}')
    key += ["Grey band: what rounding allows"] * bool(chart.allowed)
    parts.append(f'<text x="{_LEFT}" y="12" text-anchor="start">{"&#8195;".join(key)}</text>')
    parts.append(_text((_LEFT + _RIGHT) / 2, _HEIGHT - 10, chart.x_title))
    parts.append(_text(-(_TOP + _BOTTOM) / 2, 12, chart.y_title, 'transform="rotate(-90)"'))
    return (
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(chart.y_title)}" '
        'font-size="12" fill="currentColor" text-anchor="middle" dominant-baseline="central">'
        f"{''.join(parts)}</svg>"
    )


def _text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x}" y="{y}" {attributes}>{escape(words)}</text>'
