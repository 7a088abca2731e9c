"""The answer, what went in, and the bill, as HTML. The sum has a module of its own."""

from html import escape

from ulpscope.arithmetic.formats import TF32, round_to
from ulpscope.lab.following import Followed
from ulpscope.text import number, percent
from ulpscope.ui.follow.digits import Notation, bits
from ulpscope.ui.follow.stepper import side_name, stepper


def panels(followed: Followed) -> str:
    parts = {
        "The answer": _answer(followed),
        "What went in": _inputs(followed),
        "The sum": stepper(followed),
        "The bill: what made the gap": _bill(followed),
    }
    return "".join(
        f"<section><h3>{count}. {title}</h3>{body}</section>"
        for count, (title, body) in enumerate(parts.items(), 1)
    )


def _row(heading: str, *cells: str) -> str:
    return f"<tr><th>{heading}</th>{''.join(cells)}</tr>"


def _figure(text: str) -> str:
    return f'<td class="figure">{text}</td>'


def _answer(followed: Followed) -> str:
    exact = followed.exact
    notation = Notation.suiting(exact, *(each.value for each in followed.answers))
    rows = [
        _row("Exact", _figure(notation.marked(exact, exact)), "<td>worked out to 16 digits</td>")
    ]
    for side, answer in enumerate(followed.answers):
        error = abs(answer.value - exact)
        words = f"off by {number(error)}" if error else "exact"
        written = _figure(notation.marked(answer.value, exact))
        rows.append(_row(side_name(followed, side), written, f"<td>{words}</td>"))
    key = "<p>Wrong digits are <mark>marked</mark>.</p>" * any("<mark>" in row for row in rows)
    return f'<table class="answer">{"".join(rows)}</table>{key}'


def _inputs(followed: Followed) -> str:
    sums = [(stage, each) for stage in followed.stages for each in stage.sides]
    stage, shown = next((pair for pair in sums if pair[1].shortening), sums[0])
    rows = []
    for name, value in zip(("An input", "Its weight"), shown.sample, strict=True):
        notation, pattern = (
            Notation.suiting(value),
            bits(value, is_shortened=bool(shown.shortening)),
        )
        cells = [f'<td class="figure bits">{pattern}</td>', _figure(notation.marked(value, value))]
        if shown.shortening:
            short = float(round_to(value, TF32, shown.shortening))
            cells += ["<td>→</td>", _figure(notation.marked(short, value))]
        rows.append(_row(name, *cells))
    users = [side_name(followed, side) for side, each in enumerate(stage.sides) if each.shortening]
    words = "both sides use them all"
    if users:
        probably = "probably " * shown.is_assumed
        words = f"TF32 {probably}rounds off the last 13, struck out here, {_sides(users)}"
    return (
        f'<div class="scrolls"><table>{"".join(rows)}</table></div>'
        f"<p>Each product in the sum is an input times a weight. Float32 stores each in 32 bits, "
        f"and {words}.</p>"
    )


def _sides(names: list[str]) -> str:
    return "on both sides" if len(names) > 1 else f"but only for {names[0]}"


def gap_parts(followed: Followed) -> dict[str, float]:
    """What each cause adds to the second side's output, less what it adds to the first's."""
    first, second = followed.answers
    parts = {
        "Inputs rounded to TF32": second.from_shortening - first.from_shortening,
        "Order of adding": second.from_adding - first.from_adding,
    }
    if followed.last_function:
        last = second.from_last_function - first.from_last_function
        parts[f"Rounding in the {followed.last_function}"] = last
    return parts


def _bill(followed: Followed) -> str:
    first, second = followed.answers
    parts = gap_parts(followed)
    notation = Notation.suiting(first.value, second.value).showing(*parts.values())
    sizes = sum(map(abs, parts.values()))
    rows = []
    for cause, part in parts.items():
        share = abs(part) / sizes if sizes else 0
        bar = f'<span class="bar" style="width:{share:.1%}"></span>'
        rows.append(_row(escape(cause) + bar, _figure(notation.signed(part))))
    # The total is that of the figures as written, so that a reader's own sum comes out.
    total = notation.signed(sum(map(notation.rounded, parts.values())))
    rows.append(_row("The gap", _figure(total)))
    return f'<table class="bill">{"".join(rows)}</table><p>{_verdict(followed, parts)}</p>'


def _verdict(followed: Followed, parts: dict[str, float]) -> str:
    first, second = followed.answers
    shortening, adding, *_ = sizes = [abs(part) for part in parts.values()]
    if first.value == second.value:
        words = "The two sides agree here."
    elif shortening > sum(sizes) / 2:
        words = f"TF32 accounts for {percent(shortening / sum(sizes))} of it."
    elif adding:
        words = "Each addition rounds, so adding another way gives another answer."
    else:
        words = f"The {followed.last_function} rounds its result."
    shared = " TF32 moved both alike, so its error is not in the gap."
    return words + shared * bool(first.from_shortening and not shortening)
