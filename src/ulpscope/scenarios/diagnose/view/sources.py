"""The boxes that take a visitor's tensors. Each is read once, and only from memory.

Streamlit empties a box that a run does not draw, so what was given is kept apart from the boxes.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import streamlit as st

from ulpscope.analysis.sides import Side
from ulpscope.readers import Contents, open_bytes
from ulpscope.ui import aside, plain
from ulpscope.ui.controls import bound

_PLACEHOLDER = "tensor([[ 0.1234, -1.5678],\n        [ 2.0001,  0.4321]], device='cuda:0')"


class Given(NamedTuple):
    identity: Hashable  # stands for the data, which is too large to compare on every run
    name: str
    data: bytes


@dataclass(frozen=True)
class Source:
    """One tensor in a file or a pasted text, or with a key of None, all of them."""

    identity: Hashable
    key: str | None
    contents: Contents = field(compare=False)

    def read(self) -> Side:
        return self.contents.read(self.key)


def kept(name: str, default: Any) -> dict[str, Any]:
    """Arguments for a widget whose value outlives the runs that do not draw it."""
    place = f"diagnose:kept:{name}"
    value = st.session_state.get(place, default)
    return bound(f"diagnose:{name}", value, lambda new: st.session_state.update({place: new}))


def kept_file(label: str, slot: str, **options: Any) -> Given | None:
    """A box for a file, which stays until it is replaced or removed."""
    files: dict[str, Given] = st.session_state.setdefault("diagnose:files", {})
    key = f"diagnose:{slot}"

    def remove() -> None:
        files.pop(slot, None)
        aside.forget(slot)

    def take() -> None:
        remove()
        if file := st.session_state[key]:
            files[slot] = Given(file.file_id, file.name, file.getvalue())

    if st.file_uploader(label, key=key, on_change=take, **options) is None and slot in files:
        with st.container(horizontal=True, vertical_alignment="center"):
            st.caption(plain.escape(f"Still using {files[slot].name}"), width="content")
            st.button("Remove", key=f"remove:{slot}", on_click=remove, type="tertiary")
    return files.get(slot)


def uploaded(labels: Mapping[str, str], *, paired: bool) -> list[Source | None] | None:
    """A row of boxes, by slot. An empty box gives None, and one that can't be read spoils all.

    If the boxes are `paired`, their tensors are matched by name.
    """
    slots = {f"file:{slot}": label for slot, label in labels.items()}
    return _row(slots, lambda slot: kept_file(slots[slot], slot), paired)


def pasted(labels: Mapping[str, str]) -> list[Source | None] | None:
    """As `uploaded`, for text."""
    slots = {f"text:{slot}": label for slot, label in labels.items()}

    def box(slot: str) -> Given | None:
        text = st.text_area(slots[slot], height=110, placeholder=_PLACEHOLDER, **kept(slot, ""))
        data = text.encode(errors="replace")
        return Given(hash(text), slots[slot], data) if text.strip() else None

    return _row(slots, box, paired=True)


def _row(
    slots: Mapping[str, str], box: Callable[[str], Given | None], paired: bool
) -> list[Source | None] | None:
    columns = dict(zip(slots, st.columns(len(slots)), strict=True))
    given: dict[str, Given] = {}
    for slot, column in columns.items():
        with column:
            if each := box(slot):
                given[slot] = each
    opened = {}
    for slot, each in given.items():
        with columns[slot]:
            if contents := _open(slot, each):
                opened[slot] = contents
    if len(opened) < len(given):
        return None

    sources: dict[str, Source] = {}
    for slot, contents in opened.items():
        # The likeliest comes first: the name that was chosen for A, or the one on the box.
        likeliest = (
            next((x.key for x in sources.values()), None) if paired else _named_as(slot, contents)
        )
        may_pair_all = paired and len(contents.entries) > 1
        keys = [None, *contents.entries] if may_pair_all else [*contents.entries]
        keys.sort(key=lambda key: key != likeliest)
        with columns[slot]:
            key = _choose(slot, given[slot].identity, contents, keys)
        # A file's only tensor is paired by its name if every file has that name, and else chosen.
        is_shared = all(key in other.entries for other in opened.values())
        is_chosen = len(keys) > 1 or not (paired and is_shared)
        if is_chosen and len(keys) == 1 and key:
            columns[slot].caption(plain.escape(f"Using its only tensor, {key}"))
        sources[slot] = Source(given[slot].identity, key if is_chosen else None, contents)
    for slot in () if paired else slots:  # one file may hold what several boxes ask for
        for other, contents in opened.items():
            if slot not in sources and (key := _named_as(slot, contents)):
                sources[slot] = Source(given[other].identity, key, contents)
                columns[slot].caption(plain.escape(f"Using {key} from {given[other].name}"))
    return [sources.get(slot) for slot in slots]


def _open(slot: str, given: Given) -> Contents | None:
    identity, name, data = given
    return aside.compute(slot, identity, lambda: open_bytes(data, name), f"Reading {name}")


def _named_as(slot: str, contents: Contents) -> str | None:
    """The entry that a box is for, such as "conv.weight" for the box "file:weight"."""
    return next(
        (x for x in contents.entries if x.rpartition(".")[2] == slot.partition(":")[2]), None
    )


def _choose(
    slot: str, identity: Hashable, contents: Contents, keys: Sequence[str | None]
) -> str | None:
    def label(index: int) -> str:
        key = keys[index]
        return "All, paired by name" if key is None else f"{key} {contents.entries[key].shape}"

    if len(keys) == 1:
        return keys[0]
    choice = kept(f"key:{slot}:{hash((identity, tuple(keys)))}", 0)
    index: int = st.selectbox("Which tensor?", range(len(keys)), format_func=label, **choice)
    return keys[index]
