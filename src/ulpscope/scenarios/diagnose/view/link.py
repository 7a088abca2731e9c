"""The page's choices, which live in its URL. A visitor's data never does."""

from collections.abc import Callable, Mapping
from typing import Any

import streamlit as st

from ulpscope.lab import InputError
from ulpscope.lab.links import LINK_VERSION, PAGE_KEYS
from ulpscope.lab.parameters import Parameter
from ulpscope.ui import plain
from ulpscope.ui.controls import bound

_KEYS = ("input", "example", "pair", *PAGE_KEYS)


def choose(name: str, labels: Mapping[str, str], widget: Callable[..., Any]) -> str:
    """Draw a row of options, and return the chosen one. The first is the default."""
    chosen, problem = next(iter(labels)), None
    try:
        declared = Parameter(chosen, name, "", options=labels)
        chosen = str(declared.parse(name, st.query_params.get(name, chosen)))
    except InputError as error:
        problem = f"In the link, {error}. Using {chosen} instead."
    _write(name, chosen)
    widget(
        name.capitalize(),
        list(labels),
        default=chosen,
        format_func=labels.__getitem__,
        label_visibility="collapsed",
        wrap=True,
        **bound(f"diagnose:{name}", chosen, lambda new: _write(name, new or chosen)),
    )
    if problem:
        plain.warning(problem)
    return chosen


def _write(name: str, value: str) -> None:
    query = st.query_params.to_dict()
    kept = {key: each for key, each in query.items() if key in _KEYS}
    if (wanted := kept | {"v": LINK_VERSION, name: value}) != query:
        st.query_params.from_dict(wanted)
