"""Small pieces that several views share."""

from collections.abc import Callable
from typing import Any

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from ulpscope.lab.exports import Document, to_csv
from ulpscope.lab.scenario import Result
from ulpscope.storage import to_json
from ulpscope.text import duration, times
from ulpscope.ui import plain
from ulpscope.ui.drawing import download, offer_pictures
from ulpscope.ui.page import Frame


def fold(title: str, *, is_open: bool = False) -> DeltaGenerator | None:
    """A part that is folded away. None while it is closed, so that it costs nothing."""
    folded = st.expander(title, is_open, key=f"fold:{title}", on_change="rerun")
    return folded if folded.open else None


def show_finding(frame: Frame, detail: Result) -> None:
    """A detail's finding, with its source and caveats."""
    frame.text(detail.finding)
    plain.badge(detail.provenance)
    for note in detail.notes:
        st.caption(plain.escape(note))


def show_table(columns: dict[str, Any]) -> None:
    plain.table(zip(*columns.values(), strict=True), list(columns))


def show_timings(frame: Frame, detail: Result, heading: str) -> bool:
    """A result of `time_with_and_without_tf32`. Says whether it held any timings."""
    timings = detail.tables["timings"]
    if timings.empty:
        frame.text(detail.finding)
        return False
    show_finding(frame, detail)
    columns = {
        heading: timings["label"],
        "TF32 off": timings["without_tf32"].map(duration),
        "TF32 allowed": timings["with_tf32"].map(duration),
    }
    if frame.device.has_tf32:  # otherwise the ratio is only noise
        columns["Speed-up from TF32"] = timings["speed_up"].map(times)
    show_table(columns)
    st.caption(
        "Each is a median of several rounds, after a warm-up, and waits for the device to finish."
    )
    return True


def offer_data(
    name: str, document: Callable[[], Document], for_csv: Callable[[], Document] | None = None
) -> DeltaGenerator | None:
    """A fold with a document as CSV and as JSON, and a picture of each chart drawn so far."""
    if folded := fold("Downloads"):
        with folded:
            with st.container(horizontal=True, width="content"):
                download("CSV", lambda: to_csv((for_csv or document)()), f"{name}.csv")
                download("JSON", lambda: to_json(document()), f"{name}.json")
            offer_pictures()
    return folded
