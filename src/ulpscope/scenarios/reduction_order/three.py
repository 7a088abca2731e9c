"""Three numbers, grouped in each of the three ways."""

import math
from fractions import Fraction
from typing import Any

import numpy as np
import pandas as pd

from ulpscope.lab import (
    Device,
    InputError,
    ParameterError,
    Result,
    measured_on_cpu,
    standalone_script,
)
from ulpscope.lab.rulers import lined_up, ruler_of_sum, telling_digits
from ulpscope.lab.typed_numbers import read_number, shortest
from ulpscope.scenarios.reduction_order.parameters import Params, precision
from ulpscope.steps import Progress, Steps

Float = np.floating[Any]
Terms = dict[str, Float]

# Each grouping, and its letters in the order that they are added.
GROUPINGS = {"(a + b) + c": "abc", "a + (b + c)": "bca", "(a + c) + b": "acb"}
WHY_DEVICES_DIFFER = (
    "**That is why a CPU and a GPU disagree.** Both round by the same rule. But a CPU shares a "
    "long sum among a few workers and a GPU among thousands, so they add in different orders. "
    "Neither order is always the better one."
)


def typed_terms(params: Params) -> dict[str, Fraction | float]:
    typed = {name: read_number(name, getattr(params, name)) for name in "abc"}
    for name, value in typed.items():
        if not abs(float(value)) <= 1e38:
            raise ParameterError(
                f"{{{name}}} must be from -1e38 to 1e38, for float32 to hold the sum"
            )
    return typed


def float64_cures(params: Params) -> bool:
    """Whether the groupings disagree in float32, and agree in float64."""
    try:
        typed = [float(value) for value in typed_terms(params).values()]
    except InputError:
        return False

    def agree(dtype: type[np.floating]) -> bool:
        a, b, c = np.array(typed, dtype)
        return bool((a + b) + c == a + (b + c) == (a + c) + b)

    return agree(np.float64) and not agree(np.float32)


def run(params: Params, device: Device) -> Steps[Result]:
    yield Progress(0, "Adding")
    typed = typed_terms(params)
    terms = {letter: precision(params)(float(value)) for letter, value in typed.items()}
    dtype = terms["a"].dtype
    totals = {label: np.add(*_additions(order, terms)[-1]) for label, order in GROUPINGS.items()}
    first, *others = GROUPINGS
    rival = next((each for each in others if totals[each] != totals[first]), None)
    shown = (first, rival or others[0])
    additions = [pair for label in shown for pair in _additions(GROUPINGS[label], terms)]
    roughest = max(additions, key=lambda pair: abs(_rounding(*pair)))
    inexact = [letter for letter, value in typed.items() if value != float(terms[letter])]
    digits = f"{dtype.name} keeps only the first {16 if params.float64 else 7} digits or so"

    if rival:
        finding = (
            f"One order gives {shortest(totals[first])} and another gives "
            f"{shortest(totals[rival])}, because {digits}: a sum that needs more is rounded."
        )
    elif any(_rounding(*pair) for each in GROUPINGS.values() for pair in _additions(each, terms)):
        finding = (
            f"Every order gives {shortest(totals[first])}. As {digits}, some additions round, but "
            "here they all end on the same number."
        )
    else:
        finding = (
            f"Every order gives {shortest(totals[first])}. No addition has to round in "
            f"{dtype.name}, so the order can't matter."
        )
    if inexact:
        letter = inexact[0]
        (stored,) = lined_up([float(terms[letter])], telling_digits(dtype))
        finding += f" Even {getattr(params, letter)} itself doesn't fit: it is stored as {stored}."

    sums = {
        label: _written_sum(GROUPINGS[label], terms, inexact).assign(total=_outcome(totals[label]))
        for label in shown
    }
    return Result(
        finding,
        measured_on_cpu(),
        metrics={
            "ab_first": float(totals[first]),
            "bc_first": float(totals[others[0]]),
            "ac_first": float(totals[others[1]]),
            "exact": math.fsum(map(float, terms.values())),
        },
        tables={
            "sums": pd.concat(sums, names=["grouping"]).reset_index(level=0),
            "totals": pd.DataFrame(
                {"order": list(totals), "total": map(shortest, totals.values())}
            ),
            "ruler": ruler_of_sum(*roughest),
        },
        explanation=(
            "Think of a calculator that keeps 3 digits, not counting trailing zeros. On it, 1,000 "
            "+ 1 is still 1,000. So (1,000 + 1) − 1,000 gives 0, while (1,000 − 1,000) + 1 gives "
            "1. A computer does the same in binary, with more digits.",
            WHY_DEVICES_DIFFER,
        ),
    )


def _outcome(total: Float) -> str:
    """A float prints with the fewest digits that pick it out, and those need not be all it has."""
    text = shortest(total)
    return f"{'gives' if Fraction(text.replace(',', '')) == float(total) else 'prints'} {text}"


def _additions(letters: str, terms: Terms) -> list[tuple[Float, Float]]:
    x, y, z = (terms[letter] for letter in letters)
    return [(x, y), (x + y, z)]


def _rounding(first: Float, second: Float) -> Fraction:
    return Fraction(float(first + second)) - Fraction(float(first)) - Fraction(float(second))


def _written_sum(letters: str, terms: Terms, inexact: list[str]) -> pd.DataFrame:
    """The sum as it is written on paper, with one more line wherever a result had to round."""

    def named(letter: str) -> str:
        return f"{letter}, as stored" if letter in inexact else letter

    lines = [("term", named(letters[0]), Fraction(float(terms[letters[0]])))]
    for letter, (total, term) in zip(letters[1:], _additions(letters, terms), strict=True):
        result, rounding = Fraction(float(total + term)), _rounding(total, term)
        lines.append(("term", f"+ {named(letter)}", Fraction(float(term))))
        lines.append(("sum", "= doesn't fit" if rounding else "= fits", result - rounding))
        if rounding:
            lines.append(("rounded", "rounded to", result))
    kinds, labels, values = zip(*lines, strict=True)
    texts = lined_up(values, telling_digits(terms["a"].dtype))
    for at, kind in enumerate(kinds):
        if kind == "rounded" and texts[at] == texts[at - 1]:  # what was lost lies further right
            texts[at - 1] += "…"
    return pd.DataFrame({"kind": kinds, "label": labels, "text": texts})


def script(params: Params) -> str:
    values = [float(value) for value in typed_terms(params).values()]
    body = f"""
        a, b, c = torch.tensor({values}, dtype=torch.{precision(params).__name__})
        report(ab_first=(a + b) + c, bc_first=a + (b + c), ac_first=(a + c) + b)
    """
    return standalone_script("Three numbers, three groupings.", params, body, {}, needs_gpu=False)
