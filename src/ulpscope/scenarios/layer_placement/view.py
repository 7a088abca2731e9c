"""The One layer on the GPU page."""

from dataclasses import replace

import streamlit as st

from ulpscope.scenarios.layer_placement import FIX, SCENARIO, Params, charts
from ulpscope.scenarios.layer_placement.generator import LAYER_NAMES, placing
from ulpscope.scenarios.layer_placement.profile import chrome_trace
from ulpscope.scenarios.layer_placement.route import fix_code
from ulpscope.text import duration, number
from ulpscope.ui import controls, parts, plain, state
from ulpscope.ui.drawing import download
from ulpscope.ui.page import Frame
from ulpscope.ui.parts import show_finding
from ulpscope.ui.view import Page, Section, View


def _show_main(page: Page[Params]) -> None:
    left, right = st.columns(2)
    with left:
        page.chart(charts.route_diagram(page.result), "route")
    with right:
        if "error" in page.result.tables:
            error = page.result.tables["error"].iloc[0]
            page.text(f"PyTorch's message ({error.source}):")
            st.code(error.message, language=None, wrap_lines=True)
        else:
            page.chart(charts.layer_errors(page.result), "layer-errors")


def _choose_layers(_: Frame, params: Params) -> None:
    st.pills(
        "Layers on the GPU",
        LAYER_NAMES,
        selection_mode="multi",
        wrap=True,
        help="conv is a ConvTranspose2d, and norm a BatchNorm2d. The rest stay on the CPU.",
        **controls.bound(
            "layers-on-gpu",
            list(params.on_gpu),
            lambda chosen: state.store(SCENARIO, placing(*chosen)),
        ),
    )


def _show_layers(page: Page[Params]) -> None:
    page.text(
        "A layer adds error by its own rounding, and inherits error from its input. "
        "Each is a share of the output's size: 1e-4 leaves about four digits right."
    )
    layers = page.result.tables["layers"][["layer", "device", "added", "inherited", "total"]]
    plain.table(
        [(layer, device, *map(number, errors)) for layer, device, *errors in layers.to_numpy()],
        ("Layer", "Device", "Added", "Inherited", "Error so far"),
    )


def _show_outputs(page: Page[Params]) -> None:
    if "outputs" not in page.result.tables:
        page.text("PyTorch stopped before the end, so there is no picture.")
        return
    page.text("The generator is untrained, so its 28×28 picture is noise.")
    page.charts(charts.outputs(page.result), "outputs")


def _show_costs(page: Page[Params]) -> None:
    params = replace(page.params, seed=0)  # kernels and times don't depend on the values
    result = page.detail("costs", params)
    if result is None:
        return
    show_finding(page, result)
    if "costs" not in result.tables:
        return
    page.chart(charts.stage_times(result), "stage-times", result.provenance)
    costs = result.tables["costs"]
    on_gpu = costs[costs.kind == "Layer on the GPU"]
    if not (fold := parts.fold("Each GPU layer's kernels, and the profiler's trace")):
        return
    with fold:
        if on_gpu.empty:
            page.text("No layer ran on the GPU.")
        else:
            kernels = [
                "; ".join(each.splitlines()) or "(not named here)" for each in on_gpu.kernels
            ]
            rows = zip(on_gpu.stage, on_gpu.seconds.map(duration), kernels, strict=True)
            plain.table(rows, ("Layer", "Time", "GPU kernels, in order"))
        _offer_trace(page, params)


def _offer_trace(page: Page[Params], params: Params) -> None:
    trace = page.compute(("trace", params), lambda: chrome_trace(params, page.device), "Profiling")
    if trace is None:
        return
    download("Download the profiler's trace", trace.value, "ulpscope-trace.json")
    words = f"Open it in Perfetto or chrome://tracing. Its source is “{trace.provenance}”."
    if page.device.is_emulated:
        words += " Each stage was profiled on its own, and they are joined end to end."
    page.text(words)


VIEW = View(
    SCENARIO,
    chart=lambda result, _: (charts.route_diagram(result), charts.layer_errors(result)),
    main=_show_main,
    controls=lambda params: ("conv_tf32",) if params.on_gpu else (),
    inputs=_choose_layers,
    sections=(
        Section("Which layer adds the error, and which inherits it", _show_layers, folded=True),
        Section("The generator's picture", _show_outputs, folded=True),
        Section("Time, stage by stage", _show_costs, folded=True),
    ),
    fix=lambda params: replace(FIX, code=fix_code(params)) if params.on_gpu else None,
    hidden=(*LAYER_NAMES, "conv_tf32", "leave_out_transfers"),
)
