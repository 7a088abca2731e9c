"""The language-model page."""

import html

import streamlit as st

from ulpscope.lab import Result, Source, metric
from ulpscope.lab.parameters import parameters_of
from ulpscope.scenarios.language_model import SCENARIO, charts, weights
from ulpscope.scenarios.language_model.params import (
    DTYPE_LABELS,
    FIXABLE,
    Params,
    run_labels,
    run_names,
)
from ulpscope.service.settings import DEFAULT_LANGUAGE_MODEL
from ulpscope.text import counted, duration, number, times
from ulpscope.ui import plain, state, waiting
from ulpscope.ui.charts.theme import Chart
from ulpscope.ui.page import Frame
from ulpscope.ui.view import Page, Section, View

_DOWNLOADING = "language-model:downloading"  # the prompt that waits for the model
_PROMPT, _LINKED = "language-model:own-prompt", "language-model:linked-prompt"
_MEGABYTES = "language-model:megabytes"
_STYLE = """<style>
.ulp-texts { display: grid; gap: 0.4rem 1rem; grid-template-columns: 1fr 1fr; margin: 0;
  padding: 0; }
.ulp-texts > div { border: 1px solid #8589954d; border-radius: 0.4rem; padding: 0.3rem 0.6rem; }
.ulp-texts dt { font-size: 0.85rem; font-weight: 600; }
.ulp-texts dd { font-size: 0.95rem; line-height: 1.35; margin: 0; overflow-wrap: anywhere; }
.ulp-texts i { margin-right: 0.2em; opacity: 0.7; }
.ulp-texts mark { background: #d55e0033; border: 1.5px solid #d55e00; border-radius: 0.25rem;
  color: inherit; font-weight: 700; padding: 0 0.15rem; }
@media (max-width: 640px) { .ulp-texts { grid-template-columns: 1fr; } }
</style>"""


def _chart(result: Result, params: Params) -> Chart:
    return charts.margin_and_gap(result.tables["steps"], params.tokens)


def _texts_and_chart(page: Page[Params]) -> None:
    texts, parting = page.result.tables["texts"], page.result.metrics["first_differing_token"]

    def shown(text: str) -> str:
        return html.escape(text).replace("\n", "↵")

    def marked(piece: str) -> str:
        word = piece.lstrip(" ")
        return f"{'' if word == piece else ' '}<mark>{word or '␣'}</mark>"

    def box(label: str) -> str:
        pieces = map(shown, texts[texts["run"] == label]["text"])
        written = "".join(
            marked(piece) if token == parting else piece for token, piece in enumerate(pieces, 1)
        )
        return f"<div><dt>{label}</dt><dd><i>{shown(page.params.prompt)}</i>{written}</dd></div>"

    st.html(f'{_STYLE}<dl class="ulp-texts">{"".join(map(box, run_labels(page.params)))}</dl>')
    page.chart(_chart(page.result, page.params), "language-model")


def _own_prompt(frame: Frame, params: Params) -> None:
    if obstacle := weights.why_not_live():
        if not frame.presenting:
            st.caption(plain.escape(f"To try your own prompt: {obstacle}."))
        return
    source = weights.model_source()
    is_here = weights.local_folder(source) is not None
    known = weights.DEFAULT_MEGABYTES if source == DEFAULT_LANGUAGE_MODEL else None
    megabytes = known or st.session_state.get(_MEGABYTES)
    if not (is_here or megabytes):
        if st.button("Your own prompt: look up the download's size", width="stretch"):
            size = frame.compute(None, lambda: weights.download_megabytes(source), "Asking")
            if size:
                st.session_state[_MEGABYTES] = size
                st.rerun()
        return

    def ask() -> None:
        prompt = st.session_state[_PROMPT]
        waiting.forget_stops()
        if is_here or not prompt.strip():
            state.store(SCENARIO, {"prompt": prompt, "live": True})
        else:
            st.session_state[_DOWNLOADING] = prompt

    # Only a change of the link's prompt may replace what the visitor is typing.
    if _PROMPT not in st.session_state or st.session_state.get(_LINKED) != params.prompt:
        st.session_state[_LINKED] = params.prompt
        if st.session_state.get(_PROMPT, "").strip() != params.prompt:
            st.session_state[_PROMPT] = params.prompt
    declared = parameters_of(Params)["prompt"]
    with st.form("language-model:form", border=False):
        st.text_input(declared.label, key=_PROMPT, max_chars=int(declared.high))
        label = "Run it live" if is_here else f"Download the model ({megabytes:,} MB) and run"
        st.form_submit_button(label, key="language-model:run", on_click=ask, width="stretch")
    if _DOWNLOADING in st.session_state:
        _download(frame, source)


def _download(frame: Frame, source: str) -> None:
    key = ("download", source)
    folder = frame.compute(key, lambda: weights.fetch(source), "Downloading the model")
    if waiting.is_stopped(key, frame.device):
        weights.stop_download(source)
        return  # the prompt goes on waiting, for "Run it again"
    prompt = st.session_state.pop(_DOWNLOADING)
    if folder:
        state.store(SCENARIO, {"prompt": prompt, "live": True})
        st.rerun()


def _cost(page: Page[Params]) -> None:
    page.text(
        f"The time for one token, in a padded batch of {Params.batch}, for a model of "
        "SmolLM2-135M's shape. “The fix” is batch_invariant(). Float32 is another remedy: it "
        "makes flips rare, but does not rule them out, and its weights take twice the memory. "
        "Each ratio is to plain BF16."
    )
    rows = []
    for source, costs in page.result.tables["costs"].groupby("source", sort=False):
        seconds = costs["seconds_per_token"].tolist()
        cells = [f"{duration(each)} ({times(each / seconds[0])})" for each in seconds[1:]]
        rows.append([str(source), duration(seconds[0]), *cells])
    names = [f"{label}{fix}" for fix in ("", " with the fix") for label in DTYPE_LABELS.values()]
    plain.table(rows, ["Source", *names])


def _first_operation(page: Page[Params]) -> None:
    tables = page.result.tables
    if "origin" not in tables:
        has_differed = metric(page.result, "differing_logits") > 0
        page.text(
            "The logits differ, but no module of this model shows where that begins."
            if has_differed
            else "No logit differs between these runs, so there is none to look for."
        )
        return
    origin, plans = tables["origin"].iloc[0], tables["plans"]
    page.text(
        f"While choosing token {origin['token']}, the runs first differ in {origin['module']}: in "
        f"{origin['differing']:,} of this text's {counted(origin['values'], 'value')} there, by "
        f"up to {number(origin['largest_gap'])}. A plan is how an operation rounds, and the order "
        "in which it adds."
    )
    plain.table(
        [
            (row.run, row.call, _plan_in_words(str(row.plan), str(row.source)))
            for row in plans.itertuples()
        ],
        ["Run", "Operation", "Plan"],
    )
    one, other = (list(plans[plans["run"] == label]["plan"]) for label in run_labels(page.params))
    if origin["is_attention"] and page.params.change == "padding":
        page.text(
            f"The padded run's sums over tokens begin with {counted(page.params.padding, 'zero')}. "
            f"So {'although the plan is the same' if one == other and all(one) else 'in any plan'}"
            ", each real term has another place, and may meet other terms first."
        )
    if not all(plans["plan"]) and page.result.provenance.device_name.startswith("CPU"):
        page.text(
            "ulpscope knows few of a CPU's plans. “The same on an H100” shows two of a GPU's."
        )


def _plan_in_words(plan: str, source: str) -> str:
    if not plan:
        return "Not known"
    return plan if source == Source.MEASURED else f"{plan} ({source})"


def _errors(page: Page[Params]) -> None:
    result, (one, other) = page.result, run_names(page.params)
    first, second = (number(metric(result, f"{run}_rms_error")) for run in ("first", "second"))
    tokens = counted(int(metric(result, "tokens_compared")), "token")
    page.text(
        f"Every logit, over the {tokens} for which both runs had read the same text, against the "
        f"same weights in float64. The typical (root mean square) error is {first} {one}, and "
        f"{second} {other}."
    )
    for place, chart in enumerate(charts.logit_errors(result.tables["errors"], (one, other)), 1):
        page.chart(chart, f"language-model-errors-{place}")


def _hidden(params: Params) -> tuple[str, ...]:
    """Stored runs have one size, so sizes are offered for live runs only."""
    unused = {"padding": (), "batch": ("padding",)}.get(params.change, ("batch", "padding"))
    others = ("stored", *unused) if params.live else ("tokens", "batch", "padding")
    return ("prompt", "live", "invariant", *others)


VIEW = View(
    SCENARIO,
    chart=_chart,
    main=_texts_and_chart,
    controls=lambda params: ("change", "dtype" if params.live else "stored"),
    inputs=_own_prompt,
    sections=(
        Section("The cost of batch_invariant(), beside float32", _cost, folded=True),
        Section("The first operation whose bits differ", _first_operation, folded=True),
        Section("How far the scores are from exact", _errors, folded=True),
    ),
    hidden=_hidden,
    fix=lambda params: SCENARIO.fix if params.change in FIXABLE else None,
)
