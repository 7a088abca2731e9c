"""Summation trees, drawn from `tree_table`: terms on top, and the result at the bottom."""

from collections.abc import Callable, Sequence
from typing import Any

import altair as alt
import pandas as pd

from ulpscope.text import number
from ulpscope.ui.charts import theme
from ulpscope.ui.charts.plot import Plot, bare, quantitative, shrinking

Nodes = list[Any]  # rows of `tree_table`

HEIGHT = theme.MAIN_HEIGHT + 50  # the lesson shows no headline figures, which leaves room
_KINDS = ("Exact addition", "Had to round")
_MOST_NUMBERED_TERMS = 32


def three_terms(nodes: pd.DataFrame, title: str) -> theme.Chart:
    """A tree small enough to write out every value and rounding."""
    place = {"x": bare("x", -0.6, 2.6), "y": bare("level", 2.6, -0.35)}
    every, term_nodes, addition_nodes = _split(nodes)
    terms = _table(term_nodes, text=lambda each: each.text, letter=lambda each: "abc"[each.node])
    additions = _table(addition_nodes, text=lambda each: each.text, note=_note, kind=_kind)
    size = shrinking(14, 0.75 * 3.2 * max(len(each.text) for each in term_nodes))
    return _layered(
        _branches(every, place, clearances=(0.05, 0.55)),
        _text(terms, place, "letter", dy=-24, fontStyle="italic"),
        _text(terms, place, "text", dy=-5, fontSize=size),
        _dots(additions, place, legend=False, size=220),
        _text(additions, place, "text", dy=24, fontSize=16, fontWeight="bold"),
        _text(additions, place, "note", dy=44),
        title={"text": title, "anchor": "middle", "color": theme.INK},
    )


def worked_tree(nodes: pd.DataFrame) -> theme.Chart:
    """A tree with each addition labelled by its rounding."""
    every, terms, additions = _split(nodes)
    depth = nodes["level"].max()
    place = {
        "x": bare("x", -0.7, len(terms) - 0.5),
        "y": bare("level", 1.12 * depth, -0.06 * depth),
    }
    rounded = [each for each in additions if each.rounding]
    result = _table(every[-1:], text=lambda each: each.text)
    small = shrinking(16, 4 * len(terms))
    # Except in a chain, a label must fit between branches: one through a minus makes it a plus.
    room = 2.8 if depth == len(terms) - 1 else 3.9
    return _layered(
        _branches(every, place),
        _text(
            _table(terms, text=lambda each: number(each.value)),
            place,
            "text",
            dy=-11,
            fontSize=small,
        ),
        _dots(_table(additions, kind=_kind), place, legend=True, size=150),
        _text(
            _table(rounded, text=lambda each: _signed(each.rounding, 2)),
            place,
            "text",
            align="right",
            dx=-5,
            dy=11,
            fontSize=shrinking(15, room * len(terms)),
        ),
        _text(result, place, "text", dy=31, fontSize=15, fontWeight="bold"),
    )


def revealed_tree(nodes: pd.DataFrame, title: str, subtitle: str, colour: str) -> theme.Chart:
    """A tree's shape alone. Each term is marked with its position in the input."""
    every, term_nodes, additions = _split(nodes)
    terms = _table(term_nodes, node=lambda each: each.node)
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
        _branches(every, place, width=1.5 if numbered else 48 / count + 0.25),
        Plot(terms)
        .mark_rect(height=10, width={"expr": f"width / {count}"})
        .encode(**place, color=shade, tooltip=[{"field": "node", "title": "Term"}]),
        Plot(_table(additions))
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


def _split(nodes: pd.DataFrame) -> tuple[Nodes, Nodes, Nodes]:
    """All nodes, the terms and the additions. Slicing so small a DataFrame is far slower."""
    every = list(nodes.itertuples())
    return every, [x for x in every if x.is_term], [x for x in every if not x.is_term]


def _table(nodes: Nodes, **columns: Callable[[Any], object]) -> pd.DataFrame:
    """The nodes' places, and what each function gives for them."""
    rows = [(node.x, node.level, *(each(node) for each in columns.values())) for node in nodes]
    return pd.DataFrame(rows, columns=["x", "level", *columns])


def _kind(addition: Any) -> str:
    return _KINDS[bool(addition.rounding)]


def _note(addition: Any) -> str:
    return f"rounded by {_signed(addition.rounding, 2)}" if addition.rounding else "exact"


def _branches(
    nodes: Nodes, place: dict[str, Any], clearances: Sequence[float] = (0, 0), width: float = 1.5
) -> Any:
    """Down from each node, leaving room for a term's or an addition's label, then across."""
    down, across = [], []
    for node in nodes[:-1]:
        down.append((node.x, node.level + clearances[not node.is_term], node.x, node.parent_level))
        across.append((node.x, node.parent_level, node.parent_x, node.parent_level))
    lines = Plot(pd.DataFrame(down + across, columns=["x", "level", "to_x", "to_level"]))
    rules = lines.mark_rule(color=theme.GREY, strokeWidth=width, strokeCap="round", **theme.SILENT)
    return rules.encode(**place, x2="to_x", y2="to_level")


def _dots(additions: pd.DataFrame, place: dict[str, Any], legend: bool, size: int) -> Any:
    cues = theme.series("kind", _KINDS, shapes=True)
    if not legend:
        cues = {name: {**cue, "legend": None} for name, cue in cues.items()}
    return (
        Plot(additions)
        .mark_point(filled=True, opacity=1, size=size, tooltip=None)
        .encode(**place, **cues)
    )


def _text(rows: pd.DataFrame, place: dict[str, Any], field: str, **style: Any) -> Any:
    return Plot(rows).mark_text(color=theme.INK, **style).encode(**place, text=f"{field}:N")


def _layered(*layers: Any, **properties: Any) -> theme.Chart:
    return alt.LayerChart(layer=list(layers), height=HEIGHT, **properties)


def _signed(value: float, digits: int) -> str:
    return f"{'+' if value > 0 else '−'}{number(abs(value), digits).removesuffix('.0')}"
