"""A page's parameters live in its URL. Controls write to it, and each run reads it back."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

import streamlit as st

from ulpscope.errors import InputError
from ulpscope.lab.links import FOLLOWED_KEYS, PAGE_KEYS, read_link, write_link
from ulpscope.lab.parameters import ParameterError, Value, build, parameters_of, values_of
from ulpscope.lab.running import check_size
from ulpscope.lab.scenario import Scenario
from ulpscope.registry import load_scenario
from ulpscope.service.host import shared_host

P = TypeVar("P")

_WRITTEN = "written-link"
_MOST_EARLIER = 100


@dataclasses.dataclass(frozen=True)
class _Written:
    """The link that this session wrote last, and what it had to replace on the way."""

    scenario: str
    link: dict[str, str]
    problems: list[str]
    # The parameters before the latest change of a control, and before that, back to the link or
    # preset that the visitor started from.
    earlier: tuple[Any, ...] = ()


def current(scenario: Scenario[P]) -> tuple[P, list[str]]:
    """The page's parameters, and what was wrong with the link that led here.

    Parameters that can't run together are kept, so that the visitor can mend them, even after a
    reload.
    """
    query = st.query_params.to_dict()
    written: _Written | None = st.session_state.get(_WRITTEN)
    if written and written.link == _own_part(query):
        if written.scenario == scenario.name:
            return read_link(scenario, query)[0], written.problems
        query = {}  # it was left behind by the last page
    params, problems = read_link(scenario, query)
    show(scenario, params, problems, **_followed_in(query))
    return params, problems


def obstacle_to(scenario: Scenario[P], params: P) -> str | None:
    """Why these parameters can't run together, if they can't."""
    try:
        if scenario.check:
            scenario.check(params)
        check_size(scenario, params, shared_host().settings.max_work)
        if scenario.check_steps:
            scenario.check_steps(params)
    except InputError as error:
        return _as_labelled(scenario, error).rstrip(".")
    return None


def _as_labelled(scenario: Scenario[Any], error: InputError) -> str:
    if isinstance(error, ParameterError):
        return error.with_labels(parameters_of(scenario.params_type))
    return str(error)


def show(
    scenario: Scenario[P], params: P, problems: list[str] | None = None, **page_keys: str
) -> None:
    """Make `params` the page's parameters."""
    link = write_link(params)
    query = st.query_params.to_dict()
    kept: dict[str, str] = {
        key: query[key] for key in ("slide", "revealed", "device", "present") if key in query
    }
    st.session_state[_WRITTEN] = _Written(scenario.name, link, problems or [])
    wanted: dict[str, str] = link | kept | page_keys
    if wanted != query:
        st.query_params.from_dict(wanted)


def store(
    scenario: Scenario[Any], values: Mapping[str, Value], *, keeps_followed: bool = False
) -> bool:
    """Change some parameters, and say whether that made a difference."""
    query = st.query_params.to_dict()
    declared = parameters_of(scenario.params_type)
    if any(each.picks_scenario and name in values for name, each in declared.items()):
        scenario = load_scenario(scenario.name, values)
        show(scenario, scenario.params(**values))
        return True
    params, _ = read_link(scenario, query)
    followed = _followed_in(query) if keeps_followed else {}
    trail = (params, *earlier(scenario))[:_MOST_EARLIER]
    try:
        changed = build(scenario.params_type, {**values_of(params), **values})
    except InputError as error:
        changed = params
        show(scenario, params, [f"{_as_labelled(scenario, error)}. Nothing was changed."])
    else:
        show(scenario, changed, None, **followed)
    st.session_state[_WRITTEN] = dataclasses.replace(st.session_state[_WRITTEN], earlier=trail)
    return write_link(changed) != write_link(params)


def earlier(scenario: Scenario[P]) -> tuple[P, ...]:
    """The parameters that the controls passed through on the way here, the latest first."""
    written: _Written | None = st.session_state.get(_WRITTEN)
    return written.earlier if written and written.scenario == scenario.name else ()


def change(scenario: Scenario[Any], values: Mapping[str, Value]) -> None:
    if store(scenario, values):
        st.rerun()


def _followed_in(query: Mapping[str, str]) -> dict[str, str]:
    return {key: query[key] for key in FOLLOWED_KEYS if key in query}


def _own_part(query: Mapping[str, str]) -> dict[str, str]:
    return {
        key: value for key, value in query.items() if key in ("v", "preset") or key not in PAGE_KEYS
    }
