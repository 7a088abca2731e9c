"""Altair's chart and channels, made quick enough to draw on every change of a control."""

from functools import partial
from typing import Any, Self

import altair as alt


class Plot(alt.Chart):
    """A chart whose `encode` hands Altair its own channel classes, such as `alt.X`.

    Given a dict or text, Altair searches its whole schema for the class. That would add 0.1 to
    0.3 s to each change of a main chart, which takes about 0.2 s in all.
    """

    def encode(self, **channels: Any) -> Self:  # type: ignore[override]
        return super().encode(**{name: _typed(name, each) for name, each in channels.items()})


def _typed(name: str, channel: Any) -> Any:
    if isinstance(channel, list):
        return [_typed(name, each) for each in channel]
    if isinstance(channel, str):
        channel = {"shorthand": channel}
    if not isinstance(channel, dict):
        return channel
    kind = next((each.title() for each in ("value", "datum") if each in channel), "")
    return getattr(alt, f"{name[0].upper()}{name[1:]}{kind}")(**channel)


def _channel(kind: str, field: str, /, **options: Any) -> dict[str, Any]:
    return {"field": field, "type": kind, **options}


quantitative = partial(_channel, "quantitative")
ordinal = partial(_channel, "ordinal")
nominal = partial(_channel, "nominal")


def bare(field: str, low: float, high: float) -> dict[str, Any]:
    """An x or y channel with no axis, from `low` to `high`. For y, `low` is the bottom."""
    return quantitative(
        field, axis=None, scale={"domain": [low, high], "nice": False, "zero": False}
    )


def shrinking(largest: float, columns: float) -> dict[str, str]:
    """A font size that lets each of `columns` hold one character, however narrow the chart."""
    return {"expr": f"min({largest}, 1.3 * width / {columns})"}
