"""Altair's chart and channels, made quick enough to draw on every change of a control."""

from functools import partial
from typing import Any, Self

import altair as alt
from altair.utils import parse_shorthand


class Plot(alt.Chart):
    """Altair searches its whole schema for each channel given as a dict or text: 10 ms a time."""

    def encode(self, **channels: Any) -> Self:  # type: ignore[override]
        return super().encode(**{name: _typed(name, each) for name, each in channels.items()})

    def add_params(self, *params: Any) -> Self:
        """Altair would name the chart by printing its whole table and hashing that."""
        return super().add_params(*params).properties(name=f"view_of_{params[0].name}")

    def copy(self, deep: Any = True, ignore: list[str] | None = None) -> Self:
        """Layering copies each chart in full several times, but changes only its parameters."""
        return super().copy(["params"] if deep is True else deep, ignore)


def _typed(name: str, channel: Any) -> Any:
    if isinstance(channel, list):
        return [_typed(name, each) for each in channel]
    if isinstance(channel, str):
        # Altair would look a shorthand up in the table, even if it names its type or needs none.
        parsed = parse_shorthand(channel)
        channel = parsed if "type" in parsed or name.endswith("2") else {"shorthand": channel}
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
