"""Home: one live example, its two causes, and the way from a symptom to its page."""

import numpy as np
import streamlit as st

from ulpscope.arithmetic.formats import FP32, TF32, round_to
from ulpscope.registry import CARDS
from ulpscope.scenarios.home.charts import marked_digits
from ulpscope.scenarios.home.experiment import SCENARIO
from ulpscope.ui import bit_strips
from ulpscope.ui.below_fold import offer_result
from ulpscope.ui.navigation import link_to
from ulpscope.ui.page import Frame
from ulpscope.ui.shell import show_top
from ulpscope.ui.view import View

_TAGLINE = "PyTorch gives other numbers on a GPU than on a CPU. See why, with no GPU needed."
_NOT_SURE: list[tuple[str, str, str | None]] = [
    ("**Diagnose:** Is my own mismatch rounding, or a bug?", "diagnose", None),
    ("**Tour:** Just show me around", "tour", None),
    ("**Environment:** Is my GPU using TF32?", "environment", None),
]
_STYLE = """<style>
.ulp-orders { display: grid; font: 600 min(1.1rem, 3.2vw) monospace; gap: 0.45rem; }
.ulp-orders span { background: #1b7fc438; border: 1.5px solid #1b7fc4; border-radius: 1rem;
  padding: 0.05rem 0.4rem; }
.ulp-orders u { background: #d55e004d; padding: 0 0.3rem; text-decoration: underline 3px #d55e00; }
[data-testid="stPageLink"] :is(a, span, div, p) { line-height: 1.3; white-space: normal; }
[data-testid="stPageLink"] a { padding-block: 0.25rem; }
</style>"""

VIEW = View(SCENARIO, lambda result, _: marked_digits(result), ("conv_tf32", "seed"))


def symptom_links() -> dict[str, list[tuple[str, str, str | None]]]:
    """Each section of the menu, with its symptoms as (label, page, preset)."""
    groups: dict[str, list[tuple[str, str, str | None]]] = {}
    for name, card in CARDS.items():
        groups.setdefault(card.section, []).extend(
            (f"**{card.title.removesuffix('?')}:** “{each.words}”", name, each.preset)
            for each in card.symptoms
        )
    return {**groups, "Not sure": _NOT_SURE}


def _order_picture() -> str:
    large, one = np.float32(1e8), np.float32(1)
    big = f"{large:,.0f}"
    return (
        f'{_STYLE}<div class="ulp-orders">'
        f"<div><span>({big} − {big})</span> + 1 = {(large - large) + one:g}</div>"
        f"<div><span>({big} + 1)</span> − {big} = <u>{(large + one) - large:g}</u></div></div>"
    )


def _shortening_picture() -> str:
    value = np.float32(np.pi)
    bits = f"{value.view(np.uint32):032b}"[-FP32.fraction_bits :]
    kept = TF32.fraction_bits
    cells = [(at, "fraction" if at < kept else "lost", bit) for at, bit in enumerate(bits)]
    labels = {
        "fraction": f"TF32 keeps {kept} of π's bits",
        "lost": f"and drops {len(bits) - kept}: {value!s} → {round_to(value, TF32):.7g}",
    }
    return bit_strips.STYLE + bit_strips.strip(cells, labels, len(bits))


def _causes() -> None:
    causes = (
        (
            "**Cause 1: each addition rounds to about 7 digits, so the order matters**",
            _order_picture(),
            "reduction-order",
        ),
        (
            "**Cause 2: a GPU may round its inputs to TF32's 3 digits**",
            _shortening_picture(),
            "mantissa",
        ),
    )
    for column, (label, picture, page) in zip(st.columns(2, border=True), causes, strict=True):
        with column, st.container(gap="xxsmall"):
            link_to(page, label)
            st.html(picture)


def show(frame: Frame) -> None:
    _, shown = show_top(VIEW, frame, _TAGLINE)
    _causes()
    if frame.presenting:
        return
    st.header("What are you seeing?", anchor=False)
    left, right = st.columns(2)
    for at, (group, symptoms) in enumerate(symptom_links().items()):
        with right if at else left, st.container(gap=None):
            st.subheader(group, anchor=False)
            for label, page, preset in symptoms:
                link_to(page, label, preset)
    if shown:
        offer_result(shown)
