"""Three numbers, grouped in each of the three ways."""

import math
from fractions import Fraction

import numpy as np
import pandas as pd

from ulpscope.arithmetic.formats import FP32, ulp
from ulpscope.arithmetic.trees import decode
from ulpscope.lab import (
    Device,
    InputError,
    ParameterError,
    Result,
    measured_on_cpu,
    standalone_script,
)
from ulpscope.lab.typed_numbers import read_number
from ulpscope.scenarios.reduction_order.parameters import Params, precision
from ulpscope.scenarios.reduction_order.tree_table import worked_table
from ulpscope.steps import Progress, Steps
from ulpscope.text import listed, number

GROUPINGS = {"(a + b) + c": "0 1 + 2 +", "a + (b + c)": "0 1 2 + +", "(a + c) + b": "0 2 + 1 +"}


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
    terms = np.array([float(value) for value in typed.values()], precision(params))
    name = terms.dtype.name
    trees = {label: worked_table(decode(text, 3), terms) for label, text in GROUPINGS.items()}
    totals = {label: tree.iloc[-1] for label, tree in trees.items()}
    first, *others = GROUPINGS
    rival = next((each for each in others if totals[each].value != totals[first].value), None)
    nodes = pd.concat(trees, names=["grouping"]).reset_index(level=0)

    if rival:
        finding = (
            f"In {name}, {first} is {totals[first].text}, but {rival} is {totals[rival].text}. "
            "Each addition rounds to a number that fits, so the grouping changes the answer."
        )
    else:
        reason = (
            "Some additions round, but here they all end on the same number."
            if nodes["rounding"].any()
            else "No addition has to round, so the grouping cannot matter."
        )
        finding = f"In {name}, all three groupings give {totals[first].text}. {reason}"

    if rival and params.float64:
        finding += " float64 rounds more finely than float32, but it still rounds."

    explanation = [
        f"A {name} holds {np.finfo(terms.dtype).nmant + 1} significant bits, about "
        f"{16 if params.float64 else 7} decimal digits. Each addition is worked out exactly, and "
        "then rounded to the nearest number that fits. The chart writes each one with the fewest "
        "digits that tell it from its neighbours."
    ]
    if inexact := [
        f"{letter} is stored as {float(stored):.{20 if params.float64 else 12}g}"
        for (letter, value), stored in zip(typed.items(), terms, strict=True)
        if value != float(stored)
    ]:
        explanation.append(
            f"Rounding starts before any addition, as most decimals don't fit: {listed(inexact)}."
        )
    if nodes["rounding"].any():
        worst = nodes.iloc[int(nodes["rounding"].abs().argmax())]
        gap = math.ulp(worst.value) if params.float64 else float(ulp(worst.value, FP32))
        explanation.append(
            f"The largest rounding is in {worst.grouping}. One addition gives {worst.text}, where "
            f"neighbouring {name} numbers are {number(gap)} apart. That gap is called a *ULP*, a "
            f"unit in the last place. Rounding moved the result by {number(abs(worst.rounding))}."
        )
    explanation.append(
        "A CPU and a GPU round each addition by the same rule. But they share a long sum among "
        "different numbers of lanes and threads, so they group it differently. Neither grouping "
        "is the right one."
    )
    return Result(
        finding,
        measured_on_cpu(),
        metrics={
            "ab_first": float(totals[first].value),
            "bc_first": float(totals[others[0]].value),
            "ac_first": float(totals[others[1]].value),
            "exact": math.fsum(terms.tolist()),
        },
        tables={"nodes": nodes},
        explanation=tuple(explanation),
    )


def script(params: Params) -> str:
    values = [float(value) for value in typed_terms(params).values()]
    body = f"""
        a, b, c = torch.tensor({values}, dtype=torch.{precision(params).__name__})
        report(ab_first=(a + b) + c, bc_first=a + (b + c), ac_first=(a + c) + b)
    """
    return standalone_script("Three numbers, three groupings.", params, body, {}, needs_gpu=False)
