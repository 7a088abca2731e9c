"""A talk as one HTML file. Each state of each slide is drawn ahead, and its controls are links."""

import base64
import html
import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from string import Template
from typing import Any
from urllib.parse import urlencode

import streamlit as st
import vl_convert
from streamlit.logger import set_log_level
from streamlit.testing.v1 import AppTest

from ulpscope import __version__
from ulpscope.devices.base import Device
from ulpscope.errors import InputError
from ulpscope.lab.links import write_link
from ulpscope.lab.parameters import parameters_of
from ulpscope.service.host import shared_host
from ulpscope.steps import Progress, Steps
from ulpscope.talks.markup import Writer, as_text
from ulpscope.talks.showing import KEYS, Tour
from ulpscope.talks.slides import Slide, Talk, built_in
from ulpscope.ui import fixing, state
from ulpscope.ui.controls import stops_of
from ulpscope.ui.view import names_for

_HERE = Path(__file__).parent
_SHEETS = (_HERE.parent / "ui/style.css", _HERE.parent / "ui/presenting.css", _HERE / "export.css")
_SCRIPT = """
import streamlit as st
from ulpscope.ui.page import Frame
tour, frame = st.session_state.tour, Frame(st.session_state.device, presenting=True)
tour.show(tour.arrive(), frame)
"""


def export(talk: Talk, device: Device) -> Steps[str]:
    host, tour, writer = shared_host(), Tour(talk), Writer()
    set_log_level("error")  # or Streamlit warns that no server is running
    app = AppTest.from_string(_SCRIPT, default_timeout=2 * host.settings.max_seconds)
    app.session_state["tour"], app.session_state["device"] = tour, device
    pages: dict[str, str] = {}
    for stop, (index, _) in enumerate(tour.stops):
        yield Progress(stop / len(tour.stops), f"Slide {index + 1} of {len(talk.slides)}")
        pages |= _pages_at(stop, tour, app, writer)
    yield Progress(1, "Adding the chart library")
    printed = [_address(tour.link(at)) for at, (_, asks) in enumerate(tour.stops) if not asks]
    data = json.dumps({"pages": pages, "pieces": list(writer.pieces), "printed": printed})
    versions = {"ulpscope": __version__, **host.worker.run(None, device.environment)}
    facts = ", ".join(f"{name.replace('_', ' ')}: {text}" for name, text in versions.items())
    return Template((_HERE / "export.html").read_text("utf-8")).substitute(
        title=html.escape(talk.title),
        about=html.escape("\n".join((*writer.meanings, talk.caution, facts))),
        sans=_font("SourceSans"),
        code=_font("SourceCode"),
        style="".join(sheet.read_text("utf-8") for sheet in _SHEETS),
        data=data.replace("<", "\\u003c"),  # so that no text can end the element that holds it
        vega=vl_convert.javascript_bundle(None),  # type: ignore[arg-type]
        script=KEYS.read_text("utf-8") + (_HERE / "export.js").read_text("utf-8"),
    )


def _pages_at(stop: int, tour: Tour, app: AppTest, writer: Writer) -> dict[str, str]:
    """The HTML of every state that the stop's controls and its question's choices lead to."""
    index, is_asking = tour.stops[stop]
    slide = tour.slides[index]
    view, start, choices = slide.view(), slide.params(), range(1, len(slide.choices) + 1)
    links = {f"tour-choice-{n}": _address(tour.link(tour.nexts[stop], n)) for n in choices}
    links["tour-back"] = _address(tour.link(tour.backs[stop]))
    links["tour-next"] = _address(tour.link(tour.nexts[stop]))
    states: list[tuple[Any, int | None]] = [(start, None)]
    if not is_asking:
        states += [(start, choice) for choice in choices]

    def address_of(params: Any, choice: int | None = None) -> str:
        """A state that is named for the first time is drawn in its turn."""
        if (params, choice) not in states:
            states.append((params, choice))
        changes = dict(sorted(write_link(params).items() - write_link(start).items()))
        return _address(tour.link(stop, choice) | changes)

    pages = {}
    for params, choice in states:
        address, controls = address_of(params, choice), ""
        if not (is_asking or slide.follows):
            controls = _controls(slide, params, address_of)
            if fix := view.fix_for(params):
                values = fixing.flipped(view.scenario, params, fix, start)
                links[f"fix:{view.scenario.name}"] = address_of(replace(params, **values))
        app.query_params = tour.link(stop, choice) | write_link(params) | slide.followed
        for failure in (*app.run().exception, *app.error):
            raise InputError(f"slide {index + 1} failed at {address}: {as_text(failure.value)}")
        asked = f'<p class="printed">{html.escape(slide.question)}</p>'
        pages[address] = asked + writer.page(app, links, controls)
    return pages


def _controls(slide: Slide, params: Any, address_of: Callable[[Any], str]) -> str:
    """The key control's stops as links, and what the page's other controls are set to."""
    view, live, parts = slide.view(), _key_control(slide), []
    for name, parameter in parameters_of(type(params)).items():
        value, label = getattr(params, name), html.escape(parameter.label)
        stops = stops_of(parameter, getattr(slide.params(), name), value)
        if name == live:
            parts.append(f'<p>{label}</p><nav class="ulp-stops">')
            for stop, text in stops.items():
                there = replace(params, **{name: stop})
                if not state.obstacle_to(view.scenario, there):
                    link = f'href="{address_of(there)}" aria-current={json.dumps(stop == value)}'
                    parts.append(f"<a {link}>{html.escape(text)}</a>")
            parts.append("</nav>")
        elif name in names_for(view.controls, params):
            parts.append(f"<p>{label}: <b>{html.escape(stops.get(value, str(value)))}</b></p>")
    return "".join(parts)


def _key_control(slide: Slide) -> str:
    """The slide's own, or else the built-in tour's on that page, or else the first with stops."""
    if slide.control is not None:
        return slide.control
    view, params = slide.view(), slide.params()
    declared, mirrored = parameters_of(type(params)), fixing.mirrored_by(view.fix_for(params))
    names = [x for x in names_for(view.controls, params) if stops_of(declared[x]) and x != mirrored]
    usual = [each.control for each in built_in().slides if each.page == slide.page]
    return next((name for name in names if name in usual), names[0] if names else "")


def _address(link: dict[str, str]) -> str:
    return f"#{urlencode(link)}"


def _font(family: str) -> str:
    """Streamlit's own, which the pages' layout was fitted to."""
    file = next(Path(st.__file__).parent.glob(f"static/**/{family}*Upright*.woff2"))
    return f"data:font/woff2;base64,{base64.b64encode(file.read_bytes()).decode()}"
