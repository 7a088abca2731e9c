"""The Home page's chart: how far some outputs are from float64, on each side."""

from ulpscope.lab import Result
from ulpscope.text import counted
from ulpscope.ui.charts import theme
from ulpscope.ui.charts.errors import decades, footnote, log_axis
from ulpscope.ui.charts.plot import Plot, quantitative


def errors_by_output(result: Result) -> theme.Chart:
    errors = result.tables["errors"]
    drawn = errors[errors["error"] > 0]
    zeros = len(errors) - len(drawn)
    left_out = [f"Not drawn: {counted(zeros, 'exact output')}"] if zeros else []
    return (
        Plot(drawn, height=theme.DETAIL_HEIGHT, title=footnote(left_out))
        .mark_point(filled=True, size=70, opacity=0.9)
        .encode(
            x=quantitative(
                "output",
                title=(f"{errors['output'].max()} of the outputs, evenly spaced"),
                axis={"labels": False, "ticks": False, "grid": False},
                scale={"nice": False, "zero": False, "padding": 12},
            ),
            y=log_axis("error", "Error against float64", decades(drawn["error"], (1e-8, 1e-1))),
            **theme.series("side", list(dict.fromkeys(errors["side"])), shapes=True),
        )
    )
