"""Summation trees, drawn from `tree_table`: terms on top, and the result at the bottom."""

from typing import Any

import altair as alt
import numpy as np
import pandas as pd

from ulpscope.text import number
from ulpscope.ui.charts import theme
from ulpscope.ui.charts.plot import Plot, bare, quantitative, shrinking

HEIGHT = theme.MAIN_HEIGHT + 50  # the lesson shows no headline figures, which leaves room
_KINDS = ("Exact addition", "Had to round")
_MOST_NUMBERED_TERMS = 32


def three_terms(nodes: pd.DataFrame, title: str) -> theme.Chart:
    """A tree small enough to write out every value and rounding."""
    place = {"x": bare("x", -0.6, 2.6), "y": bare("level", 2.6, -0.35)}
    terms, additions = nodes[nodes["is_term"]], nodes[~nodes["is_term"]]
    terms = terms.assign(letter=["abc"[node] for node in terms["node"]])
    additions = additions.assign(
        note=[f"rounded by {_signed(r, 2)}" if r else "exact" for r in additions["rounding"]]
    )
    size = shrinking(14, 0.75 * 3.2 * max(terms["text"].str.len()))
    return _layered(
        _branches(nodes, place, clearance=np.where(nodes["is_term"], 0.05, 0.55)),
        _text(terms, place, "letter", dy=-24, fontStyle="italic"),
        _text(terms, place, "text", dy=-5, fontSize=size),
        _dots(additions, place, legend=False, size=220),
        _text(additions, place, "text", dy=24, fontSize=16, fontWeight="bold"),
        _text(additions, place, "note", dy=44),
        title={"text": title, "anchor": "middle", "color": theme.INK},
    )


def worked_tree(nodes: pd.DataFrame) -> theme.Chart:
    """A tree with each addition labelled by its rounding."""
    terms, additions = nodes[nodes["is_term"]], nodes[~nodes["is_term"]]
    depth = nodes["level"].max()
    place = {
        "x": bare("x", -0.7, len(terms) - 0.5),
        "y": bare("level", 1.12 * depth, -0.06 * depth),
    }
    rounded = additions[additions["rounding"] != 0]
    small = shrinking(16, 4 * len(terms))
    # Except in a chain, a label must fit between branches: one through a minus makes it a plus.
    room = 2.8 if depth == len(terms) - 1 else 3.9
    return _layered(
        _branches(nodes, place),
        _text(
            terms.assign(text=[number(value) for value in terms["value"]]),
            place,
            "text",
            dy=-11,
            fontSize=small,
        ),
        _dots(additions, place, legend=True, size=150),
        _text(
            rounded.assign(text=[_signed(each, 2) for each in rounded["rounding"]]),
            place,
            "text",
            align="right",
            dx=-5,
            dy=11,
            fontSize=shrinking(15, room * len(terms)),
        ),
        _text(nodes.tail(1), place, "text", dy=31, fontSize=15, fontWeight="bold"),
    )


def revealed_tree(nodes: pd.DataFrame, title: str, subtitle: str, colour: str) -> theme.Chart:
    """A tree's shape alone. Each term is marked with its position in the input."""
    terms, additions = nodes[nodes["is_term"]], nodes[~nodes["is_term"]]
    depth, count = nodes["level"].max(), len(terms)
    place = {"x": bare("x", -0.7, count - 0.3), "y": bare("level", 1.03 * depth, -0.16 * depth)}
    numbered = count <= _MOST_NUMBERED_TERMS
    shade = quantitative(
        "node",
        scale={"scheme": theme.SEQUENTIAL_SCHEME},
        legend=(
            None
            if numbered
            else {"title": "Position in the input", "orient": "bottom", "gradientThickness": 8}
        ),
    )
    layers = [
        _branches(nodes, place, width=1.5 if numbered else 48 / count + 0.25),
        Plot(terms)
        .mark_rect(height=10, width={"expr": f"width / {count}"})
        .encode(**place, color=shade, tooltip=[{"field": "node", "title": "Term"}]),
        Plot(additions)
        .mark_circle(color=colour, opacity=1, size=min(90, 1800 / count), **theme.SILENT)
        .encode(**place),
    ]
    if numbered:
        # Two staggered rows leave room for type that can be read from a distance.
        for row, shift in ((0, -14), (1, -31)):
            labels = terms[terms["x"] % 2 == row]
            layers.append(
                _text(labels, place, "node", dy=shift, fontSize=shrinking(16, 0.85 * count))
            )
    lines = [subtitle, *["On top: each term's position in the input"] * numbered]
    heading = {"text": title, "subtitle": lines, "anchor": "middle"}
    return _layered(*layers, title=heading | {"color": theme.INK, "subtitleColor": theme.INK})


def _branches(
    nodes: pd.DataFrame, place: dict[str, Any], clearance: Any = 0, width: float = 1.5
) -> Any:
    """Down from each node, leaving `clearance` for its label, then across to its parent."""
    below = nodes.assign(level=nodes["level"] + clearance).iloc[:-1]
    down = below[["x", "level"]].assign(to_x=below["x"], to_level=below["parent_level"])
    across = down.assign(level=below["parent_level"], to_x=below["parent_x"])
    lines = Plot(pd.concat([down, across]))
    rules = lines.mark_rule(color=theme.GREY, strokeWidth=width, strokeCap="round", **theme.SILENT)
    return rules.encode(**place, x2="to_x", y2="to_level")


def _dots(additions: pd.DataFrame, place: dict[str, Any], legend: bool, size: int) -> Any:
    cues = theme.series("kind", _KINDS, shapes=True)
    if not legend:
        cues = {name: {**cue, "legend": None} for name, cue in cues.items()}
    kinds = [_KINDS[bool(rounding)] for rounding in additions["rounding"]]
    return (
        Plot(additions.assign(kind=kinds))
        .mark_point(filled=True, opacity=1, size=size, tooltip=None)
        .encode(**place, **cues)
    )


def _text(rows: pd.DataFrame, place: dict[str, Any], field: str, **style: Any) -> Any:
    labels = rows[["x", "level", field]]
    return Plot(labels).mark_text(color=theme.INK, **style).encode(**place, text=f"{field}:N")


def _layered(*layers: Any, **properties: Any) -> theme.Chart:
    return alt.LayerChart(layer=list(layers), height=HEIGHT, **properties)


def _signed(value: float, digits: int) -> str:
    return f"{'+' if value > 0 else '−'}{number(abs(value), digits).removesuffix('.0')}"
