"""The sum, step by step. Every step is written here, and follow.js shows one at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from html import escape
from itertools import accumulate

from ulpscope.analysis.dissection import Moment
from ulpscope.lab.following import Followed, Stage, Sum
from ulpscope.text import counted, number
from ulpscope.ui.follow.digits import Notation

_SYMBOLS = "●▲"
_LEAST_DRAWN, _USUAL_MOST = 1e-9, 2e-3  # errors, as shares of a sum's size
_MOST_TICKS = 5
_MOST_BOXES = 32
_MOST_NOTCHES = 96
_SUM_WIDTH, _CLOSING_WIDTH = 12, 1  # relative to each other


@dataclass(frozen=True)
class Step:
    stage: int
    caption: str
    width: float
    moments: tuple[Moment | None, ...]  # for each side; None where its order is not known


def side_name(followed: Followed, side: int) -> str:
    name = escape(followed.answers[side].name)
    return f'<span class="side-{side}" aria-hidden="true">{_SYMBOLS[side]}</span> {name}'


def steps_of(followed: Followed) -> list[Step]:
    steps = [step for each in enumerate(followed.stages) for step in _stage_steps(*each)]
    if followed.last_function:
        terms = followed.stages[-1].pauses[-1]
        ends = tuple(Moment(terms, answer.value, followed.exact) for answer in followed.answers)
        steps.append(Step(steps[-1].stage, f"the {followed.last_function}", _CLOSING_WIDTH, ends))
    return steps


def _stage_steps(index: int, stage: Stage) -> Iterator[Step]:
    terms, noun = stage.pauses[-1], _noun(stage)
    has_subtotals = any(each.steps and len(each.steps.subtotals) > 1 for each in stage.sides)
    closing = ["subtotals joined"] * has_subtotals + ["bias added"] * stage.has_bias
    ends = tuple(
        each.steps.end if each.steps else Moment(terms, each.result, stage.exact)
        for each in stage.sides
    )
    for pause, (before, count) in enumerate(zip((0, *stage.pauses), stage.pauses, strict=False)):
        moments = tuple(each.steps.moments[pause] if each.steps else None for each in stage.sides)
        caption = f"{count:,} of {counted(terms, noun)}"
        width = _SUM_WIDTH * (count - before) / terms
        yield Step(index, caption, width, ends if count == terms and not closing else moments)
    if closing:
        yield Step(index, " and ".join(closing), _CLOSING_WIDTH, ends)


def _noun(stage: Stage) -> str:
    return "product" if stage.has_products else "value"


def stepper(followed: Followed) -> str:
    steps = steps_of(followed)
    whole = sum(step.width for step in steps)
    places = [100 * each / whole for each in accumulate(step.width for step in steps)]
    columns = [
        (stage, 100 * sum(step.width for step in steps if step.stage == index) / whole)
        for index, stage in enumerate(followed.stages)
    ]
    titles = "".join(
        f'<span style="width:{width:.3f}%">{_title(stage)}</span>' for stage, width in columns
    )
    strips = "".join(
        f'<div class="label">{side_name(followed, side)}</div><div class="row side-{side}">'
        + "".join(
            _strip(stage, stage.sides[side], width, _SUM_WIDTH / whole) for stage, width in columns
        )
        + "</div>"
        for side in range(len(followed.answers))
    )
    readings = "".join(
        f'<div class="reading" data-place="{place:.3f}" hidden>{_reading(followed, step)}</div>'
        for step, place in zip(steps, places, strict=True)
    )
    return (
        '<div class="sum"><div class="label">Error (lower is better)</div>'
        f'<div class="row">{titles}</div>'
        f"{_plot(followed, steps, places)}{strips}"
        '<div class="label"><button type="button" class="play">Play</button></div>'
        f'<input type="range" aria-label="Step through the sum" max="{len(steps) - 1}"></div>'
        f"{readings}"
    )


def _title(stage: Stage) -> str:
    terms = counted(stage.pauses[-1], _noun(stage))
    words = f"1 of {stage.feeding:,} sums behind it" if stage.feeding > 1 else terms
    return f"<b>{escape(stage.name)}</b>: {words}"


def _plot(followed: Followed, steps: list[Step], places: list[float]) -> str:
    """Each side's error on a log scale, whose usual range no flag changes. Zero is at the foot."""
    size = max(stage.size for stage in followed.stages) or 1
    largest = max(size, *(abs(stage.exact) for stage in followed.stages))
    errors = [abs(each.error) for step in steps for each in step.moments if each]
    low = round(math.log10(size * _LEAST_DRAWN))
    high = math.ceil(math.log10(max(largest * _USUAL_MOST, *errors)))

    def height(error: float) -> float:
        return 100 * (1 - max(math.log10(abs(error)) - low, 0) / (high - low)) if error else 100

    powers = range(high, low, -math.ceil((high - low) / _MOST_TICKS))
    ticks = "".join(f'<span style="top:{height(10.0**n):.1f}%">{_tick(n)}</span>' for n in powers)
    marks = [f'<path class="grid" d="M0 {height(10.0**n):.1f}H100"/>' for n in (*powers, low)]
    lines, points = [], []
    for side in range(len(followed.answers)):
        path, pen = "", "M"
        for step, place, after in zip(steps, places, [*steps[1:], None], strict=True):
            moment, is_last = step.moments[side], not after or after.stage != step.stage
            if moment and moment.added:
                path += f"{pen}{place:.2f} {height(moment.error):.1f}"
            if moment and is_last:
                where = f"left:{place:.2f}%;top:{height(moment.error):.1f}%"
                points.append(f'<b class="side-{side}" style="{where}">{_SYMBOLS[side]}</b>')
            pen = "L" if moment and moment.added and not is_last else "M"
        lines.append(f'<path class="side-{side}" d="{path}"/>')
    svg = '<svg viewBox="0 0 100 100" preserveAspectRatio="none">{}</svg>'.format
    return (
        f'<div class="label ticks" aria-hidden="true">{ticks}</div>'
        f'<div class="plot" aria-hidden="true">{svg("".join(marks))}'
        f'<div class="so-far">{svg("".join(lines))}{"".join(points)}</div></div>'
    )


def _tick(power: int) -> str:
    return f"{counted(-power, 'decimal')} · 1e{power}" if power < 0 else f"{10**power:,}"


def _strip(stage: Stage, own: Sum, width: float, sum_share: float) -> str:
    """A box for each subtotal, with a notch for each step."""
    boxes = ""
    if own.plan and own.steps:
        counts, block = own.steps.subtotals, own.plan.core.block if own.plan.core else 1
        has_notches = sum(counts) / block <= _MOST_NOTCHES
        for count in counts if len(counts) <= _MOST_BOXES else (sum(counts),):
            notch = 100 * block / count if has_notches else 200
            boxes += f'<i style="flex:{count};--notch:{notch:.2f}%"></i>'
    boxes = f'<div class="boxes" style="width:{100 * 100 * sum_share / width:.2f}%">{boxes}</div>'
    return f'<div style="width:{width:.3f}%">{boxes}<small>{_order_in_words(own)}</small></div>'


def _order_in_words(own: Sum) -> str:
    tf32 = "TF32, " * bool(own.shortening)
    if not (own.plan and own.steps):
        return f"{tf32}order not known"
    words = f"{tf32}adds {own.plan.core.block if own.plan.core else 1} at a time"
    if len(counts := own.steps.subtotals) > 1:
        is_dealt = any(split.lanes for split in own.plan.splits)
        words += f", into {len(counts):,} subtotals{' in turn' * is_dealt}"
    if own.plan.taps > 1 and own.plan.channels > 1:
        words += ", pixel by pixel" if own.plan.channel_tile > 1 else ", channel by channel"
    return words + " (a guess)" * own.is_assumed


def _reading(followed: Followed, step: Step) -> str:
    stage = followed.stages[step.stage]
    values = [value for each in step.moments if each for value in (each.total, each.exact)]
    notation, cells = Notation.suiting(0, *values), []
    for side, moment in enumerate(step.moments):
        words = "order not known"
        if moment:
            error = f"off by {number(abs(moment.error))}" if moment.error else "exact"
            total = notation.marked(moment.total, moment.exact)
            words = f'<span class="figure">{total}</span> {error}'
        if moment and not moment.added:
            words = "waits to add a whole group"
        cells.append(f"<span>{side_name(followed, side)}: {words}</span>")
    return f"<b>{escape(stage.name)}: {escape(step.caption)}</b>{''.join(cells)}"
