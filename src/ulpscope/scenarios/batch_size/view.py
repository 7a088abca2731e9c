"""The batch-size page."""

from dataclasses import replace
from functools import partial
from typing import Any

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
from ulpscope.scenarios.batch_size.kernel_map import find_batch, tf32_without_running
from ulpscope.text import counted, number
from ulpscope.ui import parts, plain, state
from ulpscope.ui.charts.errors import error_distribution
from ulpscope.ui.follow.section import follow_section
from ulpscope.ui.page import Frame
from ulpscope.ui.view import Page, Section, View

_SEARCH = "batch-size:search"


def _can_run(params: Params) -> bool:
    return not state.obstacle_to(SCENARIO, params)


def _search_button(page: Page[Params]) -> None:
    if st.button("Find a batch size that shows it", width="stretch"):
        found: Result | None = page.compute(
            ("find-batch", page.params),
            lambda: find_batch(page.params, page.device, _can_run),
            "Searching",
        )
        if found:
            values = {name: int(metric(found, name)) for name in found.metrics}
            moved_to = replace(page.params, **values)  # type: ignore[arg-type]
            st.session_state[_SEARCH] = (moved_to, page.device.key, found)
            page.set(**values)
    params, device, found = st.session_state.get(_SEARCH, (None, None, None))
    if found and (params, device) == (page.params, page.device.key):
        st.caption(plain.escape(f"{found.finding} ({found.provenance.source})"))


def _without_running(frame: Frame, params: Params) -> None:
    work = partial(tf32_without_running, params, frame.device)
    if found := frame.compute(("tf32-without-running", params), work):
        parts.show_finding(frame, found)


def _map(page: Page[Params]) -> None:
    params = page.params
    detail = page.detail("map", replace(params, seed=0, bias=0.0))
    if detail is None:
        return
    parts.show_finding(page, replace(detail, finding=f"{detail.finding} Click one to run it."))

    def values_at(size: int, batch: int) -> dict[str, Any]:
        return {params.extent: size, "batch": batch}

    cells = detail.tables["map"]
    shapes = zip(cells["size"], cells["batch"], strict=True)
    cells = cells.assign(can_run=[_can_run(replace(params, **values_at(*at))) for at in shapes])
    title = parameters_of(Params)[params.extent].label
    chart = charts.kernel_map(cells, getattr(params, params.extent), params.batch, title)
    if cell := page.pick(chart, "batch-size-map", detail.provenance):
        page.set(**values_at(cell["size"], cell["batch"]))


def _stages(page: Page[Params]) -> None:
    tables = page.result.tables
    spread = error_distribution(tables["errors"], covering=(1e-10, 1e-2))
    if page.params.layer != "block":
        page.text(f"Every output in the batch of {page.params.batch}, by the size of its error.")
        page.chart(spread, "batch-size-errors")
        return
    page.text("The step at which the error comes in, and every output by the size of its error.")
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
    without_running=_without_running,
    mechanism=follow_section(block.followed_pair),
    sections=(
        Section("Which shapes get TF32", _map),
        Section("How the errors are spread", _stages, folded=True),
        Section("The first sample, alone and in the batch", _first_sample, folded=True),
    ),
)
