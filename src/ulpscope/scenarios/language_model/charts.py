"""The margin against the gap, token by token."""

import json

import altair as alt
import pandas as pd

from ulpscope.ui.charts import theme
from ulpscope.ui.charts.errors import decades, error_x, layered, marked_lines, size_histogram
from ulpscope.ui.charts.plot import Plot, nominal, quantitative

_HEIGHT = 310  # the two texts take the rest of the main chart's place
_ROW_HEIGHT = 210
_MOST_WORDS = 20  # that fit along the axis
_SERIES = {
    "margin": "Lead over the runner-up",
    "gap": "Lead lost to rounding",
}


def margin_and_gap(steps: pd.DataFrame, tokens: int) -> theme.Chart:
    steps = steps.astype({"gap": float})
    points = steps.melt(["token"], list(_SERIES), "series", "logits").dropna()
    points["series"] = points["series"].map(_SERIES)
    low, high = min(-0.25, points["logits"].min()), max(10, points["logits"].max())
    x = quantitative(
        "token",
        title=None,
        scale={"domain": [0.5, tokens + 0.5], "nice": False, "zero": False},
        axis={
            "values": list(steps["token"]),
            "labelExpr": f"{json.dumps([text.strip() for text in steps['text']])}[datum.value - 1]",
            "labelOverlap": tokens > _MOST_WORDS and "greedy",
            "labelAngle": -45,
            "grid": False,
        },
    )
    y = quantitative(
        "logits",
        title="Score",
        # Linear near zero, where the gaps are, and logarithmic above.
        scale={"type": "symlog", "constant": 0.1, "domain": [low, high], "nice": False},
        axis={"values": [-1, -0.25, 0, 0.25, 1, 3, 10], "labelExpr": "datum.value"},
    )
    layers: list[alt.Chart | alt.LayerChart] = list(
        marked_lines(points, list(_SERIES.values()), x, y)
    )
    if not (flip := steps[steps["flips"]]).empty:
        token = int(flip["token"].iloc[0])
        layers = [*_after_flip(token, tokens, x), *layers, _ring(flip, x, y)]
    ties = int(((steps["margin"] == steps["gap"]) & ~steps["flips"]).sum())
    notes = ["The text changes where rounding takes off the whole lead."]
    if ties:
        notes.append("A tie can go either way.")
    return layered(*layers, height=_HEIGHT, notes=notes)


def logit_errors(errors: pd.DataFrame, names: tuple[str, str]) -> list[theme.Chart]:
    """A histogram for each run. They share their axes."""
    domain, charts = decades([*errors["low"], *errors["high"]], (1e-8, 10)), []
    shares = {"domain": [0, max(0.3, errors["share"].max())]}
    for name, (_, own) in zip(names, errors.groupby("series", sort=False), strict=True):
        x = error_x("low", f"Error {name}", domain, 6, relative=False)
        y = quantitative("share", title="Logits", axis={"format": ".0%"}, scale=shares)
        is_zero = own["kind"] == "zero"
        apart = {"Exactly 0": own["count"][is_zero].sum()}
        charts.append(size_histogram(own[~is_zero], x, y, apart, _ROW_HEIGHT))
    return charts


def _ring(flip: pd.DataFrame, x: object, y: object) -> alt.Chart:
    place = pd.DataFrame({"token": flip["token"], "logits": flip["margin"]})
    return Plot(place).mark_point(size=700, color=theme.INK, strokeWidth=2).encode(x=x, y=y)


def _after_flip(token: int, tokens: int, x: object) -> list[alt.Chart]:
    """Shade the tokens for which there is no gap, since the runs have read different text."""
    shaded = pd.DataFrame({"token": [token + 0.5], "end": [tokens + 0.5]})
    words = pd.DataFrame({"token": [token], "words": [f"The texts part at token {token}"]})
    is_late = token > 0.7 * tokens
    return [
        Plot(shaded).mark_rect(color=theme.GREY, opacity=0.15).encode(x=x, x2="end"),
        Plot(words)
        .mark_text(align="right" if is_late else "left", dx=-8, dy=-6, color=theme.INK)
        .encode(x=x, y=alt.value("height"), text=nominal("words")),
    ]
