"""Position channels for diagrams, which have coordinates but no axes."""

from typing import Any


def bare(field: str, low: float, high: float) -> dict[str, Any]:
    """An x or y channel from `low` to `high`. For y, give the bottom first."""
    return {
        "field": field,
        "type": "quantitative",
        "axis": None,
        "scale": {"domain": [low, high], "nice": False, "zero": False},
    }


def shrinking(largest: float, columns: float) -> dict[str, str]:
    """A font size that lets each of `columns` hold one character, however narrow the chart."""
    return {"expr": f"min({largest}, 1.3 * width / {columns})"}
