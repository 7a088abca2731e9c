"""Two outputs, from an example, from files or from pasted text."""

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from ulpscope.lab.parameters import parameters_of
from ulpscope.readers.limits import MAX_ELEMENTS, MAX_TEXT_BYTES
from ulpscope.scenarios.diagnose.examples import EXAMPLES, make_example
from ulpscope.scenarios.diagnose.judged import judge_sides
from ulpscope.scenarios.diagnose.layer import ConvArguments, LayerTensors, explain_in_words
from ulpscope.scenarios.diagnose.view import link, sources, verdict
from ulpscope.scenarios.diagnose.view.sources import Source
from ulpscope.service.host import shared_host
from ulpscope.ui import plain
from ulpscope.ui.page import Frame

_SIDES = {"a": "Output A", "b": "Output B", "reference": "A float64 reference (optional)"}
_OPERANDS = {"input": "The layer's input", "weight": "Its weight", "bias": "Its bias (optional)"}
_PLAN_TITLE = "How exactly were these bits computed?"


def show_example(frame: Frame, source: DeltaGenerator, bar: DeltaGenerator) -> None:
    with bar:
        name = link.choose("example", {k: each.label for k, each in EXAMPLES.items()}, st.pills)
    made = frame.compute(("example", name), lambda: make_example(name, frame.device))
    judged = made and frame.compute(("example-verdict", name), lambda: judge_sides(made.sides))
    if not made or not judged:
        return
    with source:
        plain.badge(made.provenance)
    story = f"{EXAMPLES[name].story} A ran on the CPU, and B on the {frame.device.word}."
    verdict.show_top(frame, judged, story)
    if frame.presenting:
        return
    verdict.show_evidence(judged, made.provenance)
    if judged.comparison.assert_close:
        st.header(_PLAN_TITLE)
        st.caption("A search for B's plan, given only B and the layer's input and weight.")
        max_work = shared_host().settings.max_work
        words = frame.compute(
            ("example-plan", name),
            lambda: explain_in_words(made.sides[1], made.layer, max_work),
            "Searching for the plan",
        )
        frame.text(words or "")


def show_files(frame: Frame, source: DeltaGenerator, _: DeltaGenerator) -> None:
    hint = (
        "Save each output with `torch.save(x, 'a.pt')`, or as .npy, .npz, .safetensors, CSV, TSV "
        f"or a printout. The limits are {MAX_ELEMENTS:,} elements, and {MAX_TEXT_BYTES // 10**6} "
        "MB of text. Files are read as data only, and are never written to disk."
    )
    _show_own(frame, source, sources.uploaded(frame, _SIDES), hint)


def show_pasted(frame: Frame, source: DeltaGenerator, _: DeltaGenerator) -> None:
    hint = (
        "Paste what `print(x)` shows for a tensor or a NumPy array, then click outside the box. "
        "For more digits, first call `torch.set_printoptions(precision=9, profile='full')`."
    )
    _show_own(frame, source, sources.pasted(frame, _SIDES), hint)


def _show_own(
    frame: Frame, source: DeltaGenerator, given: list[Source | None] | None, hint: str
) -> None:
    if not given or not given[0] or not given[1]:
        st.markdown(hint)
        return
    sides = [each for each in given if each]
    judged = frame.compute_privately(
        "verdict", tuple(sides), lambda: judge_sides([each.read() for each in sides]), "Comparing"
    )
    if judged is None:
        return
    with source:
        st.badge("your own data", icon=":material/person:", color="gray")
    verdict.show_top(frame, judged)
    if not frame.presenting:
        verdict.show_evidence(judged, None)
        _show_own_plan(frame, {"A": given[0], "B": given[1]})


def _show_own_plan(frame: Frame, outputs: dict[str, Source]) -> None:
    st.header(_PLAN_TITLE)
    st.markdown(
        "If the outputs come from one `linear` or `conv2d` call, add its tensors. ulpscope then "
        "searches for the rounding and the order of addition that reproduce every bit."
    )
    operands = sources.uploaded(frame, _OPERANDS)
    with st.container(horizontal=True, vertical_alignment="bottom"):
        side = st.radio("Explain", list(outputs), 1, horizontal=True, key="diagnose:side")
        arguments = ConvArguments(
            **{
                name: st.number_input(
                    f"{each.label} of a conv",
                    int(each.low),
                    int(each.high),
                    int(each.default),
                    key=f"diagnose:{name}",
                )
                for name, each in parameters_of(ConvArguments).items()
            }
        )
    input, weight, bias = operands or (None, None, None)
    if not input or not weight:
        return
    max_work = shared_host().settings.max_work

    def search() -> str:
        layer = LayerTensors(input.read(), weight.read(), bias.read() if bias else None, arguments)
        return explain_in_words(outputs[side].read(), layer, max_work)

    key = outputs[side], input, weight, bias, arguments
    if words := frame.compute_privately("plan", key, search, "Searching for the plan"):
        plain.paragraph(words)
