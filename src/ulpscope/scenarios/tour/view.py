"""The Tour page: the operator's talk or the built-in one, a slide at a time."""

from pathlib import Path

import streamlit as st

from ulpscope.errors import InputError
from ulpscope.lab.running import experiment_job
from ulpscope.service.settings import read_settings
from ulpscope.talks.download import offer_download
from ulpscope.talks.showing import KEYS, Tour
from ulpscope.talks.slides import read_talk
from ulpscope.ui import plain, scripting, waiting
from ulpscope.ui.page import Frame
from ulpscope.ui.shell import let_the_browser_draw

_PRESSES = Path(__file__).with_name("presses.js").read_text("utf-8")


def show(frame: Frame) -> None:
    try:
        talk = read_talk(read_settings().talk)
    except InputError as error:
        plain.error(f"The server is not set up correctly: {error}")
        return
    st.set_page_config(f"{talk.title} · ulpscope")
    tour = Tour(talk)
    stop = tour.arrive()
    scripting.run_in_browser(KEYS)
    with st.container(key="unseen-clicker"):
        _take_presses(tour, stop)
    tour.show(stop, frame)
    if not frame.presenting:
        offer_download(talk, frame)
    let_the_browser_draw()
    coming = talk.slides[tour.stops[tour.nexts[stop]][0]]
    job = experiment_job(coming.view().scenario, coming.params(), frame.device)
    waiting.prepare(frame.device, *job)


def _take_presses(tour: Tour, stop: int) -> None:
    """presses.js counts the presses of both buttons, since a busy server drops some."""

    def last_move() -> dict[str, int]:
        return st.session_state.get("clicker", {}).get("move") or {"stop": stop, "presses": 0}

    presses = last_move()["presses"]
    mount = st.components.v2.component("tour_presses", js=_PRESSES, isolate_styles=False)
    mount(
        key="clicker",
        data={"stop": stop, "presses": presses, "nexts": tour.nexts, "backs": tour.backs},
        on_move_change=lambda: tour.go_to(last_move()["stop"]),
    )
