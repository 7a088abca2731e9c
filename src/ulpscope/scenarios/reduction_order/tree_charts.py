"""Summation trees, drawn from `tree_table`: terms on top, and the result at the bottom."""

from collections.abc import Callable
from typing import Any

import altair as alt
import pandas as pd

from ulpscope.text import number
from ulpscope.ui.charts import theme
from ulpscope.ui.charts.errors import layered
from ulpscope.ui.charts.plot import Plot, bare, quantitative, shrinking

Nodes = list[Any]  # rows of `tree_table`

HEIGHT = theme.MAIN_HEIGHT + 30  # the lesson shows no headline figures, which leaves room
_KINDS = ("An addition that fits", "One that had to round, and by how much")
MOST_NUMBERED_TERMS = 32


def worked_tree(nodes: pd.DataFrame) -> theme.Chart:
    """A tree with each addition labelled by its rounding."""
    every, terms, additions = _split(nodes)
    depth = nodes["level"].max()
    place = {
        "x": bare("x", -0.7, len(terms) - 0.5),
        "y": bare("level", 1.12 * depth, -0.06 * depth),
    }
    rounded = [each for each in additions if each.rounding]
    values = _table(terms, text=lambda each: number(each.value))
    roundings = _table(rounded, text=lambda each: _signed(each.rounding))
    result = _table(every[-1:], text=lambda each: f"= {each.text}")
    # Except in a chain, a label must fit between branches: one through a minus makes it a plus.
    fitting = shrinking(15, (2.8 if depth == len(terms) - 1 else 3.9) * len(terms))
    return layered(
        _branches(every, place),
        _text(values, place, dy=-11, fontSize=shrinking(16, 4 * len(terms))),
        Plot(_table(additions, kind=lambda each: _KINDS[bool(each.rounding)]))
        .mark_point(filled=True, opacity=1, size=150, tooltip=None)
        .encode(**place, **theme.series("kind", _KINDS, shapes=True)),
        _text(roundings, place, align="right", dx=-5, dy=11, fontSize=fitting),
        _text(result, place, dy=31, fontSize=18, fontWeight="bold"),
        height=HEIGHT,
    )


def tree_shape(
    nodes: pd.DataFrame, title: str, subtitle: list[str], colour: str, height: int = HEIGHT
) -> theme.Chart:
    """A tree's shape alone. Each term is marked with its position in the input."""
    every, term_nodes, additions = _split(nodes)
    terms = _table(term_nodes, node=lambda each: each.node)
    depth, count = nodes["level"].max(), len(terms)
    place = {"x": bare("x", -0.7, count - 0.3), "y": bare("level", 1.03 * depth, -0.16 * depth)}
    numbered = count <= MOST_NUMBERED_TERMS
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
            labels = terms[terms["x"] % 2 == row].rename(columns={"node": "text"})
            layers.append(_text(labels, place, dy=shift, fontSize=shrinking(16, 0.85 * count)))
    heading = {"text": title, "subtitle": subtitle, "anchor": "middle"}
    heading |= {"color": theme.INK, "subtitleColor": theme.INK}
    return alt.LayerChart(layer=layers, height=height, title=heading)


def _split(nodes: pd.DataFrame) -> tuple[Nodes, Nodes, Nodes]:
    """All nodes, the terms and the additions. Slicing so small a DataFrame is far slower."""
    every = list(nodes.itertuples())
    return every, [x for x in every if x.is_term], [x for x in every if not x.is_term]


def _table(nodes: Nodes, **columns: Callable[[Any], object]) -> pd.DataFrame:
    """The nodes' places, and what each function gives for them."""
    rows = [(node.x, node.level, *(each(node) for each in columns.values())) for node in nodes]
    return pd.DataFrame(rows, columns=["x", "level", *columns])


def _branches(nodes: Nodes, place: dict[str, Any], width: float = 1.5) -> Any:
    """Down from each node, then across."""
    down = [(node.x, node.level, node.x, node.parent_level) for node in nodes[:-1]]
    across = [(node.x, node.parent_level, node.parent_x, node.parent_level) for node in nodes[:-1]]
    lines = Plot(pd.DataFrame(down + across, columns=["x", "level", "to_x", "to_level"]))
    rules = lines.mark_rule(color=theme.GREY, strokeWidth=width, strokeCap="round", **theme.SILENT)
    return rules.encode(**place, x2="to_x", y2="to_level")


def _text(rows: pd.DataFrame, place: dict[str, Any], **style: Any) -> Any:
    return Plot(rows).mark_text(color=theme.INK, **style).encode(**place, text="text:N")


def _signed(value: float) -> str:
    return f"{'+' if value > 0 else '−'}{number(abs(value)).removesuffix('.0')}"
