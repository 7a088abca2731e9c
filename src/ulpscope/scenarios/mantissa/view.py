"""The mantissa lesson's page."""

import math
from dataclasses import replace

import streamlit as st

from ulpscope.lab import Fix
from ulpscope.scenarios.mantissa import SCENARIO, Params
from ulpscope.scenarios.mantissa.charts import main_charts
from ulpscope.scenarios.mantissa.one_number import float32_pattern, with_bit_flipped, written
from ulpscope.text import number
from ulpscope.ui import plain
from ulpscope.ui.charts.specs import to_spec
from ulpscope.ui.view import Page, Section, View


def _main(page: Page[Params]) -> None:
    bits, *below = map(to_spec, main_charts(page.result, page.params))
    if page.params.topic == "step":
        page.chart(bits, "tensor-core-step")
        return
    if picked := page.pick(bits, "bits"):
        page.set(number=with_bit_flipped(page.params.number, 31 - int(picked["column"])))
    for chart in below:
        page.chart(chart, "neighbours")


def _hints(page: Page[Params]) -> None:
    if page.params.topic == "number":
        pattern = float32_pattern(page.params.number)
        st.caption(f"Click any FP32 bit to flip it. In hex, these bits are {pattern:#010x}.")
    elif not page.presenting:
        st.caption(
            "Each row is the size of one number, in binary. Bits in a column have the same worth, "
            "as digits do in a written sum."
        )


def _neighbour(value: float) -> str:
    return "none" if math.isnan(value) else written(value)


def _fix(params: Params) -> Fix | None:
    """Only TF32 is left by a flag. The other formats are dtypes."""
    assert SCENARIO.fix is not None
    if params.format in ("tf32", "fp32"):
        return SCENARIO.fix
    line = "torch.tensor(x, dtype=torch.float32)"
    cost = (
        "No flag changes a dtype, and a later cast can't bring lost bits back, so make the tensor "
        "float32 from the start. It takes more memory, and large matmuls run slower."
    )
    return replace(SCENARIO.fix, line=line, code=f"x = {line}", cost=cost)


def _in_figures(page: Page[Params]) -> None:
    tables = page.result.tables
    if page.params.topic == "number":
        formats = tables["formats"][["format", "below", "stored", "above"]].to_numpy()
        plain.table(
            [
                (label, _neighbour(below), written(stored), _neighbour(above))
                for label, below, stored, above in formats
            ],
            ("Format", "Next below the FP32 value", "Stored", "Next above the FP32 value"),
        )
        return
    plain.table(
        [(stage, number(change)) for stage, change in tables["losses"].to_numpy()],
        ("Stage", "Change in the answer"),
    )
    plain.table(
        [[f"{value:.9g}" for value in row] for row in tables["terms"].to_numpy()],
        [column.capitalize() if len(column) > 1 else column for column in tables["terms"].columns],
    )


VIEW = View(
    scenario=SCENARIO,
    chart=main_charts,
    main=_main,
    controls=lambda params: (
        ("format", "gpu", "total") if params.topic == "step" else ("number", "format", "rounding")
    ),
    custom_controls=_hints,
    fix=_fix,
    sections=(Section("In figures", _in_figures),),
    hidden=lambda params: (
        ("number",) if params.topic == "step" else ("gpu", "total", "spread", "seed")
    ),
)
