"""A number's bits as a strip of cells, and a float32's as buttons that flip them."""

import html
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from pathlib import Path

import streamlit as st

from ulpscope.arithmetic.formats import FP32

STYLE = f"<style>{Path(__file__).with_name('bit_strips.css').read_text('utf-8')}</style>"
FLOAT32_ROLES = ["sign", *["exponent"] * FP32.exponent_bits, *["fraction"] * FP32.fraction_bits]
_BUTTONS = Path(__file__).with_name("bit_buttons.js").read_text("utf-8")

Cell = tuple[int, str, object]  # its column from 0, its role and its bit


def strip(cells: Sequence[Cell], labels: Mapping[str, str], columns: int) -> str:
    """HTML for the bits, with each role's label under its bits. A bit of "" is left out."""
    parts = [
        f'<b class="{role}" style="grid-column: {column + 1}">{bit}</b>'
        for column, role, bit in cells
        if bit != ""
    ]
    for role, group in groupby(cells, lambda cell: cell[1]):
        own = [column for column, _, _ in group]
        place, label = f"grid-column: {own[0] + 1} / {own[-1] + 2}", labels.get(role, "")
        parts.append(f'<span class="{role}" style="{place}">{html.escape(label)}</span>')
    return f'<div class="ulp-bits" style="--columns: {columns}">{"".join(parts)}</div>'


def title(before: str, value: str, after: str = "") -> str:
    """HTML for the line above a strip, in which the value stands out."""
    before, value, after = map(html.escape, (before, value, after))
    return f'<p class="ulp-bits-title">{before} <code>{value}</code> {after}</p>'


def buttons(pattern: int, columns: int, key: str, on_flip: Callable[[int], object]) -> None:
    """`on_flip` gets the whole new pattern."""

    def last_flip() -> Mapping[str, int]:
        return st.session_state.get(key, {}).get("flip") or {"pattern": pattern, "clicks": 0}

    def hand_over() -> None:
        on_flip(int(last_flip()["pattern"]))

    mount = st.components.v2.component("bit_buttons", js=_BUTTONS, isolate_styles=False)
    clicks = last_flip()["clicks"]
    mount(
        key=key,
        data={"pattern": pattern, "clicks": clicks, "columns": columns, "roles": FLOAT32_ROLES},
        on_flip_change=hand_over,
    )
