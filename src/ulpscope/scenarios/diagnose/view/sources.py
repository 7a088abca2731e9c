"""The boxes that take a visitor's tensors. They are read on the worker, and only from memory."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import streamlit as st

from ulpscope.analysis.compare.sides import Side
from ulpscope.readers import open_bytes
from ulpscope.ui.page import Frame

_PLACEHOLDER = "tensor([[ 0.1234, -1.5678],\n        [ 2.0001,  0.4321]], device='cuda:0')"


class _Given(NamedTuple):
    identity: Hashable
    name: str
    data: bytes


@dataclass(frozen=True)
class Source:
    """One tensor in a file or a pasted text."""

    identity: Hashable  # stands for the data, which is too large to compare on every run
    name: str
    key: str
    data: bytes = field(compare=False)

    def read(self) -> Side:
        return open_bytes(self.data, self.name).read(self.key)


def uploaded(frame: Frame, labels: Mapping[str, str]) -> list[Source | None] | None:
    """A row of boxes, by slot. An empty box gives None, and one that can't be read spoils all."""

    def box(slot: str) -> _Given | None:
        file = st.file_uploader(labels[slot], key=f"diagnose:file:{slot}")
        return None if file is None else _Given(file.file_id, file.name, file.getvalue())

    return _row(frame, labels, box)


def pasted(frame: Frame, labels: Mapping[str, str]) -> list[Source | None] | None:
    """As `uploaded`, for text."""

    def box(slot: str) -> _Given | None:
        text = st.text_area(
            labels[slot], key=f"diagnose:text:{slot}", height=110, placeholder=_PLACEHOLDER
        )
        data = text.encode(errors="replace")
        return _Given(hash(text), labels[slot], data) if text.strip() else None

    return _row(frame, labels, box)


def _row(
    frame: Frame, slots: Mapping[str, str], box: Callable[[str], _Given | None]
) -> list[Source | None] | None:
    columns = st.columns(len(slots))
    # Every box is drawn before any is read: a box that a run does not reach loses what it holds.
    given = []
    for column, slot in zip(columns, slots, strict=True):
        with column:
            given.append(box(slot))
    sources = []
    for column, slot, each in zip(columns, slots, given, strict=True):
        with column:
            sources.append(each and _choose_tensor(frame, slot, each))
    return sources if sources.count(None) == given.count(None) else None


def _choose_tensor(frame: Frame, slot: str, given: _Given) -> Source | None:
    identity, name, data = given

    def list_keys() -> dict[str, tuple[int, ...]]:
        return {key: entry.shape for key, entry in open_bytes(data, name).entries.items()}

    shapes = frame.compute_privately(f"keys:{slot}", identity, list_keys, f"Reading {name}")
    if shapes is None:
        return None
    key = next(iter(shapes))
    if len(shapes) > 1:
        key = st.selectbox(
            "Which tensor?",
            list(shapes),
            format_func=lambda each: f"{each} {shapes[each]}",
            key=f"diagnose:key:{slot}:{identity}",
        )
    return Source(identity, name, key, data)
