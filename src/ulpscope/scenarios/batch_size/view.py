"""The batch-size page."""

from dataclasses import replace

import streamlit as st

from ulpscope.lab import Fix, Result, Source, metric
from ulpscope.lab.parameters import parameters_of
from ulpscope.scenarios.batch_size import (
    LINEAR_FIX,
    LINEAR_TF32_FIX,
    SCENARIO,
    Params,
    block,
    charts,
)
from ulpscope.scenarios.batch_size.kernel_map import find_batch
from ulpscope.text import counted, number
from ulpscope.ui import parts, plain
from ulpscope.ui.charts.errors import error_distribution
from ulpscope.ui.follow.section import follow_section
from ulpscope.ui.view import Page, Section, View

_SEARCH = "batch-size:search"


def _search_button(page: Page[Params]) -> None:
    if st.button("Find a batch size that shows it", width="stretch"):
        found: Result | None = page.compute(
            ("find-batch", page.params), lambda: find_batch(page.params, page.device), "Searching"
        )
        if found:
            values = {name: int(metric(found, name)) for name in found.metrics}
            moved_to = replace(page.params, **values)  # type: ignore[arg-type]
            st.session_state[_SEARCH] = (moved_to, page.device.key, found)
            page.set(**values)
    params, device, found = st.session_state.get(_SEARCH, (None, None, None))
    if found and (params, device) == (page.params, page.device.key):
        st.caption(plain.escape(f"{found.finding} ({found.provenance.source})"))


def _map(page: Page[Params]) -> None:
    detail = page.detail("map", replace(page.params, seed=0, bias=0.0))
    if detail is None:
        return
    parts.show_finding(page, detail)
    params = page.params
    title = parameters_of(Params)[params.extent].label
    size = getattr(params, params.extent)
    cells = detail.tables["map"]
    chart = charts.kernel_map(cells, size, params.batch, title)
    if cell := page.pick(chart, "batch-size-map", detail.provenance):
        page.set(**{params.extent: cell["size"], "batch": cell["batch"]})
    has_blanks = len(cells) < cells["size"].nunique() * cells["batch"].nunique()
    st.caption(
        "Your shape is outlined. Click another to run it, or use the controls at the top."
        + " A blank is a shape too large to run here." * has_blanks
    )


def _stages(page: Page[Params]) -> None:
    tables = page.result.tables
    opening = f"The whole batch of {page.params.batch}, against float64: "
    spread = error_distribution(tables["errors"], covering=(1e-10, 1e-2))
    if page.params.layer != "block":
        page.text(f"{opening}how the outputs' errors are spread.")
        page.chart(spread, "batch-size-errors")
        return
    page.text(f"{opening}the relative error after each stage, and how the final errors are spread.")
    page.charts(
        [charts.error_by_stage(tables["stages"]), spread], "batch-size-stages", "batch-size-errors"
    )


def _first_sample(page: Page[Params]) -> None:
    batch, changed = page.params.batch, int(metric(page.result, "first_sample_differing"))
    if batch == 1:
        page.text("Choose a batch size above 1 to compare the first sample with itself.")
        return
    estimated = ", as estimated" * (page.result.provenance.source is Source.ESTIMATED)
    opening = f"Both runs are on the {page.device.word}{estimated}. In a batch of {batch},"
    if not changed:
        page.text(f"{opening} the first sample gets exactly the outputs that it gets alone.")
        return
    cell = "one output" if page.params.layer == "linear" else "the worst of a position's channels"
    pixels, shape = page.result.tables["first_sample"], block.stage_shapes(page.params)[-1]
    cut = ""
    if len(pixels) < shape[-2] * shape[-1]:
        cut = f" Only the first {pixels['row'].nunique()} × {pixels['column'].nunique()} are drawn."
    page.text(
        f"{opening} the first sample differs from itself alone in {counted(changed, 'output')}, by "
        f"up to {number(metric(page.result, 'first_sample_max_abs'))}. Each cell is {cell}.{cut}"
    )
    with st.container(width=420):
        page.chart(charts.first_sample_gaps(pixels), "batch-size-first-sample")


def _fix(params: Params) -> Fix | None:
    if params.layer != "linear":
        return SCENARIO.fix
    return LINEAR_TF32_FIX if params.matmul_tf32 else LINEAR_FIX


VIEW = View(
    SCENARIO,
    chart=lambda result, params: charts.error_by_batch(result.tables["batches"], params.batch),
    controls=lambda params: (
        "layer",
        "batch",
        *{"block": ["size"], "conv": [], "linear": ["matmul_tf32"]}[params.layer],
    ),
    hidden=lambda params: tuple(set(parameters_of(Params)) - set(block.USES[params.layer])),
    opens_controls=lambda params: None if params.layer == "block" else "Your layer",
    fix=_fix,
    custom_controls=_search_button,
    mechanism=follow_section(block.followed_pair),
    sections=(
        Section("Where the kernel switches to TF32", _map),
        Section("How the errors are spread", _stages),
        Section("The first sample, alone and in the batch", _first_sample),
    ),
)
