"""The kernels behind a scenario's calls, and their plans."""

from dataclasses import replace
from itertools import islice
from typing import Any

import pandas as pd
import streamlit as st

from ulpscope.lab.runs import run_on
from ulpscope.lab.scenario import Result
from ulpscope.steps import Progress, Steps
from ulpscope.text import counted
from ulpscope.traces.events import Event
from ulpscope.traces.provenance import Provenance, Source, weakest
from ulpscope.ui import plain
from ulpscope.ui.page import Page

_NamedCall = tuple[str, Event]  # a call, named by its run
_MOST_RUNS = 4  # of the thousands that a fuzzer may make


def traced_calls(page: Page[Any], params: Any) -> list[_NamedCall] | None:
    key = ("kernels", page.scenario.name, repr(params))
    return page.compute(key, lambda: _inspect(page, params), "Tracing the kernels")


def show_kernels(page: Page[Any]) -> None:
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
    assert page.scenario.runs is not None
    runs = list(islice(page.scenario.runs(params), _MOST_RUNS))
    calls = []
    for done, run in enumerate(runs):
        yield Progress(done / len(runs), f"Tracing: {run.name}")
        ran = run_on(page.device, run, tensors=True)
        yield Progress((done + 0.5) / len(runs), f"Finding plans: {run.name}")
        page.device.find_plans(ran.trace)
        bare = (replace(event, operands=(), results=()) for event in ran.trace.calls)
        calls += [(f"{run.name}: {event.call}", event) for event in bare]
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
