"""The mantissa lesson's page."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pandas as pd
import streamlit as st

from ulpscope.arithmetic.formats import FP32
from ulpscope.lab import Fix, Result
from ulpscope.scenarios.mantissa import SCENARIO, Params
from ulpscope.scenarios.mantissa.charts import format_name, main_charts
from ulpscope.scenarios.mantissa.one_number import float32_pattern, written
from ulpscope.scenarios.mantissa.parameters import ALL_FORMATS
from ulpscope.text import number
from ulpscope.ui import bit_strips, plain, state
from ulpscope.ui.view import Page, Section, View


def _main(page: Page[Params]) -> None:
    if page.params.topic == "number":
        with st.container(gap="xxsmall"):
            _strips(page)
    for chart in main_charts(page.result, page.params):
        page.chart(chart, "tensor-core-step" if page.params.topic == "step" else "ruler")


def _strips(page: Page[Params]) -> None:
    """The float32's bits, which can be flipped, above what the chosen format makes of them."""
    chosen, bits = ALL_FORMATS[page.params.format].label, page.result.tables["bits"]
    columns = _columns(bits[bits["format"] == chosen])
    st.html(bit_strips.STYLE + _title(page.result, "FP32"))
    bit_strips.buttons(
        float32_pattern(page.params.number),
        columns,
        "mantissa-bits",
        lambda pattern: state.store(SCENARIO, {"number": f"0x{pattern:08x}"}),
    )
    names = {"sign": "±", "exponent": "its size (exponent)", "fraction": "its digits (mantissa)"}
    roles = [(column, role, "") for column, role in enumerate(bit_strips.FLOAT32_ROLES)]
    shown = bit_strips.strip(roles, names, columns)
    if chosen != "FP32":
        shown += _strip(page.result, chosen, columns)
    st.html(shown)


def _columns(bits: pd.DataFrame) -> int:
    return max(32, int(bits["column"].max()) + 1)  # a subnormal number loses more bits


def _title(result: Result, label: str) -> str:
    formats = result.tables["formats"].set_index("format")
    text, accuracy, fate = formats.loc[[label], ["text", "accuracy", "fate"]].iloc[0]
    remark = ", ".join(filter(None, (accuracy, fate)))
    return bit_strips.title(f"In {format_name(label)}:", text, remark and f"({remark})")


def _strip(result: Result, label: str, columns: int) -> str:
    """HTML for the bits that one format keeps and loses, under its title."""
    formats, bits = result.tables["formats"].set_index("format"), result.tables["bits"]
    own = bits[bits["format"] == label]
    single, stored = formats["stored"][["FP32", label]].abs()
    labels = _labels(own["role"].value_counts().to_dict(), single < stored)
    cells = list(zip(own["column"], own["role"].str.lower(), own["bit"], strict=True))
    return _title(result, label) + bit_strips.strip(cells, labels, columns)


def _labels(counts: Mapping[Any, int], was_rounded_up: bool) -> dict[str, str]:
    """The words under a short format's bits. They count float32's 23 only where those add up."""
    exponent, kept, lost = counts["Exponent"], counts["Fraction"], counts.get("Lost", 0)
    labels = {"exponent": f"only {exponent} bits" if exponent < FP32.exponent_bits else ""}
    if kept + lost == FP32.fraction_bits:
        rounding = ", rounded up" if was_rounded_up else ""
        return labels | {"fraction": f"{kept} kept{rounding}", "lost": f"{lost} dropped"}
    return labels | {"fraction": f"{kept} bits", "lost": "dropped"}


def _hints(page: Page[Params]) -> None:
    if page.params.topic == "number":
        st.caption("Press any float32 bit to flip it.")


def _neighbour(value: float) -> str:
    return "none" if math.isnan(value) else written(value)


def _off_by(error: float) -> str:
    return "" if pd.isna(error) else number(abs(error), 3)


def _fix(params: Params) -> Fix | None:
    """Only TF32 is left by a flag. The other formats are dtypes."""
    assert SCENARIO.fix is not None
    flags = SCENARIO.fix
    if params.format == "tf32":
        return flags
    code = "x = torch.tensor(x, dtype=torch.float32)"
    cost = (
        "No flag changes a dtype, and a later cast can't bring lost bits back, so make the tensor "
        "float32 from the start. It takes more memory, and large matmuls run slower."
    )
    if params.format == "fp32":  # to keep all the bits takes both
        code, cost = f"{code}\n{flags.code}", f"{cost} The flags keep a GPU from using TF32 on it."
    return replace(flags, line=code, code=code, cost=cost)


def _in_figures(page: Page[Params]) -> None:
    tables = page.result.tables
    if page.params.topic == "number":
        formats, columns = tables["formats"], _columns(tables["bits"])
        st.html("".join(_strip(page.result, label, columns) for label in formats["format"]))
        rows = formats[["format", "below", "stored", "above", "error"]].to_numpy()
        plain.table(
            [
                (label, _neighbour(below), written(stored), _neighbour(above), _off_by(error))
                for label, below, stored, above, error in rows
            ],
            ("Format", "Next below the FP32 value", "Stored", "Next above it", "Off by"),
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
    sections=(Section("In figures, with the other formats", _in_figures, folded=True),),
    hidden=lambda params: (
        ("number",) if params.topic == "step" else ("gpu", "total", "spread", "seed")
    ),
)
