"""Two outputs, from an example, from files or from pasted text."""

from collections.abc import Callable, Hashable

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from ulpscope.analysis.verdicts import PRECISIONS, Precision
from ulpscope.readers.limits import MAX_ELEMENTS, MAX_TEXT_BYTES
from ulpscope.scenarios.diagnose.examples import EXAMPLES, Made, make_example
from ulpscope.scenarios.diagnose.judged import Judged, judge_by_name, judge_sides
from ulpscope.scenarios.diagnose.layer import explain_in_words
from ulpscope.scenarios.diagnose.view import link, sources, verdict
from ulpscope.scenarios.diagnose.view.sources import Source
from ulpscope.service.host import shared_host
from ulpscope.ui import aside, parts, plain, waiting
from ulpscope.ui.page import Frame

_SIDES = {"a": "Output A", "b": "Output B", "reference": "A float64 reference (optional)"}
_PLAN_TITLE = "How exactly were these bits computed?"


def show_example(frame: Frame, source: DeltaGenerator, bar: DeltaGenerator) -> None:
    with bar:
        name = link.choose("example", {k: each.label for k, each in EXAMPLES.items()}, st.pills)

    def job(name: str) -> tuple[Hashable, Callable[[], tuple[Made, Judged]]]:
        def work() -> tuple[Made, Judged]:
            made = make_example(name, frame.device)
            return made, judge_sides(made.sides)

        return ("example", name), work

    if found := frame.compute(*job(name)):
        _show_judged_example(frame, source, name, *found)
    for other in EXAMPLES:  # most visitors go on to the others
        waiting.prepare(frame.device, *job(other))


def _show_judged_example(
    frame: Frame, source: DeltaGenerator, name: str, made: Made, judged: Judged
) -> None:
    with source:
        plain.badge(made.provenance)
    device = frame.device
    where = "A ran on the CPU, and B on the GPU" if device.is_gpu else "Both ran on the CPU"
    lack = "" if device.has_tf32 else ", which has no TF32"
    story = f"{EXAMPLES[name].story} {where}{lack}. The reference is in float64."
    verdict.show_top(frame, judged, story, made.provenance)
    if frame.presenting:
        return
    verdict.show_evidence(judged)
    if judged.comparison.assert_close and (fold := parts.fold(_PLAN_TITLE)):
        max_work = shared_host().settings.max_work
        with fold:
            st.caption("A search for B's plan, given only B and the layer's input and weight.")
            words = frame.compute(
                ("example-plan", name),
                lambda: explain_in_words(made.sides[1], made.layer, max_work),
                "Searching for the plan",
            )
            frame.text(words or "")
    verdict.offer(judged, made.provenance)


def show_files(frame: Frame, source: DeltaGenerator, _: DeltaGenerator) -> None:
    hint = (
        "Save each output with `torch.save(x, 'a.pt')`, or as .npy, .npz, .safetensors, CSV, TSV "
        f"or a printout. The limits are {MAX_ELEMENTS:,} elements, and {MAX_TEXT_BYTES // 10**6} "
        "MB of text. Files are read as data only, and are never written to disk."
    )
    _show_own(frame, source, sources.uploaded(_SIDES, paired=True), hint)


def show_pasted(frame: Frame, source: DeltaGenerator, _: DeltaGenerator) -> None:
    hint = (
        "Paste what `print(x)` shows for a tensor or a NumPy array, then click outside the box. "
        "For more digits, first call `torch.set_printoptions(precision=9, profile='full')`."
    )
    _show_own(frame, source, sources.pasted(_SIDES), hint)


def _show_own(
    frame: Frame, source: DeltaGenerator, given: list[Source | None] | None, hint: str
) -> None:
    precision, scale = _what_is_known()
    if not given or not given[0] or not given[1]:
        st.markdown(hint)
        return
    sides = [each for each in given if each]

    def judge() -> Judged:
        if sides[0].key is None:
            return judge_by_name([each.contents.read_all() for each in sides], precision, scale)
        return judge_sides([each.read() for each in sides], precision, scale)

    judged = aside.compute("verdict", (*sides, precision, scale), judge, "Comparing")
    if judged is None:
        return
    with source:
        st.badge("your own data", icon=":material/person:", color="gray")
    verdict.show_top(frame, judged)
    if not frame.presenting:
        verdict.show_evidence(judged)
        verdict.offer(judged, None)


def _what_is_known() -> tuple[Precision | None, float | None]:
    """Two optional facts that sharpen a verdict."""
    left, middle, _ = st.columns(3)
    precision = left.selectbox(
        "Precision: the coarsest format that either side computed in",
        ["", *PRECISIONS],
        format_func=lambda name: name.upper() or "I don't know",
        help="With FP32, a gap that only TF32 or 16 bits could explain is not called rounding.",
        **sources.kept("precision", ""),
    )
    scale = middle.number_input(
        "Scale: the size of the terms that were summed (optional)",
        min_value=0.0,
        value=None,
        format="%g",
        placeholder="For results that cancel to near zero",
        **sources.kept("scale", None),
    )
    return next((each for each in PRECISIONS if each == precision), None), scale or None
