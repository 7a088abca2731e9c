"""Altair's chart, made quick enough to draw on every change of a control."""

from typing import Any, Self

import altair as alt


class Plot(alt.Chart):
    """Altair searches its whole schema for each channel that is given as a dict: 10 ms a time."""

    def encode(self, **channels: Any) -> Self:  # type: ignore[override]
        return super().encode(**{name: _typed(name, each) for name, each in channels.items()})


def _typed(name: str, channel: Any) -> Any:
    if not isinstance(channel, dict):
        return channel
    kind = next((each.title() for each in ("value", "datum") if each in channel), "")
    return getattr(alt, f"{name[0].upper()}{name[1:]}{kind}")(**channel)
