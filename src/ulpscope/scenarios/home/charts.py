"""The Home page's chart: one output, three times, with its wrong digits marked."""

import pandas as pd

from ulpscope.lab import Result
from ulpscope.ui.charts import theme
from ulpscope.ui.charts.errors import footnote
from ulpscope.ui.charts.plot import Plot, bare, shrinking

_NAME_COLUMNS = 4  # the room for a row's name, counted in digits


def marked_digits(result: Result) -> theme.Chart:
    answers = result.tables["answers"]
    cells = pd.DataFrame(
        [
            (row, column, digit, column >= right)
            for row, (text, right) in enumerate(answers[["text", "right"]].to_numpy())
            for column, digit in enumerate(text)
        ],
        columns=["y", "x", "text", "is_wrong"],
    )
    columns = int(cells["x"].max()) + 1
    room = columns + 9  # so that the digits stay close enough to be read as one number
    x, y = bare("x", -_NAME_COLUMNS, room), bare("y", len(answers) - 0.5, -0.5)
    wrong = cells[cells["is_wrong"]]
    boxes = wrong.assign(x=wrong.x - 0.5, x2=wrong.x + 0.5, y=wrong.y - 0.4, y2=wrong.y + 0.4)
    names = pd.DataFrame({"x": -_NAME_COLUMNS, "y": answers.index, "text": answers["side"]})
    remarks = names.assign(x=columns, text=answers["remark"])
    size = shrinking(44, (room + _NAME_COLUMNS) * 0.8)
    words = shrinking(20, (room + _NAME_COLUMNS) * 1.4)
    place = {"x": x, "y": y}
    return (
        Plot(boxes)
        .mark_rect(color=theme.RED, opacity=0.3, **theme.SILENT)
        .encode(**place, x2="x2", y2="y2")
        + Plot(boxes.assign(y=boxes.y2))
        .mark_rule(color=theme.RED, strokeWidth=3, **theme.SILENT)
        .encode(**place, x2="x2")
        + Plot(cells)
        .mark_text(color=theme.INK, font="monospace", fontSize=size, dy=2)
        .encode(**place, text="text:N")
        + Plot(pd.concat([names, remarks]))
        .mark_text(color=theme.INK, align="left", fontSize=words)
        .encode(**place, text="text:N")
    ).properties(
        height=220,
        title=footnote(["Underlined: wrong. “Exact” is worked out to 16 digits."]),
    )
