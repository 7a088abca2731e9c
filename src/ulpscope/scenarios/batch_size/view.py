"""The batch-size page."""

from dataclasses import replace
from functools import partial
from typing import Any

import streamlit as st

from ulpscope.lab import Fix, Result, metric
from ulpscope.lab.parameters import parameters_of
from ulpscope.scenarios.batch_size import (
    LINEAR_FIX,
    LINEAR_TF32_FIX,
    SCENARIO,
    Params,
    block,
    charts,
)
from ulpscope.scenarios.batch_size.experiment import follow
from ulpscope.scenarios.batch_size.kernel_map import find_batch, tf32_without_running
from ulpscope.ui import parts, plain, state
from ulpscope.ui.follow.section import follow_section, show_distribution
from ulpscope.ui.page import Frame
from ulpscope.ui.view import Page, Section, View

_SEARCH = "batch-size:search"


def _can_run(params: Params) -> bool:
    return not state.obstacle_to(SCENARIO, params)


def _main(page: Page[Params]) -> None:
    spread, sweep = st.columns((7, 3))
    with spread:
        show_distribution(page, "One sample's")
    with sweep:
        plain.paragraph(f"{page.device.word}, by batch. Click one.", "key")
        chart = charts.digits_by_batch(page.result.tables["batches"], page.params.batch)
        page.chart(chart, "batch-size-sweep", on_click=partial(state.store, SCENARIO))
        if page.result.tables["batches"]["tf32"].any() and not page.presenting:
            st.caption("The GPU picks a routine for each size, and only some use TF32.")


def _search_button(page: Page[Params]) -> None:
    is_showing = page.result.metrics["used_tf32"] != page.result.metrics["used_tf32_alone"]
    if not is_showing and st.button("Find a batch size that switches TF32", width="stretch"):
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
    page.chart(
        chart,
        "batch-size-map",
        detail.provenance,
        on_click=lambda cell: state.store(SCENARIO, values_at(cell["size"], cell["batch"])),
    )


def _stages(page: Page[Params]) -> None:
    page.text(f"The typical error of the whole batch of {page.params.batch}, after each step.")
    page.chart(charts.error_by_stage(page.result.tables["stages"]), "batch-size-stages")


def _fix(params: Params) -> Fix | None:
    if params.layer != "linear":
        return SCENARIO.fix
    return LINEAR_TF32_FIX if params.matmul_tf32 else LINEAR_FIX


VIEW = View(
    SCENARIO,
    chart=lambda result, _: charts.distribution(result),
    main=_main,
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
    mechanism=follow_section(follow),
    sections=(
        Section("Which shapes get TF32", _map),
        Section("The step at which the error comes in", _stages, folded=True),
    ),
)
