"""Widgets made from a scenario's declarations: its parameters and its presets."""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import streamlit as st

from ulpscope.lab.parameters import Parameter, Value, parameters_of
from ulpscope.lab.scenario import Scenario
from ulpscope.ui import state

P = TypeVar("P")

_LONGEST_SLIDER = 1024


def bound(key: str, value: object, on_change: Callable[[Any], object]) -> dict[str, Any]:
    """Arguments for a widget that shows `value`, and hands the visitor's edits to `on_change`.

    Give the widget `value` as its default too. A browser falls back on that if a run is cut short.
    """
    # Writing an unchanged value would pull a slider from under the pointer.
    if key not in st.session_state or st.session_state[key] != value:
        st.session_state[key] = value
    return {"key": key, "on_change": lambda: on_change(st.session_state[key])}


def parameter_control(
    scenario: Scenario[P],
    params: P,
    name: str,
    *,
    slide: bool,
    also: Mapping[str, Value] | None = None,
) -> None:
    """A number gets a slider if `slide` is set and it suits one, or else a box to type in.

    A change sets the parameters in `also` too.
    """

    def store(new: Value) -> None:
        state.store(scenario, {**(also or {}), name: new})

    declared = parameters_of(scenario.params_type)[name]
    value = getattr(params, name)
    shared = {
        "label": declared.label,
        "help": declared.help,
        **bound(f"{scenario.name}:{name}", value, store),
    }
    kind: Any = type(declared.default)
    if kind is bool:
        st.toggle(value=value, wrap=True, **shared)
    elif declared.options:
        options = list(declared.options)
        st.selectbox(
            options=options,
            index=options.index(value),
            format_func=declared.options.__getitem__,
            **shared,
        )
    elif kind is str:
        st.text_input(value=value, max_chars=int(declared.high), **shared)
    elif slide and declared.stops:
        stops = stops_of(declared, value)
        st.select_slider(value=value, options=list(stops), format_func=stops.get, **shared)
    else:
        low, high = kind(declared.low), kind(declared.high)
        if slide and kind is int and 0 < high - low <= _LONGEST_SLIDER:
            st.slider(value=value, min_value=low, max_value=high, **shared)
        else:
            st.number_input(
                value=value,
                min_value=low,
                max_value=high,
                step=_step(value, low, high) if kind is float else None,
                format="%g" if kind is float else None,
                **shared,
            )


def _step(value: float, low: float, high: float) -> float:
    """A power of ten that fits below the value. Streamlit's 0.01 would disable the minus button."""
    return 10.0 ** (math.ceil(math.log10(value - low or value or high / 10) - 1e-9) - 1)


def stops_of(parameter: Parameter, *also: Any) -> dict[Any, str]:
    """The few values that a control rests at, with their labels. A slider rests at `also` too."""
    if isinstance(parameter.default, bool):
        return {False: "Off", True: "On"}
    if parameter.stops:
        kind: Any = type(parameter.default)
        stops = sorted({*map(kind, parameter.stops), *also})
        return {stop: f"{stop:,}".removesuffix(".0") for stop in stops}
    return {} if parameter.picks_scenario else dict(parameter.options)


def preset_control(scenario: Scenario[P], params: P) -> None:
    labels = {each.name: each.label for each in scenario.presets}
    showing = preset.name if (preset := scenario.preset_showing(params)) else None

    def load(name: str | None) -> None:
        if name is not None:
            state.show(scenario, scenario.params(name))

    st.pills(
        "Presets",
        list(labels),
        default=showing,
        format_func=labels.__getitem__,
        label_visibility="collapsed",
        wrap=True,
        **bound(f"presets:{scenario.name}", showing, load),
    )
