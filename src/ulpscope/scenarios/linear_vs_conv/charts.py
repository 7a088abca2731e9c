"""The chart for the Linear and the 1×1 conv."""

from ulpscope.lab import Result, metric
from ulpscope.text import agree_to, right_to
from ulpscope.ui.charts import theme
from ulpscope.ui.charts.bars import Bar, error_bars


def errors_and_gap(result: Result) -> theme.Chart:
    """How far each version is from the exact answer, and how far they are from each other."""
    bars = []
    for name, colour in (("Linear", theme.BLUE), ("Conv", theme.RED)):
        error = metric(result, f"{name.lower()}_error")
        bars.append(Bar(f"{name}: {right_to(error, relative=False)}", error, colour))
    gap = metric(result, "max_abs")
    bars.append(Bar(f"The two {agree_to(gap, relative=False)}", gap, theme.GREY, is_main=False))
    return error_bars(bars, "Worst error or gap", (1e-8, 1e-2), relative=False)
