"""The page "Your model"."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd
import streamlit as st

from ulpscope.fixes import TF32_OFF
from ulpscope.lab import Device, Fix, Result, Steps, Story
from ulpscope.lab.following import Followed, follow_event
from ulpscope.lab.guesses import probably_if
from ulpscope.lab.phrases import WHAT_DIGITS_MEAN
from ulpscope.scenarios.your_model import offered_models, scenario_for
from ulpscope.scenarios.your_model.advice import METRIC_DIGITS
from ulpscope.scenarios.your_model.catalog import EXAMPLES, Entry, read_models
from ulpscope.scenarios.your_model.charts import layer_errors
from ulpscope.scenarios.your_model.layer import layers_call
from ulpscope.scenarios.your_model.passes import ARITHMETICS
from ulpscope.scenarios.your_model.watching import MOST_SAMPLED
from ulpscope.service.host import shared_host
from ulpscope.text import counted, duration, number, right_to
from ulpscope.ui import parts, plain, state
from ulpscope.ui.charts import theme
from ulpscope.ui.charts.distribution import distribution_chart
from ulpscope.ui.controls import bound
from ulpscope.ui.follow.choice import follow_click
from ulpscope.ui.follow.section import follow_section
from ulpscope.ui.view import Page, Section, View

_KEY_CONTROLS = 3  # that fit beside the chart
_AUTOCAST_OFF = f"# Remove torch.autocast, and then:\n{TF32_OFF}"
_NO_AUTOCAST = Fix(
    {"arithmetic": "float32"},
    _AUTOCAST_OFF,
    "Large layers can run several times slower. The next table shows what each format costs.",
    summary="stop using autocast and TF32",
    line=_AUTOCAST_OFF,
)
_EXAMPLE_FILE = '''\
# team.py
from typing import Literal
import ulpscope

@ulpscope.scenario
def classifier(batch: Literal[1, 4, 16] = 4):
    """Our image classifier, on validation images."""
    return load_model().eval(), load_images()[:batch]'''


def view_for(query: Mapping[str, str]) -> View[Any]:
    if not read_models.cache_info().currsize:  # the file may use torch as it loads
        shared_host().worker.run(None, offered_models)
    scenario = scenario_for(query)
    entry = offered_models()[scenario.params_type().model]
    opening = plain.escape((inspect.getdoc(entry.function) or "").partition("\n\n")[0])
    sections = [
        Section("Should I turn TF32 off?", _arithmetics),
        Section("Does the batch matter?", _batch),
    ]
    if entry.file == EXAMPLES:
        opening += " [Add your own model](#add-your-own-model) with a few lines."
        sections.append(Section("Add your own model", _how_to_add))
    return View(
        replace(scenario, story=lambda _: Story(opening, ())),
        controls=("model", "arithmetic", *entry.controls)[:_KEY_CONTROLS],
        main=_main,
        mechanism=Section("Where it arises", partial(_layers, entry)),
        sections=tuple(sections),
        hidden=("layer",),
        fix=lambda params: (
            _NO_AUTOCAST if ARITHMETICS[params.arithmetic].autocast else scenario.fix
        ),
    )


VIEW = view_for


def _main(page: Page[Any]) -> None:
    outputs = counted(int(page.result.tables["rows"]["total"].max()), "output")
    plain.paragraph(f"All {outputs} of {page.params.model}, against the exact answer.", "key")
    page.chart(distribution_chart(page.result.tables), page.scenario.name)
    if not page.presenting:
        st.caption(WHAT_DIGITS_MEAN)


def _layers(entry: Entry, page: Page[Any]) -> None:
    """While presenting, it draws only the panels of "Follow one number"."""
    layers = page.result.tables["layers"]
    names = layers["layer"].tolist()
    name = page.params.layer or _most_telling(layers)
    if name not in names:
        plain.warning(f"This run has no layer {name[:80]!r}, so another is shown.")
        name = _most_telling(layers)
    if not page.presenting:
        if name != page.params.layer:  # the fix must not move the page on to another layer
            state.store(page.scenario, {"layer": name}, keeps_followed=True)
        _choose_layer(page, layers, name)
    params = replace(page.params, layer=name)
    if not (own := page.detail("layer", params)):
        return
    can_follow = bool(own.metrics.get("can_follow"))
    if not page.presenting:
        _show_layer(page, own, can_follow)
        st.header("Follow one number")
    if can_follow:
        follow_section(partial(_follow, entry)).draw(replace(page, params=params, result=own))
    else:
        page.text("Choose a layer with a float32 matmul or conv, to follow one of its sums.")


def _most_telling(layers: pd.DataFrame) -> str:
    """The first layer that used TF32, or else the first with a matmul or conv."""
    ranked = layers.sort_values(["used_tf32", "has_product"], ascending=False, kind="stable")
    return str(ranked["layer"].iloc[0])


def _choose_layer(page: Page[Any], layers: pd.DataFrame, name: str) -> None:
    def choose(layer: str) -> None:
        state.store(page.scenario, {"layer": layer})

    names = layers["layer"].tolist()
    page.text(
        "Each mark is the error in one layer's outputs, with all that it inherited. Look for where "
        "a line steps up: digits are lost there. Click a layer to look inside it."
    )
    chart = layer_errors(layers, name, page.device.series_name)
    page.chart(chart, "layers", on_click=lambda mark: choose(names[int(mark["position"]) - 1]))
    st.caption(f"Each error is taken from up to {MOST_SAMPLED:,} outputs, picked at random.")
    marked = layers[layers["used_tf32"]].set_index("layer")["tf32_guessed"]
    remarks = {x: f", {probably_if(is_guess)}used TF32" for x, is_guess in marked.items()}
    labels = {x: f"{x} (number {at}{remarks.get(x, '')})" for at, x in enumerate(names, 1)}
    st.selectbox(
        "Layer", names, names.index(name), labels.__getitem__, **bound("layer", name, choose)
    )


def _show_layer(page: Page[Any], own: Result, can_follow: bool) -> None:
    parts.show_finding(page, own)
    shown = int(own.tables["rows"]["total"].max())
    total = int(own.metrics.get("outputs") or shown)
    key = (
        counted(shown, "output") if shown == total else f"The first {shown:,} of {total:,} outputs"
    )
    click = " Click a bar to follow one." if can_follow else ""
    plain.paragraph(f"{key}, against the exact answer.{click}", "key")
    on_click = follow_click if can_follow else None
    page.chart(distribution_chart(own.tables), "one-layer", own.provenance, on_click)


def _follow(
    entry: Entry, params: Any, device: Device, _row: int | None, index: int | None
) -> Steps[Followed]:
    event = yield from layers_call(entry, params, device)
    assert event is not None
    return (yield from follow_event(device, event, index, f"Layer {params.layer}"))


def _arithmetics(page: Page[Any]) -> None:
    detail = page.detail("arithmetics", replace(page.params, arithmetic="defaults", layer=""))
    if not detail:
        return
    table, predictions = detail.tables["table"], detail.metrics["predictions"]
    columns = {
        "Arithmetic": [ARITHMETICS[name].label for name in table["arithmetic"]],
        "The outputs are": table["error"].map(right_to),
    }
    if predictions:
        columns["Predictions changed"] = [f"{n:,} of {predictions:,}" for n in table["changed"]]
    if table["metric"].notna().any():
        columns["Your metric"] = [number(x, METRIC_DIGITS) for x in table["metric"].astype(float)]
    if is_timed := table["seconds"].notna().all():
        columns["Time for one pass"] = table["seconds"].map(duration)
    parts.show_table({**columns, "Source": table["source"]})
    parts.show_finding(page, detail)
    captions = ["FP16 and BF16 are 16-bit formats, which autocast uses for matmuls and convs."]
    if predictions:
        captions.append(
            "A prediction is the highest score in a row of outputs. It has changed if the exact "
            "answer's is another."
        )
    elif "Your metric" not in columns:
        captions.append("To judge these outputs, write `@ulpscope.scenario(metric=your_function)`.")
    if not is_timed:
        captions.append("Only a real GPU can be timed.")
    st.caption(" ".join(captions))


def _batch(page: Page[Any]) -> None:
    if detail := page.detail("batch", replace(page.params, layer="")):
        parts.show_finding(page, detail)
        if detail.tables:
            colours = theme.BLUE, theme.RED, theme.GREY
            chart = distribution_chart(detail.tables, colours, "Digits right or agreeing")
            page.chart(chart, "first-sample", detail.provenance)


def _how_to_add(_: Page[Any]) -> None:
    st.markdown("Write a function that returns your model and its input, and name its file.")
    st.code(_EXAMPLE_FILE)
    st.code("ulpscope app --models team.py", "sh")
