"""The kernels behind a scenario's calls, their plans, and one output followed through its sum."""

from typing import Any

import numpy as np
import pandas as pd
import streamlit as st

from ulpscope.analysis.dissection import Dissection, dissect
from ulpscope.arithmetic.plans import Plan
from ulpscope.lab.scenario import Result
from ulpscope.ops.tensors import DTYPE_NAMES, to_array
from ulpscope.steps import Progress, Steps
from ulpscope.text import counted, number
from ulpscope.traces.events import Event
from ulpscope.traces.provenance import Provenance, Source, weakest
from ulpscope.ui import parts, plain
from ulpscope.ui.charts import dissection as charts
from ulpscope.ui.page import Page

_NamedCall = tuple[str, Event]  # a call, named by its workload


def traced_calls(page: Page[Any], params: Any) -> list[_NamedCall] | None:
    key = ("kernels", page.scenario.name, repr(params))
    return page.compute(key, lambda: _inspect(page, params), "Tracing the kernels")


def show_kernels(page: Page[Any]) -> None:
    key = ("kernels", page.scenario.name, repr(page.params))
    calls = traced_calls(page, page.params)
    if calls is None:
        return
    if not calls:
        page.text("With these settings, no call that has a plan ran on this device.")
        return
    st.markdown(
        "A **kernel** is the routine that ran one call. Its **plan** is how it rounds, and the "
        "order in which it adds. With the right plan, any CPU can work out the same output."
    )
    page.details_shown["kernels"] = _as_result(calls, page.device.name)
    for label, event in calls:
        show_call(page, label, event)
    if planned := [(label, event) for label, event in calls if isinstance(event.plan, Plan)]:
        _follow_one_output(page, planned, key)


def _as_result(calls: list[_NamedCall], device_name: str) -> Result:
    table = pd.DataFrame(
        [(label, "; ".join(e.kernels), str(e.plan or ""), str(e.source)) for label, e in calls],
        columns=["call", "kernels", "plan", "source"],
    )
    source = weakest(*(Provenance(event.source, device_name) for _, event in calls))
    return Result("", source, tables={"calls": table})


def _check_in_words(event: Event) -> str:
    """What is known of the plan. Only a full match on a real device is called bit for bit."""
    if event.checked is None:
        if event.plan and event.source == Source.EMULATED:
            return "It follows a rule that was checked on the real GPU, at other shapes."
        return "Not checked against a real device." if event.plan else ""
    matched, total = event.checked
    is_live = event.source == Source.MEASURED
    when = "just now" if is_live else "on the real GPU, with other inputs, when it was recorded"
    outputs = f"{matched:,} of {counted(total, 'output')}"
    if matched == total:
        return f"{outputs} reproduced bit for bit, {when}."
    return f"Not exact: the closest plan matched {outputs}, {when}."


def _inspect(page: Page[Any], params: Any) -> Steps[list[_NamedCall]]:
    assert page.scenario.workloads is not None
    workloads = page.scenario.workloads(params)
    calls = []
    for done, workload in enumerate(workloads):
        yield Progress(done / len(workloads), f"Tracing: {workload.label}")
        ran = page.device.run(
            workload.function, *workload.inputs, flags=workload.flags, tensors=True
        )
        yield Progress((done + 0.5) / len(workloads), f"Finding plans: {workload.label}")
        page.device.find_plans(ran.trace)
        calls += [(f"{workload.label}: {event.call}", event) for event in ran.trace.calls]
    return calls


def show_call(page: Page[Any], label: str, event: Event) -> None:
    with st.container(border=True, gap="xsmall"):
        with st.container(horizontal=True, vertical_alignment="center"):
            st.markdown(f"**{plain.escape(label)}**", width="content")
            plain.badge(Provenance(event.source, page.device.name))
        names, plan = st.columns(2)
        with names:
            if event.kernels:
                st.code("\n".join(event.kernels), language=None, wrap_lines=True)
            elif page.device.is_emulated:
                st.caption("This call was not recorded, so its kernel's name is unknown.")
            else:
                st.caption("No kernel name was traced. That needs a CUDA GPU.")
        with plan:
            page.text(f"Plan: {event.plan}." if event.plan else "No known plan fits this kernel.")
            st.caption(plain.escape(_check_in_words(event)))


def _follow_one_output(page: Page[Any], calls: list[_NamedCall], key: tuple[str, ...]) -> None:
    st.subheader("Follow one output")
    labels = [f"{position}. {label}" for position, (label, _) in enumerate(calls, 1)]
    position = labels.index(st.selectbox("Call", labels))
    _, event = calls[position]
    output = to_array(event.results[0])
    index = parts.clicked_or_typed(
        page,
        charts.first_outputs(output),
        f"outputs-of-call-{position + 1}",
        "index",
        f"Click an output, or type its place (0 to {output.size - 1:,})",
        range(output.size),
        default=0,
    )
    followed = page.compute((*key, position, index), lambda: dissect(event, index))
    if followed is None:
        return
    place = ", ".join(map(str, np.unravel_index(index, output.shape)))
    page.text(f"Output [{place}] {_errors_in_words(followed)}")
    if str(event.call).startswith("conv_transpose"):
        st.caption("Taps that meet no input count as terms of 0, which change nothing.")
    if (dtype := DTYPE_NAMES[event.inputs[0].dtype].upper()) != "FP32":
        st.caption(f"This call's inputs were already {dtype}: what that cast lost is not counted.")
    tables = {"terms": followed.terms, "steps": followed.steps}
    source = Provenance(event.source, page.device.name)
    page.details_shown["one-output"] = Result("", source, tables=tables)
    _show_sum(page, followed)


def _errors_in_words(followed: Dissection) -> str:
    opening = (
        f"is a sum of {counted(len(followed.terms), 'term')}, added in "
        f"{counted(len(followed.steps), 'step')}. The exact answer is {followed.exact:.12g}, and "
        f"the kernel gives {followed.result:.9g}."
    )
    if not np.isfinite(followed.result):
        return f"{opening} It overflowed."
    inputs, sums = followed.input_rounding_error, followed.accumulation_error
    if not inputs and not sums:
        return f"{opening} Nothing was lost."
    if not inputs:
        return f"{opening} All of the error, {number(sums)}, came from accumulation."
    return (
        f"{opening} Rounding the inputs moved it by {number(inputs)}, and accumulation by "
        f"{number(sums)}."
    )


def _show_sum(page: Page[Any], followed: Dissection) -> None:
    if np.isfinite(followed.result):
        errors = {
            "Input rounding": followed.input_rounding_error,
            "Accumulation": followed.accumulation_error,
        }
        pair = charts.error_sources(errors), charts.step_errors(followed.steps)
        page.charts(pair, "error-sources", "step-errors")
    st.caption(
        "A step adds one or more products to a running total. Slices and lanes are totals that "
        "start from zero, and are joined at the end. Accumulation counts all rounding after the "
        "inputs': the steps, the joins, the bias and the output's dtype."
    )
    terms, steps = st.tabs(["Terms, in the order added", "Steps"])
    _show_numbers(terms, followed.terms)
    _show_numbers(steps, followed.steps)


def _show_numbers(place: Any, table: pd.DataFrame) -> None:
    """Nine digits tell any two float32 numbers apart."""
    columns: dict[str, Any] = {
        name: st.column_config.NumberColumn(
            name.replace("_", " ").capitalize(),
            format="%.8e" if table[name].dtype.kind == "f" else "%d",
        )
        for name in table.columns
    }
    place.dataframe(table, column_config=columns, hide_index=True, height=280)
